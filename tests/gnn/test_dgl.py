"""`GATv2Conv` and `GATConv` beside DGL's. DGL is a CPU build, so its graphs and its layer stay there."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from safeops import GraphError, InputError, UnsupportedError
from safeops.gnn import GATConv, GATv2, GATv2Conv, Graph
from tests.gnn.graphs import assert_all_near, assert_same_training, import_dgl, randomised, with_gradients
from tests.support import DEVICE, assert_near, randn

PAIRS = [2, 0, 2, 4, 3], [0, 1, 1, 2, 2]
LOOPED = Graph(PAIRS, self_loops="ensure")


@pytest.fixture
def dgl():
    return import_dgl()


def twins(dgl, *args, kind=GATv2Conv, backend="auto", **options):
    theirs = randomised(getattr(dgl.nn, kind.__name__)(*args, **options)).cpu()
    ours = kind(*args, **options).to(DEVICE)
    ours.load_state_dict(theirs.state_dict())
    ours.backend = backend
    return ours, theirs


def device_of(module):
    return next(module.parameters()).device


kinds = pytest.mark.parametrize("kind", [GATv2Conv, GATConv])


def assert_same_call(layers, graph, *shapes):
    inputs, found = [torch.randn(shape, requires_grad=True) for shape in shapes], []
    for layer in layers:
        feat = tuple(x.to(device_of(layer)) for x in inputs)
        results = [
            part.cpu() for part in layer(graph=graph, feat=feat if len(feat) > 1 else feat[0], get_attention=True)
        ]
        grads = torch.autograd.grad(results[0].square().sum(), layer.parameters(), retain_graph=True, allow_unused=True)
        found.append([*with_gradients(results, inputs), torch.cat([g.flatten().cpu() for g in grads if g is not None])])
    assert_all_near(*found, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"residual": True}, {"share_weights": True, "activation": torch.tanh}],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("in_feats", [6, (6, 6)])
def test_blocks_pairs_and_middle_axes(dgl, backend, in_feats, options):
    layers = twins(dgl, in_feats, 3, 2, backend=backend, **options)
    whole, block = dgl.add_self_loop(dgl.graph(PAIRS)), dgl.create_block(PAIRS, num_src_nodes=6, num_dst_nodes=3)
    assert_same_call(layers, whole, (5, 1, 6))
    assert_same_call(layers, whole.int(), (5, 6), (5, 6))
    assert_same_call(layers, dgl.batch([whole, whole]), (10, 6))
    assert_same_call(layers, block, (6, 6))
    assert_same_call(layers, block, (6, 1, 6), (3, 6))
    if "residual" not in options:  # With which DGL fails.
        assert_same_call(layers, dgl.batch([whole] * 4), (5, 4, 6))


@pytest.mark.parametrize(
    "options",
    [{}, {"residual": True}, {"bias": False, "activation": torch.tanh, "negative_slope": 0.5}],
    ids=lambda options: ",".join(options),
)
@pytest.mark.parametrize("in_feats", [4, 6, (4, 6), (6, 4)])
def test_gat_on_blocks_pairs_and_middle_axes(dgl, backend, in_feats, options):
    layers = twins(dgl, in_feats, 3, 2, kind=GATConv, backend=backend, **options)
    whole, block = dgl.add_self_loop(dgl.graph(PAIRS)), dgl.create_block(PAIRS, num_src_nodes=6, num_dst_nodes=3)
    src, dst = in_feats if isinstance(in_feats, tuple) else (in_feats, in_feats)
    assert_same_call(layers, whole.int(), (5, src), (5, dst))
    assert_same_call(layers, block, (6, 2, 3, src), (3, 2, 3, dst))
    if in_feats == src:
        assert_same_call(layers, dgl.batch([whole, whole]), (10, src))
        assert_same_call(layers, whole, (5, 4, src))
        assert_same_call(layers, block, (6, src))


def test_gat_with_edge_weights(dgl, backend):
    layers, found = twins(dgl, 4, 3, 2, kind=GATConv, backend=backend, allow_zero_in_degree=True), []
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (5,))]
    for layer in layers:
        results = layer(dgl.graph(PAIRS), *(x.to(device_of(layer)) for x in inputs), get_attention=True)
        found.append(with_gradients([part.cpu() for part in results], inputs))
    assert_all_near(*found, 1e-4)
    for graph, weight, message in ((dgl.graph(PAIRS), randn(5, 1), r"shape \(5,\)"), (LOOPED, randn(5), "adds self")):
        with pytest.raises(InputError, match=message):
            layers[0](graph, randn(5, 4), weight)


@pytest.mark.parametrize("options", [{}, {"residual": True}, {"in_feats": (4, 6), "residual": True}], ids=str)
def test_the_same_seed_gives_the_same_gat(dgl, options):
    found = []
    for kind in (GATConv, dgl.nn.GATConv):
        torch.manual_seed(1)
        found.append(kind(**{"in_feats": 4, "out_feats": 3, "num_heads": 2} | options).state_dict())
    assert list(found[0]) == list(found[1])
    assert_all_near(*(own.values() for own in found), 0)


def test_gat_drops_the_weights_that_it_reports(backend):
    layer, x = randomised(GATConv(4, 3, 2, attn_drop=0.25, bias=False, backend=backend)), randn(200, 4)
    source, target = edges = torch.randint(200, (2, 4000)).to(DEVICE)
    out, weights = layer(edges, x, torch.full((4000,), 2.0, device=DEVICE), get_attention=True)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert weights.sum().item() == pytest.approx(2 * 200 * 2, rel=0.1)
    assert_near(out, torch.zeros_like(out).index_add(0, target, weights * layer.fc(x).view(-1, 2, 3)[source]))


def test_what_gat_refuses(dgl):
    conv, looped = GATConv(4, 3, 2).to(DEVICE), dgl.add_self_loop(dgl.graph(PAIRS))
    for graph, feat, error, message in (
        (dgl.graph(PAIRS), randn(5, 4), GraphError, "allow_zero_in_degree"),
        (looped, randn(2, 5, 4), GraphError, "first axis"),
        (looped, randn(4), InputError, "middle axes"),
        (looped, (randn(5, 2, 4), randn(5, 4)), InputError, "middle axes"),
        (torch.tensor(PAIRS), randn(4, 4), GraphError, "Edge 3 has source 4"),
    ):
        with pytest.raises(error, match=message):
            conv(graph, feat)


@kinds
def test_a_hook_that_would_never_run_is_refused(kind):
    conv = kind(4, 3, 2).to(DEVICE)
    conv.attn_drop = nn.Identity()
    assert conv(LOOPED, randn(5, 4)).shape == (5, 2, 3)
    conv.attn_drop.register_forward_hook(lambda *args: None)
    with pytest.raises(UnsupportedError, match="attn_drop is replaced or has a hook"):
        conv(LOOPED, randn(5, 4))


@kinds
def test_a_graph_adds_loops_only_if_it_was_told_to(dgl, kind):
    graph, x = dgl.graph(([0, 1, 2, 3, 0], [1, 2, 3, 0, 2])), randn(4, 4)
    ours, theirs = twins(dgl, 4, 3, 2, kind=kind)
    expected, looped = theirs(graph, x.cpu()), theirs(dgl.add_self_loop(graph), x.cpu())
    for wrapped in (Graph(graph), Graph(graph.edges()), copy.deepcopy(Graph(Graph(graph)))):
        assert_near(ours(wrapped, x).cpu(), expected)
        if kind is GATv2Conv:
            assert_near(GATv2.from_dgl(theirs).to(DEVICE)(x, wrapped).cpu(), expected.flatten(1))
    assert_near(ours(Graph(graph, self_loops="ensure"), x).cpu(), looped)
    with pytest.raises(GraphError, match='self_loops="ensure"'):
        ours(Graph([[0, 1, 2], [1, 2, 3]]), x)


def test_a_relation_between_types_of_different_widths(dgl, backend):
    graph = dgl.heterograph({("user", "buys", "item"): PAIRS}, {"user": 5, "item": 9})
    layers = twins(dgl, (4, 7), 3, 2, backend=backend, residual=True, allow_zero_in_degree=True)
    assert_same_call(layers, graph, (5, 4), (9, 7))
    x = torch.randn(5, 4), torch.randn(9, 7)
    assert_near(GATv2.from_dgl(layers[1])(x, graph), layers[1](graph, x).flatten(1))


def test_a_blocks_targets_share_their_sources_dropout(dgl):
    layer, x = GATv2Conv(8, 8, 1, feat_drop=0.5, residual=True).to(DEVICE), randn(4, 8)
    layer.fc_src.weight.data.copy_(-torch.eye(8))  # A loop's message then cancels the residual.
    assert not layer(dgl.create_block(([0, 1], [0, 1]), num_src_nodes=4, num_dst_nodes=2), x).any()


@kinds
def test_training_on_sampled_blocks(dgl, kind):
    graph = dgl.add_self_loop(dgl.graph(tuple(torch.randint(60, (2, 400))), num_nodes=60))
    sampler, x, labels = dgl.dataloading.NeighborSampler([3, 3]), torch.randn(60, 5), torch.randint(3, (60,))
    batches = [sampler.sample(graph, seeds) for seeds in torch.randperm(60).split(10)]

    def loss(model, batch):
        (inputs, seeds, blocks), device = batch, device_of(model)
        hidden = model[0](blocks[0], x[inputs].to(device)).flatten(1)
        return nn.functional.cross_entropy(model[1](blocks[1], hidden).mean(1), labels[seeds].to(device))

    layers = twins(dgl, 5, 4, 2, kind=kind, activation=torch.tanh), twins(dgl, 8, 3, 2, kind=kind, residual=True)
    assert_same_training(*map(nn.ModuleList, zip(*layers, strict=True)), loss, batches)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("conv", [GATv2Conv, GATConv])
def test_training_inside_hetero_graph_conv(dgl, conv, sampled):
    counts, widths = {"user": 12, "item": 7}, {"user": 4, "item": 6}
    kinds = ("user", "follows", "user"), ("user", "buys", "item"), ("item", "bought_by", "user")
    edges = {kind: (torch.randint(counts[kind[0]], (20,)), torch.randint(counts[kind[2]], (20,))) for kind in kinds}
    graph, x = dgl.heterograph(edges, counts), {name: torch.randn(counts[name], widths[name]) for name in counts}
    if sampled:
        seeds = {"user": torch.arange(5), "item": torch.arange(3)}
        inputs, _, (graph,) = dgl.dataloading.NeighborSampler([2]).sample(graph, seeds)
        x = {name: x[name][inputs[name]] for name in x}
    layers = {name: twins(dgl, (widths[source], widths[target]), 3, 2, kind=conv) for source, name, target in kinds}
    models = [dgl.nn.HeteroGraphConv({name: pair[side] for name, pair in layers.items()}) for side in (0, 1)]

    def loss(model, _):
        out = model(graph, {name: own.to(next(model.parameters()).device) for name, own in x.items()})
        return sum((own - 1).square().mean() for own in out.values())

    assert_same_training(*models, loss, range(6))


@pytest.mark.parametrize("only", ["csr", "csc"])
def test_a_graph_held_to_one_format_keeps_its_edges_order(dgl, only):
    assert Graph(dgl.graph(PAIRS).formats(only), self_loops="keep").edge_index.tolist() == list(PAIRS)


def test_a_changed_graph_is_followed(dgl):
    g, conv, x = dgl.graph(([0, 1], [1, 0])), GATv2Conv(4, 3, 2).to(DEVICE), randn(3, 4)
    conv(g, x[:2])
    g.add_nodes(1)
    with pytest.raises(GraphError, match="allow_zero_in_degree"):
        conv(g, x)
    g.add_edges(0, 2)
    assert conv(g, x).shape == (3, 2, 3)


def test_a_graph_first_seen_in_another_mode_serves_training(dgl):
    conv, x = randomised(GATv2Conv(4, 3, 2, allow_zero_in_degree=True)), randn(5, 4, grad=True)
    graphs = [dgl.graph(PAIRS) for _ in range(3)]
    with torch.inference_mode():
        conv(graphs[0], x)
    torch.func.grad(lambda own: conv(graphs[1], own).sum())(x)
    *found, expected = (with_gradients([conv(g, x)], [x]) for g in graphs)
    for own in found:
        assert_all_near(own, expected)


def test_a_layer_that_release_0_2_pickled():
    conv, x = GATv2Conv(4, 3, 2, share_weights=True).to(DEVICE), randn(5, 4)
    old = copy.deepcopy(conv)
    del old.share_weights, old.feat_drop, old.attn_drop
    old.feat_dropout, old.attn_dropout = 0.25, 0.5
    old = copy.deepcopy(old.eval())
    assert (old.feat_drop.p, old.attn_drop.p) == (0.25, 0.5)
    assert_near(old(LOOPED, x), conv(LOOPED, x))


@pytest.mark.parametrize("kind", ["feat_drop", "attn_drop"])
def test_monte_carlo_dropout(kind):
    conv, x = GATv2Conv(4, 3, 2, **{kind: 1.0}).to(DEVICE).eval(), randn(5, 4)
    assert conv(LOOPED, x).any()
    for module in conv.modules():
        if isinstance(module, nn.Dropout):
            module.train()
    assert not conv(LOOPED, x).any()


def test_options_as_a_sweep_gives_them(dgl):
    layers = twins(dgl, np.int64(6), np.int64(3), 2, negative_slope=np.float32(0.1), activation=False)
    assert_same_call(layers, dgl.add_self_loop(dgl.graph(PAIRS)), (5, 6))


@pytest.mark.parametrize("share_weights", [False, True])
def test_a_second_derivative_is_the_references(backend, share_weights):
    conv, x, found = randomised(GATv2Conv(4, 3, 2, 0.0, 0.3, share_weights=share_weights)), randn(5, 4, grad=True), []
    for conv.backend in (backend, "reference"):
        torch.manual_seed(1)
        grads = torch.autograd.grad(conv(LOOPED, x).square().sum(), x, create_graph=True)
        found.append(with_gradients(list(grads), [x, *conv.parameters()]))
    assert_all_near(*found, 1e-4)


def test_refusals(dgl):
    conv, block = GATv2Conv(4, 3, 2).to(DEVICE), dgl.create_block(PAIRS)
    relation = dgl.heterograph({("user", "buys", "item"): PAIRS})
    for graph, feat, error, message in (
        (block, randn(3, 4), GraphError, r"3 rows.*\(5, 3\) nodes"),
        (block, (randn(5, 4), randn(5, 4)), GraphError, "each source and each target"),
        (relation, randn(5, 4), GraphError, "Pass a pair"),
        (dgl.graph(PAIRS), randn(2, 5, 4), GraphError, "use GATv2"),
        (dgl.graph(([0, -1], [1, 0]), num_nodes=2), randn(2, 4), GraphError, "Edge 1 has source -1"),
        (torch.tensor(PAIRS), (randn(5, 4), randn(2, 4)), GraphError, "target 2.*the target count, 2"),
        (block, (randn(5, 4), randn(3, 5)), InputError, r"feat\[1\] has shape"),
    ):
        with pytest.raises(error, match=message):
            conv(graph, feat)
    with pytest.raises(UnsupportedError, match="depends on the call"):
        GATv2.from_dgl(dgl.nn.GATv2Conv((4, 4), 3, 2, share_weights=True))


def test_the_advice_for_a_block_works(dgl):
    layer, block, x = GATv2(4, 3, 2).to(DEVICE), dgl.create_block(PAIRS), randn(5, 4)
    with pytest.raises(GraphError, match='self_loops="keep"'):
        layer(x, block)
    with pytest.raises(GraphError, match=r"\(x, x\[\.\.\., :3, :\]\)"):
        layer(x, Graph(block, self_loops="keep"))
    assert_near(layer((x, x[..., :3, :]), Graph(block, self_loops="replace")), layer(x, PAIRS)[:3])
