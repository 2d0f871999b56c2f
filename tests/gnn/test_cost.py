"""What GATv2 costs on a GPU, by the simulator's counts."""

import functools
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from safeops.gnn import GATConv, GATv2, GATv2Conv, Graph, _operation
from tests.gnn.graphs import import_dgl
from tests.support import DEVICE, randn
from tools import simcuda

pytestmark = pytest.mark.simulated

HEADS, SIZE, FEATURES = 4, 32, 32


def random_edges(nodes, edges):
    return torch.randint(nodes, (2, edges), generator=torch.Generator().manual_seed(0))


def star(nodes):
    leaves = torch.arange(1, nodes)
    return torch.stack((leaves, 0 * leaves))


def train_step(layer, x, graph, attr):
    out = layer(x, graph, edge_attr=attr)
    torch.autograd.grad(out, [x, *layer.parameters(), *[attr] * (attr is not None)], out.detach())


def case(edges, nodes, snapshots=1, edge_dim=None, dtype=torch.float32, size=SIZE):
    """The arguments of `train_step`, with the graph already on the device."""
    layer, graph = GATv2(FEATURES, size, HEADS, edge_dim=edge_dim).to(DEVICE, dtype), Graph(edges, nodes)
    graph._on(DEVICE)
    attr = edge_dim and randn(snapshots, edges.shape[1], edge_dim, dtype=dtype, grad=True)
    return layer, randn(snapshots, nodes, FEATURES, dtype=dtype, grad=True), graph, attr


def counted(*args, **options):
    arguments = case(*args, **options)
    with simcuda.counting() as counts:
        train_step(*arguments)
    return counts


def instructions(counts):
    return sum(kernel.instructions for kernel in counts.kernels)


def longest_path(counts):
    """The instructions that follow one another, however large the GPU."""
    return sum(kernel.longest_program for kernel in counts.kernels)


def test_edge_features_add_almost_nothing_to_the_kernels_work():
    few, many = (instructions(counted(random_edges(32, 96), 32, 4, edge_dim)) for edge_dim in (3, 48))
    assert many < 1.1 * few


def test_matmul_work_is_linear_in_edge_dim(monkeypatch):
    from safeops_kernels.graph_attention import _tiles

    def added_product(total, left, right, **unused):
        return 2 * math.prod(left) * right[-1]

    def counting_flops(function, *args):
        in_place = dict.fromkeys((torch.ops.aten.addmm_, torch.ops.aten.baddbmm_), added_product)
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            result = function(*args)
        flops[edge_dim] += counter.get_total_flops()
        return result

    monkeypatch.setattr(_operation, "KEPT", 0)
    for name in ("forward", "backward"):  # From outside, a counter would see only our operator.
        monkeypatch.setattr(_tiles, name, functools.partial(counting_flops, getattr(_tiles, name)))
    flops, edges = dict.fromkeys((None, 3, 48), 0), random_edges(32, 96)
    for edge_dim in flops:
        with simcuda.skip_kernels():
            train_step(*case(edges, 32, 4, edge_dim))
    # The projection is made for the scores and for each end's gradient, and has two gradients of its own.
    for_each_feature = 5 * 2 * 4 * (96 + 32) * HEADS * SIZE
    assert [flops[edge_dim] - flops[None] for edge_dim in (3, 48)] == [3 * for_each_feature, 48 * for_each_feature]


def peak_memory(*arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    # Autograd's own thread would free the gradients late, in the midst of the next measurement.
    with simcuda.skip_kernels(), torch.autograd.set_multithreading_enabled(False):
        train_step(*arguments)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("size", "edge_dim"), [(SIZE, None), (SIZE, 3), (SIZE, 48), (4, 16), (4, 17), (4, 48), (4, 512)]
)
@pytest.mark.parametrize(
    ("degree", "snapshots", "dtype"),
    [(1, 1, torch.float32), (1, 16, torch.float32), (8, 1, torch.float32), (1, 1, torch.bfloat16)],
)
def test_peak_memory_is_at_most_pygs(degree, snapshots, dtype, size, edge_dim):
    edges = random_edges(256, 256 * degree)
    layer, x, graph, attr = case(edges, 256, snapshots, edge_dim, dtype, size)
    theirs = pytest.importorskip("torch_geometric.nn").GATv2Conv(FEATURES, size, HEADS, edge_dim=edge_dim)
    side_by_side = (edges[:, None] + 256 * torch.arange(snapshots)[:, None]).flatten(1).to(DEVICE)
    flat = x.flatten(0, 1), side_by_side, attr if attr is None else attr.flatten(0, 1)
    assert peak_memory(layer, x, graph, attr) <= peak_memory(theirs.to(DEVICE, dtype), *flat)


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_a_large_snapshot_holds_no_tensor_of_edges_by_channels(edge_dim, monkeypatch):
    from safeops_kernels.graph_attention import _gpu

    monkeypatch.setattr(_gpu, "EDGE_TILE", 2**16)
    assert peak_memory(*case(random_edges(64, 2**14), 64, 1, edge_dim)) < 2**14 * HEADS * SIZE * 4 / 4


def test_one_snapshot_costs_a_sixteenth_of_sixteen():
    one, sixteen = (counted(random_edges(128, 384), 128, snapshots) for snapshots in (1, 16))
    assert instructions(one) < instructions(sixteen) / 14
    assert longest_path(one) <= longest_path(sixteen)


@pytest.mark.parametrize(
    "edges", [random_edges(2**13, 2**14), star(2**13), star(2**13).flip(0)], ids=["random", "in", "out"]
)
def test_one_snapshot_has_a_program_for_every_multiprocessor(edges):
    with simcuda.skip_kernels():
        kernels = counted(edges, 2**13).kernels
    assert min(kernel.programs for kernel in kernels) >= 128


@pytest.mark.parametrize("flip", [False, True], ids=["incoming", "outgoing"])
def test_a_hubs_edges_do_not_run_one_after_another(flip):
    small, large = (counted(star(nodes).flip(0) if flip else star(nodes), nodes, 1, 3) for nodes in (2**9, 2**12))
    assert max(k.longest_program for k in large.kernels) <= max(k.longest_program for k in small.kernels)
    assert longest_path(large) < 1.25 * longest_path(small)
    assert instructions(large) < 8.5 * instructions(small)
    assert not any("index_put" in name for name in large.events)  # It would add the hub's features in one thread.


def test_no_option_makes_the_host_wait():
    layer, x, graph, attr = case(random_edges(32, 96), 32, 2, 3)
    layer.attn_dropout, masks = 0.1, {"mask": randn(2, 32) > -1, "edge_mask": randn(2, 96) > -1}
    with simcuda.skip_kernels(), simcuda.counting() as counts:
        out, (_, weights) = layer(x, graph, **masks, edge_attr=attr, return_attention=True)
        (out.sum() + weights.sum()).backward()
    assert (counts.syncs, counts.uploads) == (0, 0)


def pyg_step(name, module="safeops.gnn.pyg", edge_dim=None):
    layer = getattr(pytest.importorskip(module), name)(FEATURES, SIZE, HEADS, edge_dim=edge_dim).to(DEVICE)
    return lambda x, edges, attr: layer(x, edges, edge_dim and attr)


def dgl_step(kind):
    layer = kind(FEATURES, SIZE, HEADS, allow_zero_in_degree=True).to(DEVICE)
    return lambda x, edges, attr: layer(edges, x)


def own_step(edge_dim=None):
    layer = GATv2(FEATURES, SIZE, HEADS, edge_dim=edge_dim).to(DEVICE)
    return lambda x, edges, attr: layer(x, edges, edge_attr=edge_dim and attr)


PYG = ["GATv2Conv", "GATConv", "TransformerConv"]
STEPS = {
    **{f"PyG's {name}, {n}": functools.partial(pyg_step, name, edge_dim=n) for name in PYG for n in (None, 3)},
    **{f"DGL's {kind.__name__}": functools.partial(dgl_step, kind) for kind in (GATv2Conv, GATConv)},
    **{f"GATv2, {n}": functools.partial(own_step, n) for n in (None, 3)},
}


def counts_of_a_new_graph(step, edges, source=lambda edges: edges.to(DEVICE)):
    x, attr, graph = randn(200, FEATURES, grad=True), randn(edges.shape[1], 3, grad=True), source(edges)
    with simcuda.skip_kernels(), simcuda.counting() as counts:
        step(x, graph, attr).sum().backward()
    return counts


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("edges", "launches"), [(random_edges(200, 600), 3), (star(200), 6)], ids=["random", "hub"])
def test_a_new_graph_costs_one_sync_and_few_launches(name, edges, launches):
    counts = counts_of_a_new_graph(STEPS[name](), edges)
    assert (len(counts.kernels), counts.syncs, counts.uploads) == (launches, 1, 0)


@pytest.mark.parametrize("kind", [GATv2Conv, GATConv])
def test_a_new_dgl_graph_on_the_host_costs_one_sync(kind):
    dgl = import_dgl()
    counts = counts_of_a_new_graph(dgl_step(kind), random_edges(200, 600), lambda e: dgl.graph(tuple(e), num_nodes=200))
    assert (len(counts.kernels), counts.syncs) == (3, 1)


@pytest.mark.parametrize("name", PYG)
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_a_new_graph_takes_fewer_launches_of_all_kinds_than_in_pyg(name, edge_dim):
    ours, theirs = (
        counts_of_a_new_graph(pyg_step(name, module, edge_dim), random_edges(200, 600)).launches
        for module in ("safeops.gnn.pyg", "torch_geometric.nn")
    )
    assert ours < (theirs if edge_dim else theirs / 2)
