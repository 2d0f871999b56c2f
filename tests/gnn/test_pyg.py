"""The layers of `safeops.gnn.pyg` beside PyG's."""

import copy
import functools
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.functional import jacobian

from safeops import GraphError, InputError, UnsupportedError
from safeops._core import backends
from safeops.gnn import Graph
from tests.gnn.graphs import EDGES, NODES, assert_all_near, assert_same_training, graphs, randomised, with_gradients
from tests.support import DEVICE, assert_near, host_syncs, randn, run_python, tensor

pyg = pytest.importorskip("torch_geometric")
drop_ins = pytest.importorskip("safeops.gnn.pyg")
GATv2Conv = drop_ins.GATv2Conv

KERNEL = "kernel" if backends.HAS_CUSTOM_OPS else "auto"
needs_kernels = pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")
flags = st.booleans()


@pytest.fixture(params=["GATv2Conv", "GATConv", "TransformerConv"])
def name(request):
    return request.param


gats = pytest.mark.parametrize("name", ["GATv2Conv", "GATConv"])


def without_loops(name):
    return {} if name == "TransformerConv" else {"add_self_loops": False}


def twins(name, *args, backend=KERNEL, **options):
    theirs = randomised(getattr(pyg.nn, name)(*args, **options))
    ours = getattr(drop_ins, name)(*args, **options, backend=backend).to(DEVICE)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_same_call(layers, x, edges, attr=None, **options):
    inputs, found = [own for own in (*(x if isinstance(x, tuple) else [x]), attr) if own is not None], []
    for layer in layers:
        out, (used, weights) = layer(x, edges, attr, **options, return_attention_weights=True)
        assert type(used) is type(edges)
        used = used if used.layout == torch.strided else used.to_sparse_coo().to_dense()
        found.append([torch.as_tensor(used.tolist()), *with_gradients([out, weights], [*inputs, *layer.parameters()])])
    assert_all_near(*found, 1e-4)


COMMON = dict.fromkeys(("concat", "bias"), flags) | {
    "edge_dim": st.sampled_from([None, 1, 3, 7]),
    "flow": st.sampled_from(["source_to_target", "source_to_target", "target_to_source"]),
}
OF_GATS = dict.fromkeys(("residual", "add_self_loops"), flags) | {
    "fill_value": st.sampled_from(["mean", "mean", "max", "add", 0.5, torch.tensor([2.0])]),
    "negative_slope": st.sampled_from([0.2, 0, 2]),
}
OPTIONS = {
    "GATv2Conv": COMMON | OF_GATS | {"share_weights": flags},
    "GATConv": COMMON | OF_GATS,
    "TransformerConv": COMMON | {"beta": flags, "root_weight": flags},
}


@given(graphs(), st.sampled_from([None, 0, 2]), flags, st.data())
def test_every_option(name, graph, more_sources, two_widths, data):
    (edges, nodes), options = graph, data.draw(st.fixed_dictionaries(OPTIONS[name]))
    edge_dim = options["edge_dim"]
    attr = edge_dim and randn(edges.shape[1], *[edge_dim] * (edge_dim > 1 or name == "TransformerConv"), grad=True)
    if more_sources is None:
        assert_same_call(
            twins(name, (4, 4) if two_widths else 4, 3, 2, **options), randn(nodes, 4, grad=True), edges, attr
        )
    else:
        more_sources *= options["flow"] == "source_to_target"
        width = 5 if two_widths and not options.get("share_weights") else 4
        x = randn(nodes + more_sources, 4, grad=True), randn(nodes, width, grad=True)
        assert_same_call(twins(name, (4, width) if two_widths else 4, 3, 2, **options), x, edges, attr)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("size", [None, (NODES, 3), (NODES, 7)])
def test_targets_without_features(loops, size):
    layers, x = (
        twins("GATConv", (4, 5), 3, 2, add_self_loops=loops, residual=True, edge_dim=2),
        randn(NODES, 4, grad=True),
    )
    assert_same_call(layers, (x, None), EDGES, randn(8, 2, grad=True), size=size)
    layers[0]((x, None), EDGES, size=size).sum().backward()
    assert layers[0].att_dst.grad is None


@pytest.mark.parametrize(
    ("size", "message"),
    [((NODES, 4), "5 targets"), ((6, NODES), "5 sources"), (NODES, "a pair"), ((1, 2, 3), "a pair")],
)
def test_a_size_that_does_not_fit(size, message):
    with pytest.raises(GraphError, match=message):
        twins("GATConv", 4, 3)[0](randn(NODES, 4), EDGES, size=size)


def test_the_sizes_of_an_edge_index_count(name):
    layers, x = twins(name, 4, 3, 2), randn(NODES, 4, grad=True)
    with pytest.raises(GraphError, match=r"sparse_size is \(9, 9\)"):
        layers[0](x, pyg.EdgeIndex(EDGES, sparse_size=(9, 9)))
    if name != "TransformerConv":  # The loops make up the rest.
        assert_same_call(layers, x, pyg.EdgeIndex(EDGES, sparse_size=(4, 3)))


def test_edge_features_are_used_or_refused(name):
    x, attr = randn(NODES, 4), randn(8, 2)
    with pytest.raises(InputError, match="edge_dim=None"):
        twins(name, 4, 3)[0](x, EDGES, attr)
    if name == "TransformerConv":
        with pytest.raises(InputError, match="edge_attr is missing"):
            twins(name, 4, 3, edge_dim=2)[0](x, EDGES)


@pytest.mark.cpu_only
def test_the_weights_of_a_sparse_adj_t_are_not_dropped(name):
    edges = pyg.utils.coalesce(EDGES.flip(0))
    adj_t = pyg.utils.to_torch_coo_tensor(edges, randn(edges.shape[1]), (NODES, NODES))
    with pytest.raises(GraphError, match="values other than 1"):
        twins(name, 4, 3)[0](randn(NODES, 4), adj_t)
    layers, x = twins(name, 4, 3, edge_dim=1, **without_loops(name)), randn(NODES, 4)
    assert_near(layers[0](x, adj_t, adj_t.values()[:, None]), layers[1](x, edges.flip(0), adj_t.values()[:, None]))


@pytest.mark.parametrize("hub", [False, True])
def test_a_graph_of_some_size(name, hub):
    edges = torch.randint(300, (2, 3000)).to(DEVICE)
    edges[0, :500], edges[1, 400:1500] = (0, 1) if hub else (edges[0, :500].clone(), edges[1, 400:1500].clone())
    assert_same_call(twins(name, 4, 32, 4, edge_dim=3), randn(300, 4, grad=True), edges, randn(3000, 3, grad=True))


@needs_kernels
def test_the_same_bits_on_every_run(name):
    layer, x, attr = twins(name, 4, 16, 2, edge_dim=3)[0], randn(40, 4, grad=True), randn(4000, 3, grad=True)
    edges = torch.randint(40, (2, 4000)).to(DEVICE)
    first, second = (with_gradients([layer(x, edges, attr)], [x, attr, *layer.parameters()]) for _ in range(2))
    assert_all_near(first, second, 0)


@pytest.mark.parametrize(("counts", "fits", "too_far"), [((3, 5), 2, [[0], [3]]), ((5, 3), 4, [[3], [0]])])
def test_a_reversed_flow_between_unequal_counts(counts, fits, too_far):
    layers, x = (
        twins("GATv2Conv", 4, 3, flow="target_to_source", backend="auto"),
        tuple(randn(n, 4, grad=True) for n in counts),
    )
    assert_same_call(layers, x, tensor([[0, 1, 2], [fits, 2, 0]]))
    with pytest.raises(GraphError, match="default flow"):
        layers[0](x, tensor(too_far))


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in OPTIONS), ("GATv2Conv", {"share_weights": True})]
)
def test_a_gradient_penalty(name, options):
    x, attr, found = randn(NODES, 4, grad=True), randn(8, 2, grad=True), []
    for layer in twins(name, 4, 3, 2, edge_dim=2, **options):
        out, (_, weights) = layer(x, EDGES, attr, return_attention_weights=True)
        grads = torch.autograd.grad(out.square().sum() + weights.square().sum(), (x, attr), create_graph=True)
        found.append(with_gradients(list(grads), [x, attr, *layer.parameters()]))
    assert_all_near(*found, 1e-4)


@pytest.mark.cpu_only
@needs_kernels
def test_vmap_over_graphs(name):
    layers, x = twins(name, 4, 3, 2, **without_loops(name), backend="auto"), randn(2, NODES, 4)
    edges = torch.stack((EDGES, EDGES.flip(0)))
    assert_near(*(torch.vmap(layer)(x, edges) for layer in layers))
    with pytest.raises(GraphError, match="below the node count"):
        torch.vmap(layers[0])(x, edges + 3)


def test_whole_number_edge_features_are_not_rounded_in_a_loops_mean():
    layer, x, attr = twins("GATv2Conv", 4, 3, 2, edge_dim=1)[0], randn(3, 4), tensor([1, 2])
    edges = tensor([[0, 1], [2, 2]])
    assert_near(layer(x, edges, attr), layer(x, edges, attr.float()))


@pytest.mark.slow
@pytest.mark.cpu_only
@needs_kernels
def test_an_export_for_onnx_holds_none_of_our_operators(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    (ours, theirs), x = twins("GATv2Conv", 4, 3, 2, add_self_loops=False, backend="auto"), randn(NODES, 4)
    program = torch.export.export(ours, (x, EDGES))
    assert not any("safeops" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(x, EDGES.flip(0)), theirs(x, EDGES.flip(0)))


def test_the_same_seed_gives_the_same_lazy_layer(name):
    x, attr, found = (randn(NODES, 4), randn(3, 5)), randn(8, 2), []
    for library in (drop_ins, pyg.nn):
        torch.manual_seed(1)
        options = {"beta": True} if name == "TransformerConv" else {"residual": True}
        layer = getattr(library, name)((-1, -1), 3, heads=2, edge_dim=-1, **options).to(DEVICE)
        outputs = [layer(x, EDGES, attr) for _ in range(2)]
        found.append((repr(layer), list(layer.state_dict()), [*outputs, *layer.state_dict().values()]))
    assert found[0][:2] == found[1][:2]
    assert_all_near(found[0][2], found[1][2])


def test_other_calls_that_pyg_takes(name):
    layers, with_attr, x = twins(name, 4, 3, 2), twins(name, 4, 3, 2, edge_dim=2), randn(NODES, 4, grad=True)
    if name != "TransformerConv":
        assert_same_call(with_attr, x, EDGES)  # No edge_attr.
        assert_same_call(layers, x, EDGES.int().T.contiguous().T)
    assert_same_call(with_attr, x, EDGES[:, :0], randn(0, 2, grad=True))
    assert_same_call(layers, x[:0], EDGES[:, :0])
    assert_same_call(layers, x, EDGES.T.contiguous().T)
    assert_same_call(layers, x, pyg.EdgeIndex(EDGES, sparse_size=(NODES, NODES)))
    assert len({type(layer(x, EDGES, return_attention_weights=False)) for layer in layers}) == 1
    for twin in (copy.deepcopy(layers[0]), pickle.loads(pickle.dumps(layers[0]))):
        assert_near(twin(x, EDGES), layers[1](x, EDGES))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = (layer(x, EDGES, randn(8, 2) * 0 + 1) for layer in with_attr)
    assert ours.dtype == theirs.dtype
    assert_near(ours, theirs, 2**-5)


@pytest.mark.cpu_only
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("loops", [False, True])
def test_a_sparse_adj_t(name, layout, loops):
    options = {} if loops else without_loops(name)
    layers, edges = twins(name, 4, 3, 2, **options), pyg.utils.coalesce(EDGES.flip(0))
    x = randn(NODES, 4, grad=True), randn(3, 4, grad=True)
    adj_t = pyg.utils.to_torch_sparse_tensor(edges, size=(3, NODES), layout=layout)
    assert_near(layers[0](x, adj_t), layers[1](x, adj_t))
    assert_near(layers[0](x, adj_t), layers[1](x, edges.flip(0)))
    if layout == torch.sparse_coo:
        assert_same_call(layers, x, adj_t)
        with_attr = pyg.utils.to_torch_coo_tensor(edges, randn(edges.shape[1], 2), (3, NODES))
        assert_near(*(layer(x, with_attr) for layer in twins(name, 4, 3, 2, edge_dim=2, **options)))
    with pytest.raises(GraphError, match="a row for each target"):
        layers[0](x[::-1], adj_t)
    with pytest.raises(GraphError, match="source 7"):
        layers[0](x, torch.sparse_coo_tensor([[0], [7]], [1.0], (3, NODES), check_invariants=False))


@pytest.mark.cpu_only
def test_the_advice_for_adj_t_keeps_the_edges_direction():
    data = pyg.transforms.ToSparseTensor(layout=torch.sparse_csr)(
        pyg.data.Data(edge_index=tensor([[0], [1]]), num_nodes=2)
    )
    for source in (data, data.adj_t):
        with pytest.raises(GraphError, match=r"to_edge_index\(adj_t\)\[0\]\.flip\(0\)"):
            Graph(source)
    assert Graph(pyg.utils.to_edge_index(data.adj_t)[0].flip(0), self_loops="keep").edge_index.tolist() == [[0], [1]]


def test_a_relation_of_hetero_data_is_a_graph():
    data = pyg.data.HeteroData(user={"num_nodes": 9}, item={"num_nodes": 4})
    data["user", "buys", "item"].edge_index = data["user", "follows", "user"].edge_index = EDGES
    with pytest.raises(GraphError, match=r"data\[edge_type\]"):
        Graph(data)
    assert [Graph(data[name], self_loops="keep").num_nodes for name in ("buys", "follows")] == [(9, 4), 9]


@needs_kernels
def test_attention_vectors_that_do_not_fit_are_refused():
    layer = twins("GATv2Conv", 4, 3, 2)[0]
    layer.att = nn.Parameter(randn(1, 1, 3))
    with pytest.raises(InputError, match="attention vectors"):
        layer(randn(NODES, 4), EDGES)


@pytest.mark.cpu_only
def test_a_vectorised_jacobian(name):
    x = randn(NODES, 4)
    assert_near(
        *(jacobian(functools.partial(own, edge_index=EDGES), x, vectorize=True) for own in twins(name, 4, 3, 2))
    )


@gats
def test_attention_dropout_drops_what_it_reports(name):
    layer, x = twins(name, 4, 3, 2, dropout=0.25, bias=False)[0], randn(200, 4)
    out, ((source, target), weights) = layer(x, torch.randint(200, (2, 2000)).to(DEVICE), return_attention_weights=True)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    messages = weights[..., None] * (layer.lin if name == "GATConv" else layer.lin_l)(x).view(-1, 2, 3)[source]
    assert_near(out, torch.zeros_like(out).index_add(0, target, messages.flatten(1)))


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "beta": True, "concat": False}, {"root_weight": False}], ids=str
)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_transformer_with_narrow_projections(options, hooked):
    layers = twins("TransformerConv", 32, 3, 2, **options)
    for layer in layers * hooked:
        layer.lin_value.register_forward_hook(lambda _, args, out: 2 * out)
    assert_same_call(layers, (0.2 * randn(NODES, 32)).requires_grad_(), EDGES)


def test_a_transformer_reports_its_weights_before_dropout():
    layer, x = twins("TransformerConv", 4, 1, dropout=0.25, root_weight=False)[0], randn(2000, 4)
    loops = torch.arange(2000, device=DEVICE).expand(2, -1)
    out, (_, weights) = layer(x, loops, return_attention_weights=True)
    assert torch.equal(weights, torch.ones_like(weights))
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_near(out, layer.lin_value(x) * (out != 0) / 0.75)


@pytest.mark.parametrize("change", ["aggr", "bias", "hook", "message", "propagate", "lin_edge", "aggr hook"])
def test_what_the_kernel_cannot_serve_runs_in_pyg(change):
    x, attr, found = randn(NODES, 4), randn(8, 2), []
    for base in (pyg.nn.GATv2Conv, GATv2Conv):
        torch.manual_seed(1)
        layer = base(4, 3, 2, edge_dim=2, aggr="max" if change == "aggr" else "add").to(DEVICE)
        if change == "hook":
            layer.register_message_forward_hook(lambda _, args, out: 2 * out)
        elif change == "message":
            layer.message = lambda x_j, alpha: x_j
        elif change == "propagate":
            layer.propagate = lambda edge_index, x, alpha: x[0]
        elif change == "bias":
            layer.lin_edge = pyg.nn.Linear(2, 6).to(DEVICE)
        elif change == "lin_edge":
            layer.lin_edge = nn.Sequential(layer.lin_edge, nn.Tanh())
        elif change == "aggr hook":
            layer.aggr_module.register_forward_hook(lambda _, args, out: 2 * out)
        found.append(layer(x, EDGES, attr))
    assert_near(*found)
    with pytest.raises(GraphError, match="source 3"):
        layer(x[:3], EDGES, attr)
    layer.backend = "kernel"
    with pytest.raises(UnsupportedError, match="cannot run"):
        layer(x, EDGES, attr)


class Doubled(GATv2Conv):
    def message(self, x_j, alpha):
        return 2 * x_j * alpha.unsqueeze(-1)


def test_a_subclass_keeps_its_message():
    layer, x, doubled = twins("GATv2Conv", 4, 3, bias=False)[0], randn(NODES, 4), Doubled(4, 3, bias=False).to(DEVICE)
    doubled.load_state_dict(layer.state_dict())
    assert_near(doubled(x, EDGES), 2 * layer(x, EDGES))


class Net(nn.Module):
    def __init__(self, kind, width=4, **options):
        super().__init__()
        self.first, self.second = kind(width, 4, 2, **options), kind(8, 3, 2, concat=False, **options)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def nets(name, make=Net):
    for kind in (getattr(drop_ins, name), getattr(pyg.nn, name)):
        torch.manual_seed(1)
        yield make(kind).to(DEVICE)


@pytest.mark.parametrize("algorithm", ["GNNExplainer", "AttentionExplainer"])
def test_explainers(name, algorithm):
    getattr(pyg.nn, name)(1, 1)  # After this, a plain subclass inherits a propagate that takes no mask.
    x, masks, config = randn(NODES, 4), [], {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for model in nets(name):
        method = getattr(pyg.explain, algorithm)(**({"epochs": 3} if algorithm == "GNNExplainer" else {}))
        explainer = pyg.explain.Explainer(model, method, "model", config, edge_mask_type="object")
        before = model(x, EDGES)
        masks.append(explainer(x, EDGES, index=0).edge_mask)
        assert len(masks) > 1 or torch.equal(model(x, EDGES), before)  # On a GPU, PyG adds in no fixed order.
    assert masks[0].any()
    assert_near(*masks)


def test_training_on_sampled_neighbours(name):
    edges, x, labels = torch.randint(60, (2, 400)), randn(60, 4), torch.randint(3, (60,)).to(DEVICE)

    def sample(seeds):
        """As NeighborLoader, which needs a compiled extension: the seeds come first."""
        nodes, chosen = seeds.tolist(), []
        for _ in range(2):
            for node in list(nodes):
                into = (edges[1] == node).nonzero().flatten()
                chosen += into[torch.randperm(len(into))[:2]].tolist()
            nodes = list(dict.fromkeys(nodes + edges[0, chosen].tolist()))
        return tensor(nodes), tensor([[nodes.index(node) for node in side] for side in edges[:, chosen].tolist()])

    def loss(model, batch):
        nodes, edge_index = batch
        return nn.functional.cross_entropy(model(x[nodes], edge_index)[:6], labels[nodes[:6]])

    assert_same_training(*nets(name), loss, [sample(seeds) for seeds in torch.randperm(60)[:36].split(6)])


def test_training_through_to_hetero(name):
    counts = {"user": 12, "item": 7}
    kinds = [("user", "follows", "user"), ("user", "buys", "item"), ("item", "bought_by", "user")]
    edges = {kind: torch.stack([torch.randint(counts[end], (20,)) for end in kind[::2]]).to(DEVICE) for kind in kinds}
    x = {"user": randn(12, 4), "item": randn(7, 6)}

    def make(kind):
        model = pyg.nn.to_hetero(Net(kind, (-1, -1), **without_loops(name)), (list(counts), kinds)).to(DEVICE)
        model(x, edges)
        return model

    def loss(model, _):
        return sum((own - 1).square().mean() for own in model(x, edges).values())

    assert_same_training(*nets(name, make), loss, range(6))


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("backend", ["kernel", "reference"])
def test_compiled_and_exported_layers_serve_new_graphs_and_check_them(name, backend):
    options = {} if backend == "kernel" else without_loops(name)
    ours, theirs = twins(name, 4, 3, 2, edge_dim=2, **options, backend=backend)
    nodes, edges = torch.export.Dim("nodes"), torch.export.Dim("edges")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    program = torch.export.export(
        ours, (randn(NODES, 4), EDGES, randn(8, 2)), dynamic_shapes=({0: nodes}, {1: edges}, {0: edges})
    )
    torch.export.save(program, file := io.BytesIO())
    for layer in (compiled, torch.export.load(file).module()):
        for count in (7, 11):
            inputs = randn(count, 4, grad=True), torch.randint(count, (2, 3 * count)).to(DEVICE), randn(3 * count, 2)
            assert_all_near(*(with_gradients([own(*inputs)], inputs[:1]) for own in (layer, theirs)), 1e-4)
        with pytest.raises(GraphError, match="below the node count, 11"):
            layer(inputs[0], inputs[1] + 5, inputs[2])


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore")
def test_a_traced_layer_serves_new_graphs_and_scripting_is_refused(name):
    (ours, theirs), x = twins(name, 4, 3, 2, backend="auto"), randn(NODES, 4)
    assert_near(torch.jit.trace(ours, (x, EDGES))(x, EDGES.flip(0)), theirs(x, EDGES.flip(0)))
    with pytest.raises(UnsupportedError, match=r"torch\.export"):
        torch.jit.script(ours)


@needs_kernels
@pytest.mark.parametrize(("weights", "expected"), [(None, 1), (True, 2)])
@gats
def test_the_syncs_of_a_new_graph(name, weights, expected):
    layer, x, attr = twins(name, 4, 3, 2, edge_dim=2)[0], randn(NODES, 4), randn(8, 2)
    with host_syncs() as syncs:
        layer(x, EDGES, attr, return_attention_weights=weights)
    assert len(syncs) == expected


@pytest.mark.parametrize("backend", [KERNEL, "reference"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge_index": tensor([[0, 5], [1, 1]])}, GraphError, "Edge 1 has source 5"),
        ({"edge_index": tensor([[0, 9], [1, 9]])}, GraphError, "Edge 1 has source 9"),
        ({"edge_index": tensor([[0], [2**32]])}, GraphError, "target 4294967296"),
        ({"edge_index": tensor([[0], [-1]])}, GraphError, "target -1"),
        ({"x": (randn(NODES, 4), randn(2, 4))}, GraphError, "the target count, 2"),
        ({"edge_index": EDGES.T}, GraphError, "transpose"),
        ({"edge_index": EDGES.float()}, GraphError, "integers"),
        ({"edge_index": EDGES.to("meta")}, GraphError, "one device"),
        ({"x": randn(2, NODES, 4)}, InputError, r"\(N, 4\)"),
        ({"x": (None, randn(NODES, 4))}, InputError, "NoneType"),
        ({"x": randn(NODES, 4).double()}, InputError, "float64"),
        ({"edge_attr": randn(7, 2)}, InputError, r"\(8, 2\)"),
        ({"edge_attr": randn(8)}, InputError, r"\(8, 2\)"),
    ],
)
def test_bad_input(name, backend, change, error, message):
    layer = getattr(drop_ins, name)(4, 3, edge_dim=2 if "edge_attr" in change else None, backend=backend).to(DEVICE)
    with pytest.raises(error, match=message):
        layer(**{"x": randn(NODES, 4), "edge_index": EDGES} | change)


@needs_kernels
@pytest.mark.parametrize("part", ["narrow", "fewer rows", "edges", "heads"])
def test_a_replaced_part_that_does_not_fit_never_reaches_the_kernel(name, part):
    layer = twins(name, 32, 3, 2, edge_dim=2)[0]
    projection = {"GATv2Conv": "lin_r", "GATConv": "lin", "TransformerConv": "lin_value"}[name]
    if part == "narrow":
        setattr(layer, projection, pyg.nn.Linear(32, 4))
    elif part == "fewer rows":
        getattr(layer, projection).register_forward_hook(lambda _, args, out: out[:2])
    elif part == "edges":
        layer.lin_edge = pyg.nn.Linear(2, 4, bias=False)
    else:
        layer.heads = 3
    with pytest.raises(InputError, match="heads"):
        layer.to(DEVICE)(randn(NODES, 32), EDGES, randn(8, 2))


def test_loop_features_that_pyg_would_index_out_of_range_are_refused():
    layer = GATv2Conv(4, 3, edge_dim=1, backend="reference").to(DEVICE)
    with pytest.raises(GraphError, match="add_self_loops=False"):
        layer((randn(2, 4), randn(4, 4)), tensor([[0], [3]]), randn(1))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_only_this_layer_needs_pyg():
    code = """
import sys
sys.modules["torch_geometric"] = None
import safeops.gnn
try:
    import safeops.gnn.pyg
except ImportError as error:
    print(error)
"""
    assert "pip install torch-geometric" in run_python("-c", code)
