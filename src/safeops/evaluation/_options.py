"""Generation options: which are in force, whether generate() would take them, and each row's limit and cost."""

import inspect
from typing import Any

import numpy as np
import transformers

from safeops._core.checks import Array, require_count
from safeops._hf import generation
from safeops.errors import InputError
from safeops.evaluation._model import Model
from safeops.evaluation.data._rows import Row

# Values that change nothing. transformers 5 leaves them None; older configs spell them out.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(
        ("do_sample", "remove_invalid_values", "renormalize_logits", "token_healing", "diversity_penalty"), 0
    ),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "use_cache"), 1),
}
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate")
_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
BEAM = {"length_penalty", "early_stopping"}
MECHANICS = {"pad_token_id", "use_cache", "cache_implementation", "disable_compile"}
LIMITS_AND_TOKENS = {
    "max_length",
    "max_new_tokens",
    "eos_token_id",
    "bos_token_id",
    "decoder_start_token_id",
    "pad_token_id",
}
_RESERVED = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "decoder_input_ids", "labels", "kwargs"}


def _custom_entries(config: Any) -> dict[str, Any]:
    """What a model's own generate() may read there, such as Whisper's language."""
    known = vars(transformers.GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if name not in known and name[0] != "_" and value is not None
    }


class Options:
    def __init__(self, model: Model, given: dict[str, Any]) -> None:
        given = {name: value for name, value in given.items() if name != "num_beams" or value is not None}
        config, stored = given.pop("generation_config", None), model.module.generation_config
        if not isinstance(config, transformers.GenerationConfig | None):
            raise InputError(f"generation_config is a {type(config).__name__}. Pass a transformers.GenerationConfig.")
        self.custom = (_custom_entries(stored) | _custom_entries(config or stored)) if model.has_own_generate else {}
        known = {*vars(transformers.GenerationConfig()), *inspect.signature(model.core.generate).parameters}
        known |= {"stop_strings", *self.custom}
        for name in given:
            if name in _RESERVED or name not in known | model.parameters:
                raise InputError(f"{name} is no option of evaluate() or of generate() here. Check its spelling.")
        of_model = generation.model_settings(model.core, stored)
        if of_model.get("max_length") == 20:  # The library's old default, which saved configs repeat.
            del of_model["max_length"]
        self.model = model
        self.given = ({} if config is None else generation.settings(config)) | given
        """The arguments for generate()."""
        if config is not None and not generation.ADDS_TO_MODEL_CONFIG:
            of_model = {name: value for name, value in of_model.items() if name.endswith("token_id")}
        settings = of_model | self.given
        self.given |= dict.fromkeys(known.intersection(_OUTPUTS), False)
        if config is not None and (not generation.ADDS_TO_MODEL_CONFIG or _custom_entries(config)):
            self.given["generation_config"] = config
        active: dict[str, Any] = {
            name: value
            for name, value in settings.items()
            if value is not None and name not in _OUTPUTS and not (name in _NEUTRAL and value == _NEUTRAL[name])
        }
        # Whisper samples at any temperature that it is given.
        self.samples = "do_sample" in active or (model.has_own_generate and bool(given.get("temperature")))
        unused = set() if self.samples or "penalty_alpha" in active else _SAMPLING
        unused = unused if "num_beams" in active else unused | BEAM
        self.active = {name: value for name, value in active.items() if name not in unused}
        """The options that are in force and change something."""
        if "num_return_sequences" in active:
            raise InputError(
                "num_return_sequences is above 1, but a row has one prediction. Pass num_return_sequences=1."
            )
        for name in ("max_length", "max_new_tokens", "num_beams"):
            require_count(name, active.get(name, 1), 1)
        self.stop_strings = _strings(active.get("stop_strings", []))
        if not self.stop_strings and self.active.pop("stop_strings", None) is not None:
            self.given["stop_strings"] = None
        try:
            generation.validate(model.core, stored, config, given)
        except (TypeError, ValueError) as error:
            raise InputError(f"generate() refuses these options: {error}") from error

        eos = active.get("eos_token_id", [])
        self.eos: list[int] = [int(token) for token in eos] if hasattr(eos, "__len__") else [int(eos)]
        self.end_of_turn: int | None = None
        """The last of those, if a chat template added it."""
        pad = active.get("pad_token_id", -1)
        self.pad = pad if 0 <= pad < (model.vocabulary or pad + 1) else [*self.eos, 0][0]
        self.start: Any = active.get("decoder_start_token_id", active.get("bos_token_id"))
        self.beams: int = active.get("num_beams", 1)
        self.top_k: int = settings.get("top_k", 50) or 0

    def end_turns_at(self, token: int | None) -> None:
        """Add a chat template's end of turn to the end tokens, unless the caller chose those."""
        if token is not None and token not in self.eos and "eos_token_id" not in self.given:
            self.end_of_turn, self.eos = token, [*self.eos, token]
            self.active["eos_token_id"] = self.given["eos_token_id"] = self.eos

    @property
    def identity(self) -> dict[str, Any]:
        """The options that decide the text."""
        return {name: value for name, value in sorted(self.active.items()) if name not in MECHANICS}

    def decoder_prompt(self, row: Row) -> Array:
        """The tokens that the output follows."""
        if not self.model.is_seq2seq:
            return row.ids
        start = np.array(self.start if self.start is not None else 0, dtype=np.int32).flatten()[:1]
        given = row.tokens.get("decoder_input_ids", start)
        config = self.model.core.config
        has_start = config.model_type == "whisper" or "donut" in getattr(
            getattr(config, "encoder", None), "model_type", ""
        )
        return given if has_start or given[0] == start[0] else np.append(start, given)

    def tokens_before(self, row: Row) -> int:
        if not self.model.is_seq2seq:
            return row.length or 1
        return len(self.decoder_prompt(row)) if "decoder_input_ids" in row.tokens else 1

    def limit(self, row: Row) -> int:
        """The most new tokens. Not positive if the prompt leaves no room."""
        model, before = self.model, self.tokens_before(row)
        wanted: int | None = self.active.get("max_new_tokens")
        if wanted is None and "max_length" in self.active:
            wanted = self.active["max_length"] - before
        bounded = wanted is None or model.has_position_table
        if wanted is None:
            least = max(self.active.get("min_new_tokens", 0), self.active.get("min_length", 0))
            # Rounded up, so that long rows still share limits and with them batches.
            wanted = -(-max(256, 2 * row.length, least) // 64) * 64
        return min(wanted, model.context - before) if bounded and model.context else wanted

    def hit_limit(self, count: int, limit: int, has_ended: bool) -> bool:
        return bool(count >= limit and (not has_ended or "forced_eos_token_id" in self.active))

    def cost(self, row: Row) -> int:
        """The tokens that a row is expected to hold in the cache."""
        expected = min(self.limit(row), row.length + 8 if self.model.is_seq2seq and row.length else 256)
        return (row.length + row.media_cost + expected) * self.beams


def _strings(value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"stop_strings is {value!r:.60}. Pass a list of strings, none of them empty.")
    return list(strings)
