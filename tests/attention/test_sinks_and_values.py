"""Attention sinks, and values of another size than the keys."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from safeops._core.backends import HAS_CUSTOM_OPS
from safeops.attention import varlen_attention
from safeops.attention.internal import LayerOptions, Plan, attend_as_operator
from safeops.padding.internal import Mask
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.attention.test_attention import options
from tests.attention.test_buckets import padded
from tests.attention.test_gpu_backends import LENGTHS, OPTIONS, backends, skip_unless_it_runs
from tests.support import DEVICE, allocations, assert_near, randn, tensor

on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, real or simulated")
compiles = pytest.mark.skipif(not HAS_CUSTOM_OPS, reason="needs torch 2.4")
REAL = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], dtype=bool)


@settings(max_examples=120)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.sampled_from([0, 0, 1, 6])), min_size=1, max_size=5),
    options,
    st.sampled_from([(True, 8), (True, 3), (True, 24), (False, 3), (False, 24)]),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([3, 512]),
)
def test_each_sequence_as_if_alone(pairs, options, kind, calls, block):
    q_lengths, k_lengths = [new for new, _ in pairs], [new + old for new, old in pairs]
    leaves = inputs(sum(q_lengths), sum(k_lengths), value_size=kind[1]) + [randn(4, grad=True)] * kind[0]
    qkv, options = leaves[:3], {**options, "sinks": leaves[3] if kind[0] else None}
    with padded(calls, block):
        out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), **options)
        assert_matches(out, oracle(*qkv, q_lengths, k_lengths, **options), leaves)


@on_a_gpu
@backends
@pytest.mark.parametrize("lengths", [*LENGTHS.values(), ([1, 1], [4, 2])], ids=[*LENGTHS, "one query each"])
@pytest.mark.parametrize(("options", "value_size"), list(zip(OPTIONS, [32, 64, 128] * 2, strict=True)), ids=str)
def test_in_half_precision(backend, lengths, options, value_size):
    skip_unless_it_runs(backend, has_sinks=True, **options)
    qkv, sinks = inputs(*map(sum, lengths), size=64, value_size=value_size, dtype=torch.bfloat16), randn(4, grad=True)
    queries, keys = map(layout_of, lengths)
    out = varlen_attention(*qkv, queries, key_layout=keys, sinks=sinks, backend=backend, **options)
    assert_matches(out, oracle(*qkv, *lengths, sinks=sinks, **options), [*qkv, sinks], 2**-6)


@on_a_gpu
@pytest.mark.parametrize("how", ["checkpoint", "copies", "twice", "only sinks"])
def test_a_fused_kernels_gradients_however_its_tensors_are_kept(how):
    skip_unless_it_runs("varlen", has_sinks=True)
    qkv, sinks = inputs(9, 9, dtype=torch.bfloat16), randn(4, grad=True)
    qkv = [x.detach() for x in qkv] if how == "only sinks" else qkv

    def run():
        return varlen_attention(*qkv, layout_of([4, 5]), sinks=sinks, backend="varlen")

    copies = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
    with copies if how == "copies" else contextlib.nullcontext():
        out = checkpoint(run, use_reentrant=False) if how == "checkpoint" else run()
    if how == "twice":
        out.sum().backward(retain_graph=True)
    leaves = [x for x in (*qkv, sinks) if x.requires_grad]
    assert_matches(out, oracle(*qkv, [4, 5], [4, 5], sinks=sinks), leaves, 2**-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_that_take_nothing_or_everything(dtype):
    qkv, sinks = inputs(9, 9, dtype=dtype), tensor([-torch.inf, -1e4, 1e4, 0.0]).requires_grad_()
    out = varlen_attention(*qkv, layout_of([4, 5]), sinks=sinks)
    assert_matches(out, oracle(*qkv, [4, 5], [4, 5], sinks=sinks), [*qkv, sinks], 2**-6)


@pytest.mark.parametrize("options", [{}, {"window": 64}], ids=str)
@pytest.mark.parametrize(("has_sinks", "value_size"), [(True, 8), (False, 4), (False, 16)])
def test_no_scores_are_held(has_sinks, value_size, options):
    qkv, sinks = inputs(1500, 1500, value_size=value_size), randn(4, grad=True) if has_sinks else None
    with allocations() as sizes:
        varlen_attention(*qkv, layout_of([1500]), sinks=sinks, **options).sum().backward()
    assert max(sizes) <= 4 * 1500 * 1512 if options else max(sizes) < 1500**2 / 2  # At most one head's mask.


def layer_inputs(length):
    shapes = ((4, length, 8), (2, 5, 8), (2, 5, 6))
    return [randn(2, *shape, grad=True) for shape in shapes] + [randn(4, grad=True)]


def rows_alone(q, k, v, sinks, real, window):
    new = real[:, -q.shape[2] :]
    rows = (x.transpose(1, 2)[tensor(own)] for x, own in ((q, new), (k, real), (v, real)))
    return oracle(*rows, new.sum(1).tolist(), real.sum(1).tolist(), sinks=sinks, window=window)


@pytest.mark.parametrize("real", [REAL, REAL | True], ids=["padded", "whole"])
@pytest.mark.parametrize("length", [5, 2, 1])
@pytest.mark.parametrize("way", ["plain", "weights", "4-D", "additive", pytest.param("compiled", marks=compiles)])
def test_every_way_through_a_plan(way, length, real):
    age = np.arange(5 - length, 5)[:, None] - np.arange(5)
    dense = tensor((real[:, None] & (age >= 0) & (age < 3))[:, None])
    dense = {"4-D": dense, "additive": torch.where(dense, 0.0, -torch.inf)}.get(way)
    mask = Mask(keys=real, dense=dense, is_4d=dense is not None)
    plan = Plan(mask, real[:, :length] & False, DEVICE, needs_weights=way == "weights")
    *qkv, sinks = leaves = layer_inputs(length)
    options = LayerOptions(True, None, 0.0, 3, None)
    if way == "compiled":
        if length == 1:
            plan.prepare_decode_step(5, DEVICE)
        torch.compiler.reset()
        out = torch.compile(attend_as_operator, backend="aot_eager", fullgraph=True)(plan, "auto", *qkv, options, sinks)
    else:
        out, weights, *_ = plan.attend("auto", *qkv, options, sinks)
    if way == "weights":
        assert_near((weights @ qkv[2].repeat_interleave(2, 1)).transpose(1, 2), out)
    assert_matches(out[tensor(plan.real)], rows_alone(*leaves, real, 3), leaves)


@compiles
def test_the_operator():
    plan, (*qkv, sinks) = Plan(Mask(keys=REAL), REAL & False, DEVICE), layer_inputs(5)
    arguments = (*qkv, plan.code, plan.code, "auto", True, None, 0.0, None, None, None, sinks)
    assert set(torch.library.opcheck(torch.ops.safeops.attention, arguments).values()) == {"SUCCESS"}
