"""What decides a run's text, so that a folder is never continued by another run."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import transformers

from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import Row
from safeops.evaluation.decode import _noise
from safeops.evaluation.run import _state
from safeops.evaluation.run._describe import describe, of_text, of_tokenizer, of_weights, weight_digests

# transformers 5 records these values when they are set, and 4 does not.
_DEFAULT_OPTIONS = {"temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_DEFAULT_OPTIONS |= {"length_penalty": 1, "early_stopping": False}
_NO_EFFECT = {"transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "return_dict"}
_NO_EFFECT |= {"id2label", "label2id", "task_specific_params", "output_attentions", "output_hidden_states"}
_DIGESTS = {"weights": "weights", "inputs": "inputs", "generation_options": "generation options"}
_DIGESTS["tokenizer"] = "tokenizer settings (its vocabulary or special tokens)"
_LATER_DIGESTS = {"other_weights": "weights outside parameters()", "hooks": "hooks", "forwards": "forward methods"}
ROPE = ("rope_parameters", "rope_scaling", "rope_theta")


def of_rows(rows: Iterable[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        for name, tokens in {"input_ids": row.ids, **dict(sorted(row.tokens.items()))}.items():
            # For rows of ids alone, this is format 1's digest.
            digest.update(
                name.encode() * (name != "input_ids") + np.append(len(tokens), tokens).astype("<i8").tobytes()
            )
        digest.update(f"{row.digest}{row.length}".encode() * bool(row.shapes))
    return digest.hexdigest()


def without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if (name, value) not in _DEFAULT_OPTIONS.items()}


def of_options(options: Options, seed: int) -> dict[str, Any]:
    sampling = {"seed": seed, "top_k": options.top_k} if options.samples else {}
    return without_defaults(describe(options.custom | options.identity | sampling))


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings, in one form for every transformers."""
    rope = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type") or "default"
    return {"rope_theta": config["rope_theta"]} | rope if config.get("rope_theta") else rope


def _settings(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    rope = {"rope": rope_of(config)} if any(config.get(name) for name in ROPE) and not path.endswith("rope.") else {}
    for name, value in {**config, **rope}.items():
        if str(name).startswith("_") or name in _NO_EFFECT or (rope and name in ROPE):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{path}{name}.")
        else:
            yield f"{path}{name}", describe(value)


class Run:
    def __init__(self, options: Options, tokenizer: Any, prompts: Sequence[Row], seed: int) -> None:
        self.options, self.tokenizer, self.prompts, self.seed = options, tokenizer, prompts, seed
        self.weights = weight_digests(options.model.module)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """For run.json. Each line of the logs repeats `run`."""
        record = {
            "weights": of_weights(self.weights),
            "inputs": of_rows(self.prompts),
            "tokenizer": of_tokenizer(self.tokenizer),
            "generation_options": of_options(self.options, self.seed),
            "config": dict(sorted(_settings(self.options.model.core.config.to_dict()))),
            "transformers": transformers.__version__,
            "other_weights": _state.of_other_weights(self.options.model),
            "attributes": _state.of_attributes(self.options.model),
            "hooks": _state.of_hooks(self.options, self.prompts[0]),
            "forwards": _state.of_forwards(self.options.model),
            "precision": _state.of_precision(self.options),
            "noise": _noise.default(self.options.model.device),
        }
        return {"run": of_text(json.dumps(record)), **record}

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """What an older folder does not record is not compared."""
        record = self.record
        found = [words for name, words in _DIGESTS.items() if stored[name] != record[name]]
        found += [words for name, words in _LATER_DIGESTS.items() if stored.get(name, record[name]) != record[name]]
        before, now = stored["config"], record["config"]
        settings = {name for name in {*before, *now} if before.get(name) != now.get(name)}
        attributes = _differing(stored.get("attributes", {}), record["attributes"])
        if stored["transformers"] != record["transformers"]:
            # Releases add settings, drop them and fill them in. Tying shows in the weights.
            settings = {name for name in _differing(before, now) if not name.endswith("tie_word_embeddings")}
            attributes = set()
        changes = {
            "config settings": settings,
            "module attributes": set() if found or settings else attributes,  # They follow from those.
            "precision": _differing(stored.get("precision", {}), record["precision"]),
        }
        return found + [f"{words} ({', '.join(sorted(names)[:5])})" for words, names in changes.items() if names]


def _differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Of the names that have a value in both."""
    return {name for name, value in now.items() if value is not None and before.get(name) not in (None, value)}
