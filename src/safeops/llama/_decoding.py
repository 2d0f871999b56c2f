"""The steps of `generate()`'s own loop, which are checked without waiting for the device.

That loop adds one real token to each row at a step, so the host knows the mask from the step before. An id is the
pad id or a column of the scores. The loop carries its record in its arguments, so any other call keeps its check.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safeops._core.calls import cache_of
from safeops._hf import ERA, caches, origin
from safeops.errors import InputError
from safeops.llama import _inputs, _layers, _projection, _rotary
from safeops.llama._families import projection_of
from safeops.llama._record import Batch, Call, DecodingLoop, Inputs, Layers, mark_of
from safeops.padding.internal import Mask
from safeops.rope.internal import FP32_LIMIT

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
    projection = projection_of(head)
    classes = None if projection is None else _projection.classes(projection)
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if classes is not None and (highest := max(_ids(getattr(config, name, None)), default=0)) >= classes:
            raise InputError(
                f"{name} is {highest}, but the model has {classes} tokens.\nIf tokens were added to the tokenizer, "
                "call model.resize_token_embeddings(len(tokenizer)); else check that it belongs to this model."
            )


def join_loop(call: Call) -> None:
    """In a head's call: take the loop's record out of the arguments, and trust the ids that the loop has chosen."""
    loop = call.loop = call.arguments.pop(_ARGUMENT, None) or _loop_around(call)
    if loop is not None and loop.has_chosen and loop.last is not None and loop.last.vocabulary is not None:
        call.ids_are_checked = loop.highest_id < loop.last.vocabulary


def _loop_around(call: Call) -> DecodingLoop | None:
    return None if call.outer is None else call.outer.loop


def attach_layers(call: Call) -> Layers:
    """A loop walks the layers once, and again if a callback has since added a hook or switched the mode."""
    loop, state = _loop_around(call), (call.module, call.module.training, RemovableHandle.next_id)
    if loop is None:
        return _layers.attach(call.patch, call.module)
    if loop.layers is None or loop.layers[0] != state:
        loop.layers = state, _layers.attach(call.patch, call.module)
    return loop.layers[1]


def read(call: Call) -> Inputs:
    """A base model's checked input."""
    loop = _loop_around(call)
    if loop is None:
        return _inputs.read(call)
    loop.last = _next_step(call, loop) or _inputs.read(call)
    if loop.last.positions is not None:
        loop.position = int(loop.last.positions.max())
    loop.position += 1
    return loop.last


def _next_step(call: Call, loop: DecodingLoop) -> Inputs | None:
    """What the loop sends after `loop.last`, or None if this call may hold something else."""
    last, arguments, family = loop.last, call.arguments, call.patch.family
    if last is None or not (call.outer and call.outer.ids_are_checked and call.is_stock):
        return None
    keys, cache, mask = last.mask.keys, cache_of(arguments), arguments.get("attention_mask")
    rows, past = keys.shape
    is_plain = last.mask.is_binary and not (last.mask.is_4d or last.mask.dense is not None or last.batch.splits.any())
    if not (is_plain and keys[:, -1].all()) or last.positions_were_mended or loop.position >= FP32_LIMIT:
        return None
    tokens = _inputs.tokens_of(arguments)
    if cache is None or tokens.shape[:2] != (rows, 1) or _inputs.offsets_wanted(arguments):
        return None
    if not (keys.all() if mask is None else isinstance(mask, Tensor) and mask.shape == (rows, past + 1)):
        return None
    cached = caches.length(cache, ERA.cache_slots(family.cls(family.base), arguments))
    if past != last.batch.past + last.batch.real.shape[1] or (not isinstance(cached, Tensor) and cached != past):
        return None
    if _inputs.wanted_by_head(call.outer) or origin.unknown_hook(call.module):
        return None
    if _rotary.depends_on_length(family, call.module):  # Stock waits for the positions too.
        return None
    caches.require_room(cache, past, 1)
    new = np.ones((rows, 1), dtype=bool)
    return replace(
        last,
        batch=Batch(real=new, splits=~new, past=past),
        mask=Mask(keys=np.concatenate((keys, new), 1)),
        positions=None,
        position_axes=None,
        positions_stay=arguments.get("position_ids") is not None,
        has_images_in_padding=False,
        bad_ids_under_padding=None,
    )
