"""What `generate()` does differently for a patched model. Each function hands any other model's call on."""

import copy
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from safeops._core.calls import cache_length, cache_of
from safeops._core.checks import fetch
from safeops._hf import ERA, origin
from safeops.llama import _rotary
from safeops.llama._record import mark_of

Function = Callable[..., Any]


def masks_for_static_cache(head: Any, **kwargs: Any) -> Any:
    """The 2-D mask, in place of a 4-D one for each kind of layer that the checks would only have to read back."""
    if mark_of(head) is not None and origin.has_stock_forward(head) and origin.has_stock_forward(head.base_model):
        return kwargs["attention_mask"]
    return ERA.build_masks_for_generate(**kwargs)


def compiled_call(stock: Function, model: Any, compile_config: Any) -> Any:
    """The checks run outside the graph, so drop `fullgraph`, as transformers does for flash attention."""
    config = compile_config or transformers.CompileConfig()
    if config.fullgraph and any(map(mark_of, model.modules())):
        compile_config = copy.copy(config)
        compile_config.fullgraph = False
    return stock(model, compile_config)


def refill_for_each_row(stock: Function, head: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Drop the cache when any one row's own length passes that at which the rotary scaling switches."""
    mark, cache, mask = mark_of(head), cache_of(kwargs), kwargs.get("attention_mask")
    if mark is not None and cache is not None and _rotary.depends_on_length(mark.patch.family, head.base_model):
        limit = getattr(head.config, "original_max_position_embeddings", None)
        if limit and input_ids.shape[1] > limit and isinstance(mask, Tensor) and mask.ndim == 2:
            real = fetch({"mask": mask})["mask"] != 0
            before = real[:, : int(cache_length(cache))].sum(1)
            if ((before > 0) & (before <= limit) & (real.sum(1) > limit)).any():
                kwargs.update(dict.fromkeys(kwargs.keys() & {"cache", "past_key_values", "next_sequence_length"}))
    return stock(head, input_ids, *args, **kwargs)
