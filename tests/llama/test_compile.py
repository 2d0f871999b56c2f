"""Under torch.compile a decoder layer is one graph, whatever the lengths."""

import pytest
import torch

from safeops import InputError
from safeops._core import backends
from safeops.attention import _compiled
from safeops.attention._plan import LayerOptions, Plan
from safeops.llama import patch_info
from safeops.padding._masks import Mask
from tests.llama.models import LEFT, PACKED, Batch, assert_as_alone, causal_lm, modern, pair
from tests.support import DEVICE, assert_near, randn

pytestmark = [modern, pytest.mark.slow, pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")]

# The first four vary the tokens, the rows, and whether there is padding. The others add only new lengths.
GRIDS = [PACKED, LEFT, [[1] * 7 + [2] * 4, [1, 1] + [0] * 9, [1] * 11], [[1, 2, 2, 3, 3]] * 4]
GRIDS += [[[1] * 8] * 2, [[0, 1, 1, 2, 2, 2, 2]] * 5]


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


class Graphs(list):
    """A compiler back end that keeps the graphs."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    __hash__, __eq__ = object.__hash__, object.__eq__


@pytest.mark.parametrize(
    ("family", "changes"), [("Llama", {}), ("Gemma2", {"sliding_window": 3, "attn_logit_softcapping": 1.0})]
)
def test_a_layer_is_one_graph_and_new_lengths_compile_nothing(family, changes):
    (stock, patched), graphs, counts = pair(causal_lm(family), **changes), Graphs(), []
    for layer in patched.model.layers:
        layer.compile(backend=graphs, fullgraph=True)
    for batch in map(Batch, GRIDS):
        assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]  # The second shape is what makes torch.compile leave a size open.


def test_the_whole_model_has_all_layers_in_one_graph_and_keeps_its_checks():
    (stock, patched), graphs, counts = pair(), Graphs(), []
    compiled = torch.compile(patched, backend=graphs)
    for batch in map(Batch, GRIDS):
        assert_as_alone(stock, patched, batch, compiled(batch.ids, batch.segments, labels=batch.labels))
        counts.append(len(graphs))
    assert counts[3] == counts[-1]
    calls = {sum(node.target is torch.ops.safeops.attention for node in graph.graph.nodes) for graph in graphs}
    assert calls == {0, 2}
    with pytest.raises(InputError):
        compiled(batch.ids + 100, batch.segments, labels=batch.labels)


def test_compiled_layers_under_activation_checkpointing():
    (stock, patched), batch = pair(), Batch(PACKED)
    for layer in patched.model.layers:
        layer.self_attn.compile(backend="aot_eager", fullgraph=True)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


def test_generating_with_compiled_layers():
    (stock, patched), batch = pair(), Batch(LEFT)
    patched.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    inputs = {"input_ids": batch.ids, "attention_mask": batch.mask, "max_new_tokens": 4}
    assert torch.equal(patched.eval().generate(**inputs), stock.eval().generate(**inputs))
    patched.model.layers[1].compile(backend="aot_eager", fullgraph=True)
    patched(batch.ids, batch.mask, use_cache=False)
    assert "decode" not in str(patch_info(patched).passed_over)


def operands(dropout=0.0):
    batch = Batch(PACKED)
    splits = (batch.positions == 0) & (batch.segments > 1)
    plan = Plan(Mask(keys=batch.real.cpu().numpy()), splits.cpu().numpy(), DEVICE)
    q, k, v = (randn(2, 6, heads, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2))
    return plan, q, k, v, LayerOptions(True, None, dropout, 2, None)


def test_the_operator():
    plan, q, k, v, options = operands()
    arguments = (q, k, v, plan.code, plan.code, "auto", *options)
    assert set(torch.library.opcheck(torch.ops.safeops.attention, arguments).values()) == {"SUCCESS"}
    assert torch.Tag.cudagraph_unsafe in torch.ops.safeops.attention.default.tags


def test_the_backward_sees_the_forwards_dropout():
    plan, q, k, v, options = operands(dropout=0.5)
    out = _compiled.attend(plan, "auto", q, k, v, options)
    # The output is linear in v, so under the same dropout its sum is <v, gradient>.
    assert_near((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())
    assert not torch.equal(out, _compiled.attend(plan, "auto", q, k, v, options))
