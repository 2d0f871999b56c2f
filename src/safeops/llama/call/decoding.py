"""What `generate()` does differently for a patched model. Each wrapper hands any other model's call on.

Its loop adds one real token to each row at a step, so the host knows the mask from the step before. An id is the
pad id or a column of the scores. The loop carries its record in its arguments, so any other call keeps its check.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safeops._core.calls import cache_of, cached_tokens
from safeops._core.checks import fetch
from safeops._hf import ERA, caches, origin
from safeops.errors import InputError
from safeops.llama._state import mark_of
from safeops.llama.attach.survey import survey_model
from safeops.llama.call import check, rotary
from safeops.llama.call.values import Batch, Call, DecodingLoop, Survey
from safeops.llama.families.declared import projection_of
from safeops.llama.heads import projection
from safeops.padding.internal import MAX_POSITION, Mask, offsets_wanted

_ARGUMENT = "safeops_loop"
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class _Processors(transformers.LogitsProcessorList):
    """The loop's own, which also note how many ids it can choose from."""

    def __init__(self, processors: Any, loop: DecodingLoop) -> None:
        super().__init__(processors)
        self._processors, self._loop = processors, loop

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scores, loop = self._processors(*args, **kwargs), self._loop
        loop.highest_id, loop.has_chosen = max(loop.highest_id, scores.shape[-1] - 1), True
        return scores


def run_loop(stock: Callable[..., Any], head: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands around the loop of greedy search, sampling and beam search."""
    mark, config, processors = mark_of(head), kwargs.get("generation_config"), kwargs.get("logits_processor")
    if mark is None or mark.role != "causal_lm" or config is None or processors is None:
        return stock(head, *args, **kwargs)
    _check_forced_ids(head, config)
    is_stock = all(origin.is_upstream(getattr(head, name)) for name in _LOOP_METHODS)
    if is_stock and origin.predicts_next_token(head) and not (origin.unknown_hook(head) or origin.unknown_hook(None)):
        pad = _ids(config.eos_token_id if config.pad_token_id is None else config.pad_token_id)
        if min(pad, default=0) >= 0:
            # Beam search takes the scores' width from the config.
            loop = DecodingLoop(highest_id=max(*pad, getattr(head.config.get_text_config(), "vocab_size", 1) - 1, 0))
            kwargs |= {_ARGUMENT: loop, "logits_processor": _Processors(processors, loop)}
    return stock(head, *args, **kwargs)


def _ids(setting: Any) -> list[int]:
    return [] if setting is None else torch.as_tensor(setting).flatten().tolist()


def _check_forced_ids(head: Any, config: Any) -> None:
    """transformers indexes the scores with them."""
    classes = None if projection_of(head) is None else projection.classes(projection_of(head))
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if classes is not None and (highest := max(_ids(getattr(config, name, None)), default=0)) >= classes:
            raise InputError(
                f"{name} is {highest}, but the model has {classes} tokens.\nIf tokens were added to the tokenizer, "
                "call model.resize_token_embeddings(len(tokenizer)); else check that it belongs to this model."
            )


def take_loop(call: Call) -> dict[str, Any]:
    """For a head's call: the loop's record, out of the arguments, and whether the loop has chosen these ids."""
    loop = call.arguments.pop(_ARGUMENT, None) or _loop_around(call)
    vocabulary = loop.survey[1].vocabulary if loop is not None and loop.has_chosen and loop.survey else None
    return {"loop": loop, "ids_are_checked": loop is not None and loop.highest_id < (vocabulary or 0)}


def _loop_around(call: Call) -> DecodingLoop | None:
    return None if call.outer is None else call.outer.loop


def survey(call: Call) -> Survey:
    """A loop surveys its model once, and again if a callback has since added a hook or switched the mode."""
    loop = _loop_around(call)
    if loop is None:
        return survey_model(call)
    state = call.module, call.module.training, RemovableHandle.next_id, cache_of(call.arguments) is None
    if loop.survey is None or loop.survey[0] != state:
        loop.survey = state, survey_model(call)
    return loop.survey[1]


def note_batch(call: Call, batch: Batch) -> None:
    if (loop := _loop_around(call)) is not None:
        loop.last, loop.position = batch, 1 + (loop.position if batch.positions is None else int(batch.positions.max()))


def next_batch(call: Call, survey: Survey) -> Batch | None:
    """What the loop sends after its last batch, or None if this call may hold something else."""
    loop, head, arguments = _loop_around(call), call.outer, call.arguments
    if (
        loop is None
        or head is None
        or (last := loop.last) is None
        or not (head.ids_are_checked and survey.has_stock_loop)
    ):
        return None
    keys, cache, mask = last.mask.keys, cache_of(arguments), arguments.get("attention_mask")
    rows, past = keys.shape
    is_plain = last.mask.is_binary and not (last.mask.is_4d or last.mask.dense is not None or last.splits.any())
    if not (is_plain and keys[:, -1].all()) or last.positions_were_mended or loop.position >= MAX_POSITION:
        return None
    # Under a scaling that follows the length, stock waits for the positions too.
    if survey.scales_by_length or last.labels or last.wanted.named_columns or origin.unknown_hook(call.module):
        return None
    if cache is None or check.tokens_of(arguments).shape[:2] != (rows, 1) or offsets_wanted(arguments):
        return None
    if not (keys.all() if mask is None else isinstance(mask, Tensor) and mask.shape == (rows, past + 1)):
        return None
    cached = caches.length(cache, ERA.cache_slots(survey.family.cls(survey.family.base), arguments))
    if past != last.past + last.real.shape[1] or (not isinstance(cached, Tensor) and cached != past):
        return None
    caches.require_room(cache, past, 1)
    new = np.ones((rows, 1), dtype=bool)
    return Batch(
        mask=Mask(keys=np.concatenate((keys, new), 1), is_given=mask is not None),
        splits=~new,
        past=past,
        wanted=last.wanted if last.wanted.cache == "passed" else replace(last.wanted, cache="passed"),
        has_embeddings=arguments.get("inputs_embeds") is not None,
        positions_stay=arguments.get("position_ids") is not None,
        kept=check.kept_positions(head, new.shape),
    )


def masks_for_static_cache(head: Any, **kwargs: Any) -> Any:
    """The 2-D mask, in place of a 4-D one for each kind of layer that the checks would only have to read back."""
    if mark_of(head) is not None and origin.has_stock_forward(head) and origin.has_stock_forward(head.base_model):
        return kwargs["attention_mask"]
    return ERA.build_masks_for_generate(**kwargs)


def compiled_call(stock: Callable[..., Any], model: Any, compile_config: Any) -> Any:
    """The checks run outside the graph, so drop `fullgraph`, as transformers does for flash attention."""
    config = compile_config or transformers.CompileConfig()
    if config.fullgraph and any(map(mark_of, model.modules())):
        compile_config = copy.copy(config)
        compile_config.fullgraph = False
    return stock(model, compile_config)


def refill_for_each_row(stock: Callable[..., Any], head: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Drop the cache when any one row's length passes that at which the rotary scaling switches."""
    mark, cache, mask = mark_of(head), cache_of(kwargs), kwargs.get("attention_mask")
    if mark is not None and cache is not None and rotary.depends_on_length(mark.patch.family, head.base_model):
        limit = getattr(head.config, "original_max_position_embeddings", None)
        if limit and input_ids.shape[1] > limit and isinstance(mask, Tensor) and mask.ndim == 2:
            real = fetch({"mask": mask})["mask"] != 0
            before = real[:, : cached_tokens(cache)].sum(1)
            if ((before > 0) & (before <= limit) & (real.sum(1) > limit)).any():
                kwargs.update(dict.fromkeys(kwargs.keys() & {"cache", "past_key_values", "next_sequence_length"}))
    return stock(head, input_ids, *args, **kwargs)
