"""Another library may put its own function in place of SDPA. That must then get the call that a stock model makes."""

import types

import torch.nn.functional as F

from safeops.errors import UnsupportedError


def why_padded() -> str | None:
    is_stock = isinstance(F.scaled_dot_product_attention, types.BuiltinFunctionType)
    return None if is_stock else "scaled_dot_product_attention has been replaced"


def refuse_context_parallel(feature: str) -> None:
    """torch's replacement joins the ranks' shards, and is right only for whole rows with no mask."""
    if why_padded() and str(F.scaled_dot_product_attention.__module__).startswith("torch.distributed."):
        raise UnsupportedError(
            f"Under context_parallel, attention between the ranks cannot honour {feature}.\n"
            "Train on whole rows with no padding or marked documents, or leave the context."
        )
