"""How many layers to recompute, and in which parts to run a batch, from sizes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from safeops._core.memory import readable

_BACKWARD = 0.35
"""The gradients that are alive within a layer's backward, as a share of what that layer saved."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """One call's sizes in bytes."""

    layers: Sequence[tuple[int, int]]
    """What each layer saves for the backward: for a token, and once, as for weights that autocast has copied."""
    hidden: int
    """One token's hidden state."""
    logits: int
    """All that the head holds at the start of the backward."""
    positions: int
    """Those of the padded batch."""
    tokens: int
    """Those that the layers compute, if they run once."""
    lengths: Sequence[int]
    """Of the documents."""

    def peak(self, recomputed: int, part: int | None = None) -> int:
        """With the first layers recomputed, for all tokens or for a part of this many."""
        tokens = self.tokens if part is None else part
        saved = [each * tokens + once for each, once in self.layers]
        # Around the layers: the embeddings, the last hidden state with its gradient, and the final norm's inputs.
        around = self.positions + 3 * (self.tokens if part is None else sum(self.lengths)) + 3 * tokens
        at_head = sum(saved[recomputed:]) + (self.logits if part is None else 0)
        in_layer = max(sum(saved[recomputed:]), *saved) + _BACKWARD * max(saved) + self.logits / 3
        in_layers = recomputed * tokens * self.hidden + max(at_head, in_layer)
        return int(around * self.hidden + max(in_layers, self.logits))


@dataclass(frozen=True, kw_only=True)
class Fit:
    recomputed: int
    parts: Sequence[int] = ()
    """The number of documents in each, unless the batch runs whole."""
    peak: int
    reason: str
    is_over: bool = False


def choose(needs: Needs, budget: int, why_whole: str | None = None) -> Fit:
    """`why_whole` says why the batch cannot run in parts, if it cannot."""
    depth, limit = len(needs.layers), f"the budget of {readable(budget)}"
    whole = f"{needs.tokens} tokens would hold {readable(needs.peak(0))}"
    for recomputed in range(depth + 1):
        if (peak := needs.peak(recomputed)) <= budget:
            return Fit(
                recomputed=recomputed, peak=peak, reason=f"{whole}, {'over' if recomputed else 'within'} {limit}"
            )
    reason = f"{whole}, and {readable(peak)} with every layer recomputed, over {limit}"
    if why_whole or len(needs.lengths) < 2:
        why = f"; it cannot run in parts, since {why_whole}" if why_whole else ", and they are one sequence"
        return Fit(recomputed=depth, peak=peak, reason=reason + why, is_over=True)
    longest, parts, tokens, largest = max(needs.lengths), [0], 0, 0
    for length in needs.lengths:
        if tokens + length > longest and needs.peak(depth, tokens + length) > budget:
            parts, tokens = [*parts, 0], 0
        parts[-1], tokens = parts[-1] + 1, tokens + length
        largest = max(largest, tokens)
    peak = needs.peak(depth, largest)
    if peak > budget:
        reason = (
            f"even in parts the batch would hold {readable(peak)} with its sequence of {longest} tokens, over {limit}"
        )
    return Fit(recomputed=depth, parts=parts, peak=peak, reason=reason, is_over=peak > budget)
