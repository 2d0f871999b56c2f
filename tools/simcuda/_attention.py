"""The attention that every fused stand-in computes: plain, in float32, on CPU tensors of shape [B, H, S, D]."""

import dataclasses

import torch
from torch import Tensor


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1)


def _sum_repeated_heads(grad: Tensor, heads: int) -> Tensor:
    return grad.unflatten(1, (heads, -1)).sum(2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    scale: float | None
    bias: Tensor | None = None
    visible: Tensor | None = None
    """Which keys each query sees. A query that sees none gives zeros."""
    dropout: float = 0.0
    seed: int = 0

    def _scale(self, q: Tensor) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q.float() @ _repeat_heads(k, q.shape[1]).mT * self._scale(q)
        if self.bias is not None:
            scores += self.bias
        if self.visible is not None:
            scores.masked_fill_(~self.visible, -torch.inf)
        return scores

    def _weights(self, q: Tensor, k: Tensor) -> Tensor:
        return torch._safe_softmax(self._scores(q, k), -1)

    def log_sum_exp(self, q: Tensor, k: Tensor) -> Tensor:
        return self._scores(q, k).logsumexp(-1)

    def _drop(self, weights: Tensor) -> Tensor:
        if not self.dropout:
            return weights
        kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(self.seed)) >= self.dropout
        return torch.where(kept, weights / (1 - self.dropout), 0.0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self._drop(self._weights(q, k)) @ _repeat_heads(v, q.shape[1])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v and the bias. Given the saved `out`, it trusts that, as the real kernels do."""
        grad, weights, heads = grad.float(), self._weights(q, k), q.shape[1]
        grad_weights = self._drop(grad @ _repeat_heads(v, heads).mT)
        mean = (grad_weights * weights if out is None else grad * out).sum(-1, keepdim=True)
        grad_scores = weights * (grad_weights - mean)
        return (
            grad_scores @ _repeat_heads(k, heads) * self._scale(q),
            _sum_repeated_heads(grad_scores.mT @ q.float() * self._scale(q), k.shape[1]),
            _sum_repeated_heads(self._drop(weights).mT @ grad, v.shape[1]),
            grad_scores,
        )
