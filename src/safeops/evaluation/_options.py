"""Generation options: each row's limit, and which rows may share a batch without changing each other."""

import inspect
from collections.abc import Hashable
from typing import Any

import transformers

from safeops._core.calls import transformers_version
from safeops._core.checks import require_count
from safeops.errors import InputError
from safeops.evaluation._model import Model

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
_BEAM = {"length_penalty", "early_stopping"}
_MECHANICS = {"pad_token_id", "use_cache", "cache_implementation", "disable_compile"}
_GREEDY = {"max_length", "max_new_tokens", "eos_token_id", "bos_token_id", "decoder_start_token_id", "pad_token_id"}
# These see no prompt tokens and no other row.
_ANY_BATCH = _GREEDY | _BEAM | _MECHANICS | {"num_beams", "min_new_tokens", "forced_eos_token_id", "suppress_tokens"}
_ANY_BATCH |= {"remove_invalid_values", "renormalize_logits"}
# These read or count what a decoder has seen, which for a decoder-only model includes its padding.
_READ_DECODER = {"min_length", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"}
_READ_DECODER |= {"forced_bos_token_id", "begin_suppress_tokens", "exponential_decay_length_penalty"}
_READ_INPUT = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}


def _settings(config: Any) -> dict[str, Any]:
    """What a GenerationConfig sets, beyond the library's defaults."""
    defaults = vars(transformers.GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if name in defaults
        and value is not None
        and value != defaults[name]
        and not name.startswith(("_", "transformers"))
    }


def _own_settings(core: Any) -> dict[str, Any]:
    config = core.generation_config
    own = _settings(config)
    # transformers 4 still heeds options set on the model's config, unless the generation config was edited.
    if transformers_version() >= (5, 0) or not config._from_model_config:
        return own
    if hasattr(config, "_original_object_hash") and config._original_object_hash != hash(config):
        return own
    legacy = _settings(transformers.GenerationConfig.from_model_config(core.config))
    return {name: value for name, value in own.items() if name.endswith("token_id")} | legacy


class Options:
    def __init__(self, model: Model, given: dict[str, Any]) -> None:
        given = dict(given)
        config = given.pop("generation_config", None)
        known = {*vars(transformers.GenerationConfig()), *inspect.signature(model.core.generate).parameters}
        reserved = {"inputs", "input_ids", "inputs_embeds", "attention_mask", "decoder_input_ids", "labels", "kwargs"}
        for name in given:
            if name in reserved or name not in known | model.parameters:
                raise InputError(f"{name} is no option of evaluate() or of generate() here. Check its spelling.")
        own = _own_settings(model.core)
        if own.get("max_length") == 20:  # The library's old default, which saved configs repeat.
            del own["max_length"]
        self.model = model
        self.given = (
            (_settings(config) if config is not None else {})
            | given
            | dict.fromkeys(known.intersection(_OUTPUTS), False)
        )
        active: dict[str, Any] = {
            name: value
            for name, value in (own | self.given).items()
            if value is not None and name not in _OUTPUTS and not (name in _NEUTRAL and value == _NEUTRAL[name])
        }
        unused = set() if "do_sample" in active or "penalty_alpha" in active else _SAMPLING
        unused = unused if "num_beams" in active else unused | _BEAM
        self.active = {name: value for name, value in active.items() if name not in unused}
        if "num_return_sequences" in active:
            raise InputError(
                "num_return_sequences is above 1, but a row has one prediction. Pass num_return_sequences=1."
            )
        for name in ("max_length", "max_new_tokens", "num_beams"):
            require_count(name, active.get(name, 1), 1)

        eos = active.get("eos_token_id", [])
        self.eos: list[int] = [int(token) for token in eos] if hasattr(eos, "__len__") else [int(eos)]
        pad = active.get("pad_token_id", -1)
        self.pad = pad if 0 <= pad < getattr(model.config, "vocab_size", pad + 1) else [*self.eos, 0][0]
        self.start: Any = active.get("decoder_start_token_id", active.get("bos_token_id"))
        self.beams: int = active.get("num_beams", 1)
        self.samples = "do_sample" in active
        names = set(self.active)
        starts = not model.is_seq2seq or isinstance(self.start, int)
        self.is_plain_greedy = names <= _GREEDY and model.has_plain_steps and starts
        self.one_at_a_time = not names <= _ANY_BATCH | _READ_DECODER | _READ_INPUT or model.scales_by_length
        padding_matters = names & (_READ_INPUT if model.is_seq2seq else _READ_INPUT | _READ_DECODER)
        old_beams = self.beams > 1 and not model.is_seq2seq and transformers_version() < (4, 37)
        self._needs_equal_lengths = bool(padding_matters) or old_beams or not model.ignores_padding

    @property
    def identity(self) -> dict[str, Any]:
        """The options that decide the text."""
        return {name: value for name, value in sorted(self.active.items()) if name not in _MECHANICS}

    def limit(self, prompt: int) -> int:
        """The most new tokens for a prompt of this length. Not positive if it leaves no room."""
        model = self.model
        before = 1 if model.is_seq2seq else prompt
        wanted: int | None = self.active.get("max_new_tokens")
        if wanted is None and "max_length" in self.active:
            wanted = self.active["max_length"] - before
        bounded = wanted is None or model.has_position_table
        if wanted is None:
            least = max(self.active.get("min_new_tokens", 0), self.active.get("min_length", 0))
            # Rounded up, so that long rows still share limits and with them batches.
            wanted = -(-max(256, 2 * prompt, least) // 64) * 64
        return min(wanted, model.context - before) if bounded and model.context else wanted

    def kind(self, prompt: int) -> Hashable:
        """Rows may share a batch if this is equal. generate() has one limit for a batch; our loop, one a row."""
        model = self.model
        if not self.is_plain_greedy:
            return prompt if self._needs_equal_lengths else self.limit(prompt)
        # A long row's padding would push a short row's columns past what some models can index.
        near_the_end = not model.is_seq2seq and model.has_position_table
        return self.limit(prompt) if near_the_end else None

    def cost(self, prompt: int) -> int:
        """The tokens that a row is expected to hold in the cache."""
        expected = min(self.limit(prompt), prompt + 8 if self.model.is_seq2seq else 256)
        return (prompt + expected) * self.beams
