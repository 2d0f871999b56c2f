"""Causal attention for distinct tokens, each against the whole sequence before it, and when that pays."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safeops.attention import _dispatch
from safeops.attention._request import Job
from safeops.errors import UnsupportedError
from safeops.padding.internal import SharedPrefixes

_SCORES_IN_A_TOKEN = 5
"""Times the hidden size C. Forward and backward, a layer takes about 72 C^2 operations a token and 14 C a score."""
_SHARED_SCORE = 1.5
"""The cost of a score under sharing, where the backward recomputes it and SDPA needs a mask."""
_LEAST_GAIN = 0.1
"""The share of the work that pays for gathering keys and values, and for their launches."""


def why_not(prefixes: SharedPrefixes, hidden_size: int) -> str | None:
    (tokens, scores), (computed, computed_scores) = prefixes.work()
    if computed == tokens:
        return "no sequences begin alike"
    token = _SCORES_IN_A_TOKEN * hidden_size
    if computed * token + _SHARED_SCORE * computed_scores > (1 - _LEAST_GAIN) * (tokens * token + scores):
        return f"only {tokens - computed} of {tokens} tokens repeat a prefix, which is too few to pay"
    return None


def attend(backend: str, job: Job, prefixes: SharedPrefixes, *, recomputes: bool) -> Tensor:
    """[T, H, D] distinct tokens. With `recomputes`, the gathered keys and values are not kept for the backward."""
    q, k, v, sinks, _, _, request = job
    if request.dropout or not request.causal:
        raise UnsupportedError(
            f"A layer's attention {'has dropout' if request.causal else 'is not causal'}, so sequences that begin "
            "alike do not give the same states there.\nPass share_prefixes=False to patch_flash_attn()."
        )

    def run(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        k, v = prefixes.key_rows.gather_each(k, v)
        return _dispatch.run(backend, Job(q, k, v, sinks, prefixes.queries, prefixes.keys, request))

    if not (recomputes and torch.is_grad_enabled()) or request.is_transformed:
        return run(q, k, v, sinks)
    out: Tensor = checkpoint(run, q, k, v, sinks, use_reentrant=False, preserve_rng_state=False)
    return out
