"""Computing a shared prefix once, over random trees of sequences."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from safeops import UnsupportedError
from safeops.attention import _sdpa, _shared
from safeops.attention.internal import LayerOptions, Plan, attend_as_operator
from safeops.padding.internal import Mask, RepeatedRows
from tests.attention.oracle import assert_matches, oracle
from tests.attention.test_sinks_and_values import compiles, on_a_gpu
from tests.support import DEVICE, assert_near, host_syncs, randn, tensor

CAUSAL = LayerOptions(True, None, 0.0, None, None)
PADDING = -1


class Batch:
    """Rows of documents. A document is its first position and its ids, among which padding may stand."""

    def __init__(self, rows):
        tokens = [
            [
                (id_, first + n, number > 0 and n == 0)
                for number, (first, ids) in enumerate(row)
                for id_, n in zip(ids, np.cumsum(np.not_equal(ids, PADDING)) - 1, strict=True)
            ]
            for row in rows
        ]
        width = max(*map(len, tokens), 1)
        table = np.array([row + [(PADDING, 0, 0)] * (width - len(row)) for row in tokens])
        self.ids, self.positions, self.real = table[..., 0], table[..., 1], table[..., 0] != PADDING
        self.splits = table[..., 2].astype(bool) & self.real & (self.real.cumsum(1) > 1)

    def plan(self, always=True):
        plan = Plan(Mask(keys=self.real), self.splits, DEVICE, is_unpadded=True)
        with mock.patch.object(_shared, "_LEAST_GAIN", -1 if always else _shared._LEAST_GAIN):
            self.reason = plan.share_prefixes(self.ids, self.positions, 576, torch.bfloat16)
        return plan

    def documents(self):
        """The flat places of each one's tokens."""
        places, starts = np.flatnonzero(self.real), self.splits | (self.real.cumsum(1) == 1)
        return [own for own in np.split(places, np.flatnonzero(starts[self.real])) if len(own)]


@st.composite
def trees(draw):
    documents, rows = [(0, [])], []
    tokens = st.lists(
        st.sampled_from([0, 1, 256, *[PADDING] * draw(st.booleans())]), max_size=draw(st.sampled_from([3, 14]))
    )
    for _ in range(draw(st.integers(1, 5))):
        rows.append([])
        for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
            first, ids = draw(st.sampled_from(documents[::-1]))
            stem = ids[: len(ids) - draw(st.integers(0, len(ids)))]
            documents.append((draw(st.sampled_from([first] * 4 + [3])), stem + draw(tokens)))
            rows[-1].append((documents[-1][0], [PADDING] * draw(st.integers(0, 2)) + documents[-1][1]))
    return Batch(rows)


def group(prompt, completions, first_id=0):
    return [[(0, [first_id] + [1] * (prompt - 1) + [2 + n] * length)] for n, length in enumerate(completions)]


class Model:
    """Two attention layers, so that a wrong state reaches later tokens."""

    def __init__(self, has_sinks=False, value_size=8, dtype=torch.float32):
        self.sizes, self.dtype = (4 * 8, 2 * 8, 2 * value_size), dtype
        self.weights = [randn(257, 4 * value_size, grad=True), randn(4 * value_size, sum(self.sizes), grad=True)]
        self.sinks = randn(4, grad=True) if has_sinks else None
        self.leaves = self.weights + [self.sinks] * has_sinks

    def embed(self, batch):
        return self.weights[0][tensor(batch.ids.clip(0))] + tensor(batch.positions)[..., None].sin()

    def layers(self, x, attend):
        for _ in range(2):
            parts = (x @ self.weights[1] / 8).to(self.dtype).split(self.sizes, 1)
            x = x + attend(*(y.unflatten(1, (n, -1)) for y, n in zip(parts, (4, 2, 2), strict=True))).flatten(1).float()
        return x

    def planned(self, batch, plan, options=CAUSAL, backend="auto"):
        def attend(*qkv):
            return plan.attend(backend, *(x[None].transpose(1, 2) for x in qkv), options, self.sinks)[0][0]

        return plan.pad(self.layers(plan.unpad(self.embed(batch)), attend))

    def alone(self, batch, window=None, softcap=None):
        lengths, places = [len(own) for own in batch.documents()], tensor(np.flatnonzero(batch.real))
        options = {"window": window, "softcap": softcap, "sinks": self.sinks, "columns": places}
        x = self.embed(batch)
        out = self.layers(x.flatten(0, 1)[places], lambda *qkv: oracle(*qkv, lengths, lengths, **options))
        return torch.zeros_like(x).flatten(0, 1).index_copy(0, places, out).view_as(x).double()


@settings(max_examples=200)
@given(trees())
def test_tokens_are_one_exactly_if_all_before_them_is_the_same(batch):
    plan, nodes = batch.plan(), {}
    sources, ids, positions = plan.sources(), batch.ids.ravel(), batch.positions.ravel()
    for places in batch.documents():
        path = ()
        for place in places:
            path += (ids[place], positions[place], place - places[0])
            assert nodes.setdefault(path, sources[place]) == sources[place]
    assert sorted(nodes.values()) == list(range(plan.tokens_computed))
    assert plan.tokens_given == batch.real.sum()
    assert (batch.reason is None) == (plan.tokens_computed < plan.tokens_given)
    assert (sources[~batch.real.ravel()] == -1).all()
    assert sources[plan.computed.ravel()].tolist() == list(range(plan.tokens_computed))


@settings(max_examples=60)
@given(
    trees().filter(lambda batch: batch.real.any()),
    st.none() | st.integers(1, 6),
    st.sampled_from([None, None, 1.5]),
    st.sampled_from([(False, 8), (True, 8), (False, 4)]),
    st.sampled_from([3, 512]),
)
def test_each_document_as_if_alone(batch, window, softcap, kind, block):
    model = Model(*kind)
    with mock.patch.object(_sdpa, "BLOCK", block):
        out = model.planned(batch, batch.plan(), CAUSAL._replace(window=window, softcap=softcap))
        assert_matches(out, model.alone(batch, window, softcap), model.leaves)


@on_a_gpu
@given(trees().filter(lambda batch: batch.real.any()), st.none() | st.integers(1, 6), st.booleans())
def test_on_the_fused_kernels(batch, window, has_sinks):
    model = Model(has_sinks, dtype=torch.bfloat16)
    out = model.planned(batch, batch.plan(), CAUSAL._replace(window=window))
    assert_matches(out, model.alone(batch, window), model.leaves, 2**-5)


@given(trees().filter(lambda batch: batch.real.any()), st.booleans(), st.data())
def test_taking_positions_is_indexing_the_padded_batch(batch, always, data):
    plan = batch.plan(always)
    x = randn(plan.tokens_computed, 3, grad=True)
    places = np.array(data.draw(st.lists(st.integers(0, batch.real.size - 1))), dtype=np.int64)
    expected = torch.cat((x, x.new_zeros(1, 3))).double()[tensor(plan.sources())]
    assert_matches(plan.take(x, places), expected[tensor(places)], [x])
    assert torch.equal(plan.pad(x).flatten(0, 1).double(), expected)


@pytest.mark.parametrize(
    ("rows", "computed"),
    [
        (group(384, range(64, 128, 8)), 384 + 736),
        ([row for n in range(4) for row in group(256, [64, 128], n)], 4 * (256 + 192)),
        (group(100, [300] * 8), 100 + 2400),
        (group(1, [300] * 8), None),
        (group(20, [300] * 8), None),
        (group(1500, [8000] * 8), None),
    ],
    ids=["GRPO", "DPO", "system prompt", "first token", "chat template", "attention outweighs it"],
)
def test_what_pays(rows, computed):
    batch = Batch(rows)
    plan = batch.plan(always=False)
    assert plan.tokens_computed == (computed or plan.tokens_given)
    assert batch.reason is None if computed else "too few to pay" in batch.reason


def test_a_padded_plan_shares_nothing():
    batch = Batch(group(6, [1, 2]))
    plan = Plan(Mask(keys=batch.real), batch.splits, DEVICE)
    assert "padded" in plan.share_prefixes(batch.ids, batch.positions, 64, torch.bfloat16)
    assert plan.tokens_computed == plan.tokens_given


@pytest.mark.parametrize(("change", "message"), [({"causal": False}, "not causal"), ({"dropout": 0.1}, "dropout")])
def test_attention_that_would_tell_copies_apart_is_refused(change, message):
    batch = Batch(group(6, [1, 2]))
    with pytest.raises(UnsupportedError, match=message):
        Model().planned(batch, batch.plan(), CAUSAL._replace(**change))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_keeps_only_distinct_tokens_and_nothing_waits_for_the_device(dtype):
    plan, saved, gathered, gather = Batch(group(60, [2] * 8)).plan(), [], [], RepeatedRows._pick

    def watched(rows, x):
        out = gather(rows, x)
        gathered.append(StorageWeakRef(out.untyped_storage()))
        return out

    qkv = [randn(1, 2, plan.tokens_computed, 8, dtype=dtype, grad=True) for _ in range(3)]
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with host_syncs() as syncs:
        with mock.patch.object(RepeatedRows, "_pick", watched), hooks:
            out = plan.attend("auto", *qkv, CAUSAL)[0]
        gc.collect()
        assert [storage.expired() for storage in gathered] == [True, True]
        out.sum().backward()
    assert (sum(saved), syncs) == (3 * out.numel(), [])


def test_gradients_of_copies_are_added_in_one_pass_with_no_atomics():
    x = torch.zeros(1, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    RepeatedRows(np.zeros(1024), 1).gather(x).sum().backward()
    assert (x.grad == 1024).all()  # Term by term, bfloat16 stops at 256.


def test_gradients_repeat_bit_for_bit():
    batch, model, runs = Batch(group(9, [3, 1, 4, 0, 0])), Model(has_sinks=True), []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(2):
            runs.append(torch.autograd.grad(model.planned(batch, batch.plan()).square().sum(), model.leaves))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_under_torch_func():
    batch, model = Batch(group(5, [3, 1, 2])), Model()
    plan, table = batch.plan(), model.weights[0]
    (expected,) = torch.autograd.grad(model.alone(batch, softcap=2.0).sum(), table)

    def total(table):
        model.weights[0] = table
        return model.planned(batch, plan, CAUSAL._replace(softcap=2.0)).sum()

    assert_near(torch.func.grad(total)(table.detach()), expected)


@compiles
def test_a_compiled_layer_serves_any_tree_or_none():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, counter, counts = Model(has_sinks=True), CompileCounterWithBackend("aot_eager"), []

    @torch.compile(backend=counter, fullgraph=True)
    def layers(x, plan):
        def attend(*qkv):
            return attend_as_operator(plan, "auto", *(x[None].transpose(1, 2) for x in qkv), CAUSAL, model.sinks)[0]

        return model.layers(x, attend)

    for rows in (group(5, [3]), group(7, [2]), group(6, [1, 4, 0]), group(9, [2, 2]) + group(4, [5, 1], 7)):
        batch = Batch(rows)
        plan = batch.plan()
        out = plan.pad(layers(plan.unpad(model.embed(batch)).clone(), plan))
        assert_matches(out, model.alone(batch), model.leaves)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]  # The second shape is what makes torch.compile leave a size open.
