"""What `generate()` does differently for a patched model whose cache is preallocated."""

import copy
import functools
from typing import Any

import transformers
from torch import Tensor, nn

from safeops.llama import _compat, _hooks

_MASK_BUILDER = "create_masks_for_generate"


def keep_padding_mask(*, attention_mask: Tensor | None, **unused: Any) -> Tensor | None:
    """In place of a 4-D mask for each kind of layer, which the checks would only have to read back."""
    return attention_mask


def attach(head: nn.Module) -> None:
    if not (_compat.IS_LEGACY or hasattr(head, _MASK_BUILDER)):
        head.__dict__[_MASK_BUILDER] = keep_padding_mask


def detach(head: nn.Module) -> None:
    if head.__dict__.get(_MASK_BUILDER) is keep_padding_mask:
        del head.__dict__[_MASK_BUILDER]


def _allow_graph_breaks() -> None:
    """The checks run outside the graph, so drop `fullgraph`, as transformers does for flash attention."""
    stock = transformers.PreTrainedModel.get_compiled_call

    @functools.wraps(stock)
    def get_compiled_call(self: Any, compile_config: Any) -> Any:
        config = compile_config or transformers.CompileConfig()
        if config.fullgraph and any(map(_hooks.has_any, self.modules())):
            compile_config = copy.copy(config)
            compile_config.fullgraph = False
        return stock(self, compile_config)

    transformers.PreTrainedModel.get_compiled_call = get_compiled_call  # type: ignore[method-assign]


# On import, so that a model which is unpickled in a new process finds it there too.
if _compat.IS_SUPPORTED and not _compat.IS_LEGACY:
    _allow_graph_breaks()
