"""A stand-in for the variable-length flash kernel under torch's `varlen_attn`, with that kernel's refusals."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from tools.simcuda import _counts
from tools.simcuda._attention import Attention
from tools.simcuda._machine import settings
from tools.simcuda._operators import HALF, on_host, register

_MOST_SEQUENCES = 65535


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@dataclasses.dataclass(frozen=True)
class _Call:
    """q is [T, H, D], and sequence i is its rows from `query_bounds[i]` to `query_bounds[i + 1]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    longest_query: int
    longest_key: int
    dropout: float
    is_causal: bool
    scale: float | None = None
    window_size_left: int | None = None
    window_size_right: int | None = None

    @property
    def window(self) -> list[int | None]:
        """How many keys before and after its own a query sees; None is all."""
        causal = self.is_causal and self.longest_query > 1
        sizes = (self.window_size_left, 0 if causal else self.window_size_right)
        return [None if size is None or size < 0 else size for size in sizes]

    def check(self) -> None:
        q, k, v, bounds = self.q, self.k, self.v, (self.query_bounds, self.key_bounds)
        if self.dropout or any(x is None for x in bounds):
            raise NotImplementedError("The simulated flash kernel serves only variable lengths, without dropout.")
        takes_dtype = q.dtype in HALF or (q.dtype == torch.float32 and settings.flash_takes_float32)
        _require(settings.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
        _require(takes_dtype, "FlashAttention only support fp16 and bf16 data type")
        _require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
        _require(all(x.dtype == torch.int32 for x in bounds), "cu_seqlens must have dtype int32")
        _require(all(x.is_contiguous() for x in bounds), "cu_seqlens must be contiguous")
        _require(all(x.stride(-1) == 1 for x in (q, k, v)), "Input tensor must have contiguous last dimension")
        _require(k.shape == v.shape and q.shape[2] == k.shape[2], "k and v must have shape (total_k, heads_k, size)")
        _require(q.shape[2] <= 256 and q.shape[2] % 8 == 0, "head_size must be a multiple of 8, and at most 256")
        _require(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
        sequences = len(self.query_bounds) - 1
        _require(sequences > 0, "batch size must be positive")
        _require(len(self.key_bounds) == sequences + 1, "cu_seqlens_k must have shape (batch_size + 1)")
        _require(
            sequences <= _MOST_SEQUENCES,
            f"CUDA error: invalid configuration argument ({sequences} sequences are the grid's second axis)",
        )
        # The real kernel trusts these, and would read out of bounds or leave rows unwritten.
        for x, own, longest in zip((q, k), bounds, (self.longest_query, self.longest_key), strict=True):
            ends = on_host(own)
            inside = ends[0] >= 0 and ends[-1] <= len(x) and ends.diff().min() >= 0
            _require(inside, "CUDA error: an illegal memory access was encountered (cu_seqlens leave the tensor)")
            _require(ends.diff().max() <= longest, f"A sequence is longer than its max_seqlen of {longest}")

    def check_one_query_each(self) -> None:
        """For a decoding step, the forward kernel reshapes each group of heads into a sequence."""
        if self.longest_query == 1 and self.q.shape[1] > self.k.shape[1] and self.window == [None, None]:
            on_host(self.q).reshape(len(self.query_bounds) - 1, *self.q.shape[1:])

    def batches(self) -> Iterator[tuple[Tensor, Tensor, Attention]]:
        """Sequences of equal lengths together: their [B, S] query rows and key rows, and the attention between."""
        query_bounds, key_bounds = on_host(self.query_bounds).long(), on_host(self.key_bounds).long()
        lengths = query_bounds.diff() * (self.longest_key + 1) + key_bounds.diff()
        before, after = self.window
        for pair in lengths.unique().tolist():
            queries, keys = map(torch.arange, divmod(pair, self.longest_key + 1))
            ahead = keys - queries[:, None] - (len(keys) - len(queries))  # The last query is at the last key.
            visible = (ahead >= -(len(keys) if before is None else before)) & (
                ahead <= (len(queries) if after is None else after)
            )
            yield (
                query_bounds[:-1][lengths == pair, None] + queries,
                key_bounds[:-1][lengths == pair, None] + keys,
                Attention(scale=self.scale, visible=visible),
            )


def _read(tensor: Tensor, rows: Tensor) -> Tensor:
    return on_host(tensor)[rows].transpose(1, 2)


def _write(tensor: Tensor, rows: Tensor, values: Tensor) -> None:
    on_host(tensor)[rows] = values.transpose(1, 2).to(tensor.dtype)


def _forward(*args: object, num_splits: int | None = None, **options: object) -> tuple[Tensor, ...]:
    for name in ("seqused_k", "alibi_slopes", "block_table"):
        if options.pop(name, None) is not None:
            raise NotImplementedError(f"The simulated flash kernel has no {name}.")
    call = _Call(*args[:9], **options)
    call.check()
    call.check_one_query_each()
    _counts.count("op flash varlen")
    q, out = call.q, torch.empty_like(call.q)
    log_sum_exp = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    for queries, keys, attention in call.batches():
        _write(out, queries, attention.forward(_read(q, queries), _read(call.k, keys), _read(call.v, keys)))
        own = attention.log_sum_exp(_read(q, queries), _read(call.k, keys))
        on_host(log_sum_exp)[:, queries] = own.transpose(0, 1).nan_to_num(torch.nan, neginf=torch.inf)  # With no keys.
    # The backward stand-in does not need the random state, so it stays unwritten.
    return out, log_sum_exp, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum_exp: Tensor, *args: object, **options: object
) -> tuple[Tensor, ...]:
    call = _Call(q, k, v, *args[:6], **options)
    call.check()
    _counts.count("op flash varlen backward")
    results = tuple(torch.empty_like(x) for x in (q, k, v))
    for queries, keys, attention in call.batches():
        grads = attention.backward(
            _read(grad, queries), _read(q, queries), _read(k, keys), _read(v, keys), _read(out, queries)
        )
        for result, rows, values in zip(results, (queries, keys, keys), grads[:3], strict=True):
            _write(result, rows, values)
    return results


def install() -> None:
    register("_flash_attention_forward", _forward)
    register("_flash_attention_backward", _backward)
