"""transformers' own logits processors, applied so that no row sees another or padding."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from safeops._core.checks import upload
from safeops._hf import generation
from safeops.errors import InputError
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import pad
from safeops.evaluation.decode._slots import Job, Moves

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
# These read the set of tokens so far, or nothing, so one call serves a padded batch.
_ANY_LENGTH = {"repetition_penalty", "remove_invalid_values", "suppress_tokens"}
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
OPTIONS = {"do_sample", "renormalize_logits", *(entry[0] for entry in (*_PROCESSORS, *_WARPERS))}


def _make(options: Options, name: str, cls: str, *arguments: Any) -> Any:
    kind = getattr(transformers.generation.logits_process, cls)
    device = {"device": options.model.device} if "device" in inspect.signature(kind).parameters else {}
    try:
        return kind(*arguments, **device)
    except (TypeError, ValueError) as error:
        raise InputError(f"generate() refuses this {name}: {error}") from error


def warpers(options: Options) -> list[Any]:
    values = options.active | {"top_k": options.top_k} if options.samples else {}
    return [
        _make(options, name, cls, values[name]) for name, cls, used in _WARPERS if name in values and used(values[name])
    ]


def check(options: Options) -> None:
    """Refuse now the values that the processors would refuse."""
    if not options.model.has_own_generate:
        warpers(options)
        processors = Processors(options)
        for name in processors.wanted:
            processors.get(name, 1, 1)


class Processors:
    """They keep each slot's tokens so far, padded on the left with its first, which a penalty counts anyway."""

    def __init__(self, options: Options) -> None:
        self.options = options
        names = options.active.keys() - (() if options.eos else _NEED_EOS)
        if "min_new_tokens" in names and generation.MIN_NEW_TOKENS_OVERRIDES:
            names -= {"min_length"}
        self.wanted = {name: (cls, arguments) for name, cls, arguments in _PROCESSORS if name in names}
        self._made: dict[tuple[str, int, int], Any] = {}
        self._history: Any = None

    def get(self, name: str, before: int, limit: int) -> Any:
        if (name, before, limit) not in self._made:
            options, (cls, arguments) = self.options, self.wanted[name]
            begin = before + (before == 1 and "forced_bos_token_id" in options.active)
            known = {"value": options.active[name], "eos": options.eos, "before": before, "begin": begin}
            known["max_length"] = before + limit
            self._made[name, before, limit] = _make(options, name, cls, *map(known.get, arguments.split()))
        return self._made[name, before, limit]

    def add(self, jobs: Sequence[Job]) -> None:
        if self.wanted:
            ids = pad([job.prompt for job in jobs], -1, left=True)
            new = upload(np.where(ids < 0, [job.prompt[:1] for job in jobs], ids), self.options.model.device)
            parts = [new] if self._history is None else [self._history, new]
            width = max(part.shape[1] for part in parts)
            self._history = torch.cat([torch.cat((x[:, :1].expand(-1, width - x.shape[1]), x), 1) for x in parts])

    def select(self, moves: Moves, width: int) -> None:
        if self.wanted:
            self._history = moves.copy(self._history[:, -width:])

    def append(self, tokens: Tensor) -> None:
        if self.wanted:
            self._history = torch.cat((self._history, tokens[:, None]), 1)

    def __call__(self, scores: Tensor, slots: Sequence[Job]) -> Tensor:
        """It may write to `scores`."""
        for name in self.wanted:
            if name in _ANY_LENGTH:
                scores = self.get(name, 1, 1)(self._history, scores)
                continue
            groups: dict[tuple[int, int, int], list[int]] = {}
            for slot, job in enumerate(slots):
                groups.setdefault(self._view(name, job), []).append(slot)
            for (before, limit, length), members in groups.items():
                processor, history = self.get(name, before, limit), self._history[:, self._history.shape[1] - length :]
                if len(groups) == 1:
                    scores = processor(history, scores)
                else:
                    index = upload(np.array(members), scores.device)
                    scores.index_copy_(0, index, processor(history[index], scores[index]))
        return scores

    def _view(self, name: str, job: Job) -> tuple[int, int, int]:
        """The prompt's length, the limit and the tokens that a processor is shown. Equal views share a call."""
        if name == "min_new_tokens":  # Only whether there are enough counts.
            least = self.options.active[name]
            return 0, 0, least if job.count >= least else 0
        return len(job.prompt), job.limit if name == "forced_eos_token_id" else 0, job.length
