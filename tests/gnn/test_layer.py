import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from safeops import GraphError, InputError, UnsupportedError
from safeops._core import backends
from safeops.gnn import GATv2, GATv2Conv, Graph
from safeops_kernels.graph_attention import _chunks
from tests.gnn.graphs import (
    EDGES,
    NODES,
    SCORES,
    assert_all_near,
    assert_kernel_is_reference,
    by_hand,
    everything,
    graphs,
    import_dgl,
    operands,
    randomised,
    with_gradients,
)
from tests.support import DEVICE, assert_near, host_syncs, randn, tensor

flags = st.booleans()
sizes = st.tuples(st.sampled_from([3, 6]), st.sampled_from([1, 3, 40]), st.integers(1, 2))
needs_kernels = pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")


@given(graphs(), sizes, st.fixed_dictionaries({"residual": flags, "bias": flags, "share_weights": flags}))
def test_as_dgl(backend, graph, size, options):
    dgl, (edges, nodes) = import_dgl(), graph
    options |= {"allow_zero_in_degree": True, "negative_slope": 0.3, "activation": torch.tanh}
    theirs = randomised(dgl.nn.GATv2Conv(*size, **options)).cpu()
    g, x = dgl.graph(tuple(edges.cpu()), num_nodes=nodes), randn(nodes, size[0], grad=True)
    out, weights = theirs(g, x.cpu(), get_attention=True)
    expected = [part.to(DEVICE) for part in with_gradients([out.to(DEVICE), weights.to(DEVICE)], [x])]
    weight_grads = torch.autograd.grad(theirs(g, x.cpu()).sum(), list(theirs.parameters()))

    conv, layer = GATv2Conv(*size, **options).to(DEVICE), GATv2.from_dgl(theirs).to(DEVICE)
    conv.load_state_dict(theirs.state_dict())
    conv.backend = layer.backend = backend
    assert_all_near(with_gradients(conv(g, x, get_attention=True), [x]), expected, 1e-4)
    assert_near(layer(x, g), expected[0].flatten(1))
    ours = torch.autograd.grad(layer(x, g).sum(), list(layer.parameters()))
    assert_near(*(torch.cat([grad.flatten().cpu() for grad in grads]) for grads in (ours, weight_grads)))


@given(
    graphs(),
    sizes,
    st.fixed_dictionaries(
        dict.fromkeys(("concat", "residual", "bias", "share_weights", "add_self_loops"), flags)
        | {"edge_dim": st.sampled_from([None, 1, 3, 7])}
    ),
)
def test_as_pyg(backend, graph, size, options):
    edges, nodes = graph
    theirs = randomised(pytest.importorskip("torch_geometric.nn").GATv2Conv(*size, **options))
    layer, x = GATv2.from_pyg(theirs), randn(nodes, size[0], grad=True)
    layer.backend = backend
    attr = options["edge_dim"] and randn(edges.shape[1], options["edge_dim"], grad=True)
    inputs = [x] if attr is None else [x, attr]
    out, (their_edges, weights) = theirs(x, edges, attr, return_attention_weights=True)
    expected = with_gradients([out, weights], [*inputs, *theirs.parameters()])
    checked = Graph(edges, nodes)  # It takes the layer's rule for self loops.
    out, (our_edges, weights) = layer(x, checked, edge_attr=attr, return_attention=True)
    assert torch.equal(our_edges, their_edges)
    assert_all_near(with_gradients([out, weights], [*inputs, *layer.parameters()]), expected, 1e-4)


@pytest.mark.slow
@given(graphs(), flags, flags, st.sampled_from([(), (3,), (2, 1), (2, 3)]), st.sampled_from([12, 2**22]))
def test_masks_and_features_over_leading_axes(backend, graph, concat, with_attr, varying, chunk):
    edges, nodes = graph
    layer = randomised(GATv2(3, 4, 2, concat=concat, edge_dim=2 if with_attr else None, backend=backend))
    mask, edge_mask = randn(2, 3, nodes) > -0.8, randn(*varying, edges.shape[1]) > -0.8
    x = randn(2, 3, nodes, 3).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    attr = randn(*edge_mask.shape, 2).masked_fill(~edge_mask[..., None], torch.nan).requires_grad_()
    inputs = [x, attr, *layer.parameters()]
    snapshots = zip(
        *(v.flatten(0, 1) for v in (x, mask, edge_mask.expand(2, 3, -1), attr.expand(2, 3, -1, 2))), strict=True
    )
    expected = torch.stack([by_hand(layer, own, edges, m, e, a if with_attr else None) for own, m, e, a in snapshots])
    with mock.patch.object(_chunks, "CHUNK", chunk):
        out = layer(x, Graph(edges, nodes), mask=mask, edge_mask=edge_mask, edge_attr=attr if with_attr else None)
        assert_all_near(with_gradients([out.flatten(0, 1)], inputs), with_gradients([expected], inputs), 1e-4)


@pytest.mark.parametrize("varying", [None, (), (2,)])
def test_features_wider_than_the_heads_may_hold_nan_on_unused_edges(backend, varying):
    layer = randomised(GATv2(4, 3, 2, edge_dim=7, backend=backend))
    edge_mask = None if varying is None else randn(*varying, 8) > -0.5
    masks = (torch.ones_like(EDGES[0], dtype=torch.bool) if edge_mask is None else edge_mask).expand(2, 8)
    x, attr = randn(2, NODES, 4, grad=True), randn(8, 7).masked_fill(~masks.any(0)[:, None], torch.nan)
    attr[6] = torch.nan  # A node's second loop is dropped.
    inputs = [x, attr.requires_grad_(), *layer.parameters()]
    expected = torch.stack([by_hand(layer, x[s], EDGES, None, masks[s], attr) for s in range(2)])
    out = layer(x, Graph(EDGES, NODES), edge_mask=edge_mask, edge_attr=attr)
    assert_all_near(with_gradients([out], inputs), with_gradients([expected], inputs), 1e-4)


def test_gradcheck(backend):
    if backend == "kernel" and DEVICE.type == "cuda":
        pytest.skip("the GPU kernel takes no float64")
    assert torch.autograd.gradcheck(*everything(backend, dtype=torch.float64, snapshots=2), nondet_tol=1e-12)


def test_attention_dropout_drops_what_it_reports(backend):
    layer, x = randomised(GATv2(4, 3, 2, attn_dropout=0.25, backend=backend)), randn(500, NODES, 4)
    out, ((source, target), weights) = layer(x, EDGES, return_attention=True)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    messages = weights[..., None] * layer.fc_src(x).unflatten(-1, (2, 3))[:, source]
    assert_near(out, torch.zeros_like(out).index_add(1, target, messages.flatten(2)))
    assert layer.eval()(x, EDGES, return_attention=True)[1][1].all()


@pytest.mark.parametrize("shape", [(0, NODES), (2, 0, NODES), (0,), (3, 0)])
def test_empty_input(backend, shape):
    layer, x = GATv2(4, 3, 2, attn_dropout=0.1, backend=backend).to(DEVICE), randn(*shape, 4, grad=True)
    out = layer(x, EDGES if shape[-1] else EDGES[:, :0])
    assert out.shape == (*shape, 6)
    out.sum().backward()
    assert not layer.attn.grad.any()


def test_autocast_and_copies(backend):
    layer, x, graph = (
        randomised(GATv2(8, 8, 2, residual=True, backend=backend)),
        randn(3, NODES, 8, grad=True),
        Graph(EDGES, NODES),
    )
    expected = with_gradients([layer(x, graph)], [x])
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = twin(x, graph)
        assert out.dtype == torch.bfloat16
        assert_all_near(with_gradients([out], [x]), expected, 2**-4)


@pytest.mark.parametrize("varying", [(), (3,)])
def test_edge_features_under_autocast(backend, varying):
    # A slope of 1 has no kink at which rounding could change a gradient.
    layer = randomised(GATv2(4, 3, 2, edge_dim=2, negative_slope=1, backend=backend))
    x, attr, graph = randn(3, NODES, 4), randn(*varying, 8, 2, grad=True), Graph(EDGES, NODES)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = layer(x, graph, edge_attr=attr)
    assert out.dtype == torch.bfloat16
    for wanted in (attr, layer.fc_edge.weight):
        exact = layer(x, graph, edge_attr=attr)
        grads = (torch.autograd.grad(own.sum(), wanted, retain_graph=True)[0] for own in (out, exact))
        assert_all_near((out, next(grads)), (exact, next(grads)), 2**-4)


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("edge_dim", [2, 7])
def test_one_compiled_graph_serves_each_graph(backend, edge_dim):
    layer = randomised(GATv2(4, 3, 2, edge_dim=edge_dim, self_loops="replace", backend=backend))
    x, options = randn(3, NODES, 4, grad=True), {"mask": randn(3, NODES) > -1, "edge_attr": randn(8, edge_dim)}
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for graph in (Graph(EDGES, NODES), Graph(EDGES.flip(0), NODES)):
        assert_all_near(
            *(with_gradients([f(x, graph, **options)], [x, *layer.parameters()]) for f in (compiled, layer))
        )


@needs_kernels
@pytest.mark.parametrize(("score", "projected"), [("gatv2", False), *((score, True) for score in SCORES)])
def test_opcheck(score, projected):
    from safeops_kernels.graph_attention import op
    from safeops_kernels.graph_attention.problem import Unprojected

    features, problem = operands(score, EDGES, (4, 3) if projected else (NODES, NODES))
    if not projected:
        features = Unprojected(*(randn(*shape, grad=True) for shape in [(2, NODES, 4), (6, 4), (6,), (6, 4), (6,)]))
    operator = op.on_projected if projected else op.on_unprojected
    assert set(torch.library.opcheck(operator.registered, op.flatten(features, problem)).values()) == {"SUCCESS"}


@needs_kernels
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("mean", [False, True])
def test_each_score_with_every_operand(score, mean):
    assert_kernel_is_reference(*operands(score, EDGES, (4, 3), mean=mean))


def test_projections_that_are_pruned_wrapped_or_hooked_are_honoured(backend):
    layer, x = randomised(GATv2(4, 3, 2, backend=backend)), randn(NODES, 4)
    prune.l1_unstructured(layer.fc_src, "weight", 0.5)
    for _ in range(2):
        layer(x, EDGES).sum().backward()
    assert torch.equal(layer.fc_src.weight_orig.grad != 0, layer.fc_src.weight_mask != 0)
    layer.fc_src.register_forward_pre_hook(lambda _, args: 2 * args[0])
    layer.fc_dst = torch.nn.Sequential(layer.fc_dst, torch.nn.Tanh())
    assert_near(layer(x, EDGES), by_hand(layer, x, EDGES))


def test_a_wrapped_edge_projection_is_refused():
    layer = GATv2(4, 3, 2, edge_dim=1).to(DEVICE)
    layer.fc_edge = torch.nn.Sequential(layer.fc_edge)
    with pytest.raises(UnsupportedError, match="fc_edge is wrapped"):
        layer(randn(NODES, 4), EDGES, edge_attr=randn(8))


def test_an_edge_projection_with_a_bias_is_refused():
    layer = GATv2(4, 3, 2, edge_dim=1).to(DEVICE)
    layer.fc_edge = torch.nn.Linear(1, 6).to(DEVICE)
    with pytest.raises(UnsupportedError, match="a bias"):
        layer(randn(NODES, 4), EDGES, edge_attr=randn(8))


@pytest.mark.parametrize("part", ["fc_src", "fc_dst", "fc_edge"])
def test_a_projection_of_another_width_is_refused(backend, part):
    layer = GATv2(4, 3, 2, edge_dim=4, backend=backend)
    setattr(layer, part, torch.nn.Linear(4, 8, bias=False))
    with pytest.raises(InputError, match="its heads need"):
        layer.to(DEVICE)(randn(NODES, 4), EDGES, edge_attr=randn(8, 4))


def test_layers_that_cannot_be_copied():
    nn = pytest.importorskip("torch_geometric.nn")

    class Doubled(nn.GATv2Conv):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

    for layer in (nn.GATv2Conv(2, 4, aggr="max"), nn.GATv2Conv(2, 4, edge_dim=1, fill_value=0.0), Doubled(2, 4)):
        with pytest.raises(UnsupportedError):
            GATv2.from_pyg(layer)
    for copier, layer in ((GATv2.from_pyg, nn.GATv2Conv(-1, 4)), (GATv2.from_dgl, nn.GATv2Conv(2, 4))):
        with pytest.raises(InputError):
            copier(layer)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("edge_dim", [2, 7])
def test_a_pair_over_snapshots_with_masks_is_pyg_on_what_is_present(backend, loops, edge_dim):
    nn = pytest.importorskip("torch_geometric.nn")
    theirs = randomised(nn.GATv2Conv((4, 5), 3, 2, add_self_loops=loops, edge_dim=edge_dim, residual=True))
    layer, x, attr = GATv2.from_pyg(theirs), (randn(2, 4, 4, grad=True), randn(2, 3, 5, grad=True)), randn(8, edge_dim)
    layer.backend, masks, kept = backend, (tensor([1, 1, 1, 0]), tensor([1, 0, 1])), EDGES[0] != 3
    expected = torch.stack([theirs(own, EDGES[:, kept], attr[kept]) for own in zip(*x, strict=True)])
    out = layer(x, EDGES, mask=masks, edge_attr=attr)
    assert_all_near(
        with_gradients([out], [*x, *layer.parameters()]),
        with_gradients([expected * masks[1][:, None]], [*x, *theirs.parameters()]),
        1e-4,
    )


@pytest.mark.parametrize("edge_dim", [None, 2, 7])
@pytest.mark.parametrize("varying", [(), (4,)])
def test_each_snapshot_has_its_first_unmasked_loop_or_a_new_one(backend, edge_dim, varying):
    layer, x = randomised(GATv2(4, 3, 2, edge_dim=edge_dim, backend=backend)), randn(4, NODES, 4)
    edge_mask, attr = torch.ones(4, 8, dtype=torch.bool, device=DEVICE), edge_dim and randn(*varying, 8, edge_dim)
    edge_mask[:, 5:7] = tensor([[1, 1], [0, 1], [1, 0], [0, 0]])  # The two loops of node 2.
    out, ((source, target), weights) = layer(x, EDGES, edge_mask=edge_mask, edge_attr=attr, return_attention=True)
    assert (weights[:, source == target] > 0).sum(1).tolist() == [[NODES] * 2] * 4
    for s, kept in enumerate(edge_mask):
        assert_near(out[s], layer(x[s], EDGES[:, kept], edge_attr=edge_dim and attr.expand(4, 8, -1)[s, kept]))


@pytest.mark.parametrize("self_loops", ["ensure", "keep", "replace"])
def test_a_new_edge_list_costs_one_sync(backend, self_loops):
    layer, x = GATv2(4, 3, 2, edge_dim=1, self_loops=self_loops, backend=backend).to(DEVICE), randn(NODES, 4)
    attr = randn(8)
    with host_syncs() as syncs:
        layer(x, EDGES, edge_attr=attr)
    assert len(syncs) == 1


def test_checkpointing_and_an_edit_in_place(backend):
    layer, x, graph = randomised(GATv2(4, 3, 2, backend=backend)), randn(NODES, 4, grad=True), Graph(EDGES, NODES)
    upstream = randn(NODES, 6)
    (expected,) = torch.autograd.grad(layer(x, graph), x, upstream)
    again = checkpoint(layer, x, graph, use_reentrant=False)
    assert_near(torch.autograd.grad(again.mul_(2), x, upstream)[0], 2 * expected)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore")
def test_tracing_takes_only_a_checked_graph():
    layer, x, graph = GATv2(4, 3, 2).requires_grad_(False), randn(NODES, 4), Graph(EDGES, NODES)
    assert_near(torch.jit.trace(lambda own: layer(own, graph), x)(2 * x), layer(2 * x, graph))
    with pytest.raises(UnsupportedError, match="Pass a Graph"):
        torch.jit.trace(layer, (x, EDGES))


@pytest.mark.cpu_only
def test_forward_mode_takes_the_reference():
    layer, x, graph = GATv2(16, 16, 4).to(DEVICE), randn(NODES, 16), Graph(EDGES, NODES)
    tangent = torch.func.jvp(lambda x: layer(x, graph), (x,), (x,))[1]
    assert_near(tangent, (layer(1.001 * x, graph) - layer(0.999 * x, graph)) / 0.002, 1e-2)


def test_a_new_edge_list_under_torch_func():
    layer, x = randomised(GATv2(4, 3, 2)), randn(2, NODES, 4, grad=True)
    (expected,) = torch.autograd.grad(layer(x, EDGES).square().sum(), x)
    assert_near(torch.func.vmap(torch.func.grad(lambda own: layer(own, EDGES).square().sum()))(x), expected)
    with pytest.raises(GraphError, match="source 5"):
        torch.func.grad(lambda own: layer(own, EDGES + 2).sum())(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": randn(4, 4)}, "4 rows, but the graph has 5"),
        ({"x": randn(NODES, 3)}, "F = 4"),
        ({"x": randn(4)}, "shape"),
        ({"x": randn(NODES, 4).double()}, "float64"),
        ({"mask": randn(4) > 0}, r"\(5,\)"),
        ({"mask": randn(NODES)}, "bool mask"),
        ({"mask": torch.ones(NODES, dtype=torch.complex64, device=DEVICE)}, "mask has dtype torch.complex64"),
        ({"edge_mask": torch.ones(8, dtype=torch.complex64, device=DEVICE)}, "edge_mask has dtype torch.complex64"),
        ({"x": (randn(NODES, 4),) * 3}, "3 parts"),
        ({"x": (randn(NODES, 4), randn(2, NODES, 4))}, "same leading axes"),
        ({"x": (randn(NODES, 4), randn(3, 4))}, r"\(5, 3\) rows"),
        ({"x": (randn(NODES, 4),) * 2, "mask": randn(NODES) > 0}, "mask is not"),
        ({"x": (randn(NODES, 4),) * 2, "sends": randn(NODES) > 0}, "only send"),
        ({"sends": randn(4) > 0}, r"sends has shape"),
        ({"graph": Graph(EDGES, (NODES, 3), self_loops="keep")}, "Pass a pair"),
        ({"mask": torch.ones(NODES, dtype=torch.bool, device="meta")}, "one device"),
        ({"edge_mask": randn(10) > 0}, r"\(8,\)"),
        ({"edge_mask": randn(2, 8) > 0}, r"\(8,\)"),
        ({"edge_attr": randn(8, 2)}, "edge_dim=None"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(InputError, match=message):
        GATv2(4, 3, 2).to(DEVICE)(**{"x": randn(NODES, 4), "graph": Graph(EDGES, NODES)} | change)
