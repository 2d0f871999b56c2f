"""From a batch's logits to its next tokens, through transformers' own processors. No row sees another or padding."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops._hf import generation
from safeops.errors import InputError
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import pad

NAN = -1
"""In place of a token, where the logits were not numbers."""

_Processor = Callable[[Any, Any], Any]

# In generate()'s order: the option, its class, and what that takes. `before` is the length of the prompt.
_PROCESSORS = (
    ("sequence_bias", "SequenceBiasLogitsProcessor", "value"),
    ("repetition_penalty", "RepetitionPenaltyLogitsProcessor", "value"),
    ("no_repeat_ngram_size", "NoRepeatNGramLogitsProcessor", "value"),
    ("bad_words_ids", "NoBadWordsLogitsProcessor", "value eos"),
    ("min_length", "MinLengthLogitsProcessor", "value eos"),
    ("min_new_tokens", "MinNewTokensLengthLogitsProcessor", "before value eos"),
    ("forced_bos_token_id", "ForcedBOSTokenLogitsProcessor", "value"),
    ("forced_eos_token_id", "ForcedEOSTokenLogitsProcessor", "max_length value"),
    ("remove_invalid_values", "InfNanRemoveLogitsProcessor", ""),
    ("exponential_decay_length_penalty", "ExponentialDecayLengthPenalty", "value eos before"),
    ("suppress_tokens", "SuppressTokensLogitsProcessor", "value"),
    ("begin_suppress_tokens", "SuppressTokensAtBeginLogitsProcessor", "value begin"),
)
# These read the set of tokens so far, or count from the end of the prompt, so one call serves a padded batch.
_ANY_LENGTH = {"repetition_penalty", "min_new_tokens", "remove_invalid_values", "suppress_tokens"}
_NEED_EOS = {"min_length", "min_new_tokens"}
# The option, its class, and the values for which generate() uses it.
_WARPERS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("temperature", "TemperatureLogitsWarper", lambda value: value != 1),
    ("top_h", "TopHLogitsWarper", lambda value: True),
    ("top_k", "TopKLogitsWarper", lambda value: value != 0),
    ("top_p", "TopPLogitsWarper", lambda value: value < 1),
    ("min_p", "MinPLogitsWarper", lambda value: True),
    ("typical_p", "TypicalLogitsWarper", lambda value: value < 1),
    ("epsilon_cutoff", "EpsilonLogitsWarper", lambda value: 0 < value < 1),
    ("eta_cutoff", "EtaLogitsWarper", lambda value: 0 < value < 1),
)
OPTIONS = {"do_sample", "renormalize_logits", *(own[0] for own in (*_PROCESSORS, *_WARPERS))}
"""Renormalising changes neither the likeliest token nor the odds."""


def _make(options: Options, name: str, cls: str, *arguments: Any) -> Any:
    kind = getattr(transformers.generation.logits_process, cls)
    device = {"device": options.model.device} if "device" in inspect.signature(kind).parameters else {}
    try:
        return kind(*arguments, **device)
    except (TypeError, ValueError) as error:
        raise InputError(f"generate() refuses this {name}: {error}") from error


def _processor(options: Options, own: tuple[str, str, str], before: int, limit: int) -> Any:
    name, cls, arguments = own
    begin = before + (before == 1 and "forced_bos_token_id" in options.active)
    known = {"value": options.active[name], "eos": options.eos, "before": before, "begin": begin}
    known["max_length"] = before + limit
    return _make(options, name, cls, *(known[argument] for argument in arguments.split()))


def _wanted(options: Options) -> list[tuple[str, str, str]]:
    names = options.active.keys() - (() if options.eos else _NEED_EOS)
    if "min_new_tokens" in names and generation.MIN_NEW_TOKENS_OVERRIDES:
        names -= {"min_length"}
    return [own for own in _PROCESSORS if own[0] in names]


def _warpers(options: Options) -> list[Any]:
    values = options.active | {"top_k": options.top_k} if options.samples else {}
    return [
        _make(options, name, cls, values[name]) for name, cls, used in _WARPERS if name in values and used(values[name])
    ]


def check(options: Options) -> None:
    """Refuse now the values that the processors would refuse."""
    if not options.model.has_own_generate:
        _warpers(options)
        for own in _wanted(options):
            _processor(options, own, 1, 1)


class Chooser:
    def __init__(self, options: Options, prompts: Sequence[Array], limits: Array, seeds: Sequence[int]) -> None:
        self.options, self.device = options, options.model.device
        self.wanted, self.warpers = _wanted(options), _warpers(options)
        self.generators = [torch.Generator(self.device).manual_seed(seed) for seed in seeds if options.samples]
        lengths = [len(prompt) for prompt in prompts]
        self.width = max(lengths)
        self.keys = list(
            zip(lengths, limits.tolist() if "forced_eos_token_id" in options.active else lengths, strict=True)
        )
        """Rows with the same prompt length and limit share their processors."""
        self.processors = {
            (own[0], key): _processor(options, own, *(key or (self.width, 0)))
            for own in self.wanted
            for key in ([None] if own[0] in _ANY_LENGTH else set(self.keys))
        }
        self.history: Any = None
        if self.wanted:
            # A row's own first token is padding that a repetition penalty cannot tell from the row.
            ids = pad(prompts, -1, left=True)
            self.history = upload(np.where(ids < 0, [[prompt[0]] for prompt in prompts], ids), self.device)
        self._group()

    def _group(self) -> None:
        groups: dict[tuple[int, int], list[int]] = {}
        if any(own[0] not in _ANY_LENGTH for own in self.wanted):
            for slot, key in enumerate(self.keys):
                groups.setdefault(key, []).append(slot)
        self.groups = {key: upload(np.array(slots), self.device) for key, slots in groups.items()}

    def keep(self, order: Array) -> None:
        self.keys = [self.keys[slot] for slot in order]
        self.generators = [self.generators[slot] for slot in order if self.generators]
        if self.wanted:
            self.history = self.history[upload(order, self.device)]
        self._group()

    def choose(self, logits: Tensor) -> Tensor:
        if not (self.wanted or self.generators):
            return _argmax(logits)
        scores = logits.float()
        is_nan = scores.amax(1, keepdim=True).isnan() & ("remove_invalid_values" not in self.options.active)
        scores = self._process(scores.masked_fill(is_nan, 0))
        tokens = self._sample(scores) if self.generators else _argmax(scores)
        if self.wanted:
            self.history = torch.cat((self.history, tokens.clamp(min=0)[:, None]), 1)
        return tokens.masked_fill(is_nan[:, 0], NAN)

    def _process(self, scores: Tensor) -> Tensor:
        for name, _, _ in self.wanted:
            if name in _ANY_LENGTH:
                scores = self.processors[name, None](self.history, scores)
                continue
            for key, slots in self.groups.items():
                processor, history = self.processors[name, key], self.history[:, self.width - key[0] :]
                if len(self.groups) == 1:
                    scores = processor(history, scores)
                else:
                    scores.index_copy_(0, slots, processor(history[slots], scores[slots]))
        return scores

    def _sample(self, scores: Tensor) -> Tensor:
        """What torch.multinomial draws for each row from its own generator, without that function's checks."""
        noise, columns = torch.empty(scores.shape, device=scores.device), None
        for own, generator in zip(noise, self.generators, strict=True):
            own.exponential_(generator=generator)
        for warper in self.warpers:
            scores = warper(self.history, scores)
            if isinstance(warper, transformers.TopKLogitsWarper) and scores.is_cpu:
                # Top-p would sort the whole vocabulary, which takes a CPU longer than a small model does.
                count = max(int((scores != -torch.inf).sum(1).max()), 1)
                columns = scores.topk(count, sorted=False).indices.sort().values
                scores, noise = scores.gather(1, columns), noise.gather(1, columns)
        chosen = _argmax(scores.softmax(1) / noise)
        if columns is None:
            return chosen
        return torch.where(chosen == NAN, NAN, columns.gather(1, chosen.clamp(min=0)[:, None])[:, 0])


def _argmax(scores: Tensor) -> Tensor:
    """Both libraries take a NaN for the largest value. NumPy's search is vectorised, and torch's on a CPU is not."""
    if scores.is_cpu:
        tokens = torch.from_numpy(scores.float().numpy().argmax(1))
        best = scores.gather(1, tokens[:, None])[:, 0]
    else:
        best, tokens = scores.max(1)
    return tokens.masked_fill(best.isnan(), NAN)
