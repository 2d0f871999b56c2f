"""Attention written out in float64, one sequence at a time."""

import torch

from safeops.padding import SequenceLayout
from tests.support import assert_near, randn, tensor


def layout_of(lengths):
    return SequenceLayout.from_cu_seqlens(tensor([0, *lengths]).cumsum(0))


def oracle(
    q, k, v, q_lengths, k_lengths, *, causal=True, scale=None, window=None, softcap=None, sinks=None, columns=None
):
    columns = torch.arange(len(k), device=k.device) if columns is None else columns
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    outputs = []
    for query, key, value, at in zip(
        q.double().split(q_lengths), *(x.split(k_lengths) for x in (k, v, columns)), strict=True
    ):
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or q.shape[2] ** -0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        behind = (at[len(key) - len(query) :, None] if causal or window else at.new_zeros(len(query), 1)) - at
        hidden = ((behind < 0) & causal) | (behind.abs() >= (window or 2**30))
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.double()[:, None, None].expand(-1, len(query), 1)), -1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value))
    return torch.cat(outputs)


def inputs(queries, keys, heads=4, kv_heads=2, size=8, dtype=torch.float32, value_size=None):
    shapes = ((queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size))
    return [randn(*shape, dtype=dtype, grad=True) for shape in shapes]


def assert_matches(out, expected, qkv, tolerance=1e-5):
    grad = randn(*out.shape, dtype=out.dtype)
    got, wanted = torch.autograd.grad(out, qkv, grad), torch.autograd.grad(expected, qkv, grad.double())
    # One scale for all three: a sequence of one token has a true gradient of 0 for q and k.
    assert_near(out, expected, tolerance)
    assert_near(torch.cat([x.flatten() for x in got]), torch.cat([x.flatten() for x in wanted]), tolerance)
