"""Telling a multilingual translation model its languages. Each family takes them in its own way."""

from typing import Any

from safeops.errors import InputError


def choose_languages(model: Any, tokenizer: Any, source: str | None, target: str | None) -> dict[str, Any]:
    """Set the languages on the tokenizer, and return the options of `evaluate` that go with them."""
    if source is None and target is None:
        return {}
    if spoken := getattr(getattr(model, "generation_config", None), "lang_to_id", None):  # Whisper.
        _require("--source-lang", source, [token.strip("<|>") for token in spoken])
        _require("--target-lang", target or source, list({str(source), "en"}))
        return {"language": source, "task": "transcribe" if target in (None, source) else "translate"}
    if hasattr(tokenizer, "src_lang"):
        return _language_tokens(model.config, tokenizer, source, target)
    tasks = getattr(model.config, "task_specific_params", None) or {}
    if pairs := {name.removeprefix("translation_"): task for name, task in tasks.items() if "translation_" in name}:
        _require("The language pair", f"{source or 'en'}_to_{target}", list(pairs))
        return {"prefix": pairs[f"{source or 'en'}_to_{target}"].get("prefix", "")}  # T5.
    if codes := [token[2:-2] for token in tokenizer.get_vocab() if token.startswith(">>") and token.endswith("<<")]:
        if source is not None:
            raise InputError("This model tells the source language from the text. Leave --source-lang out.")
        _require("--target-lang", target, codes)
        return {"prefix": f">>{target}<< "}  # Marian.
    raise InputError(
        "This model takes no language codes. Leave --source-lang and --target-lang out, and use --prefix or --system "
        "if it needs an instruction."
    )


def _language_tokens(config: Any, tokenizer: Any, source: str | None, target: str | None) -> dict[str, Any]:
    """NLLB, M2M100 and mBART mark each text with a token for its language."""
    # The tokenizers take any string as a code, and some would quietly use the unknown token for it.
    ids = getattr(tokenizer, "lang_code_to_id", None) or {
        token.strip("_"): tokenizer.convert_tokens_to_ids(token)
        for token in tokenizer.all_special_tokens
        if not token.startswith("<")
    }
    if source is not None:
        _require("--source-lang", source, list(ids))
        tokenizer.src_lang = source
    if target is None:
        return {}
    _require("--target-lang", target, list(ids))
    tokenizer.tgt_lang = target
    # The first mBART ends its labels with the language, and training rotates that token to the decoder's start.
    starts_with_it = config.model_type == "mbart" and tokenizer(text_target="")["input_ids"][-1] == ids[target]
    return {"decoder_start_token_id" if starts_with_it else "forced_bos_token_id": ids[target]}


def _require(what: str, code: str | None, known: list[str]) -> None:
    if code not in known:
        near = sorted(known, key=lambda candidate: (candidate[:2].lower() != str(code)[:2].lower(), candidate))
        raise InputError(f"{what} {code!r} is not one of this model's {len(known)}, such as {', '.join(near[:8])}.")
