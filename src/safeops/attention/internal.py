"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.attention._compiled import attend as attend_as_operator
from safeops.attention._dispatch import AttentionBackend, make_request, require_installed
from safeops.attention._dispatch import choose as choose_backend
from safeops.attention._flash_attn import add_model_kernel
from safeops.attention._plan import LayerOptions, Plan
from safeops.attention._replaced_sdpa import why_padded as why_sdpa_needs_padding
from safeops.attention._request import Request

__all__ = [
    "AttentionBackend",
    "LayerOptions",
    "Plan",
    "Request",
    "add_model_kernel",
    "attend_as_operator",
    "choose_backend",
    "make_request",
    "require_installed",
    "why_sdpa_needs_padding",
]
