"""The encoder and the layers, forward and backward, beside the same models on DGL and on PyG."""

import functools
import os

import numpy as np
import torch

from benchmarks.workloads.setting import CUDA, DEVICE, QUICK, SMOKE, NotRun, Workload, compiled, data_file, peer
from safeops.gnn import GATv2, Graph, TemporalGATEncoder, patch


def river(nodes):
    """A tree in which each gauge drains into one of the eight before it."""
    upstream = np.arange(1, nodes)
    return Graph(np.stack((upstream, np.maximum(upstream - np.random.default_rng(0).integers(1, 9, nodes - 1), 0))))


def scattered(nodes):
    """Ten random edges for each node."""
    return Graph(np.random.default_rng(0).integers(nodes, size=(2, 10 * nodes)), nodes)


def star(nodes):
    """Node 0 sends to every other node and receives from it."""
    spokes = np.stack((np.arange(1, nodes), np.zeros(nodes - 1, dtype=int)))
    return Graph(np.concatenate((spokes, spokes[::-1]), axis=1))


def metr_la():
    return Graph(np.loadtxt(data_file("graphs/metr_la_edges.csv"), delimiter=",", skiprows=1, usecols=(0, 1)).T)


def repeated(graph, copies):
    """The block-diagonal edges of `copies` snapshots."""
    return (graph.edge_index[:, None] + graph.num_nodes * torch.arange(copies)[:, None]).flatten(1).to(DEVICE)


def load_dgl():
    if CUDA:
        raise NotRun("DGL 1.1.3 is a CPU build")
    os.environ["DGLBACKEND"] = "pytorch"
    return peer("dgl")


class OnDGL(torch.nn.Module):
    """DGL's layer with the weights and the call of one of PyG's."""

    def __init__(self, name, conv):
        super().__init__()
        with torch.random.fork_rng():  # The inputs are drawn next.
            self.layer = getattr(load_dgl().nn, name)(conv.in_channels, conv.out_channels, conv.heads)
        if name == "GATv2Conv":
            self.layer.fc_src, self.layer.fc_dst, self.layer.attn = conv.lin_l, conv.lin_r, conv.att
        else:
            self.layer.fc, self.layer.attn_l, self.layer.attn_r = conv.lin, conv.att_src, conv.att_dst

    def forward(self, x, edge_index):
        graph = load_dgl().graph(tuple(edge_index), num_nodes=len(x))
        return self.layer(graph.remove_self_loop().add_self_loop(), x).flatten(1)


def dgl_layer(ours, graph, copies):
    dgl, (_, heads, size) = load_dgl(), ours.attn.shape
    layer, g = dgl.nn.GATv2Conv(size, size, heads), dgl.graph(tuple(repeated(graph, copies)))
    layer.load_state_dict(ours.state_dict())
    g.create_formats_()
    return layer, lambda x: layer(g, x).mean(1)


def pyg_layer(ours, graph, copies):
    _, heads, size = ours.attn.shape
    options = {"concat": False, "add_self_loops": False, "edge_dim": ours.edge_dim}
    layer = peer("torch_geometric.nn").GATv2Conv(ours.fc_src.in_features, size, heads, **options)
    with torch.no_grad():
        layer.att.copy_(ours.attn)
    layer.lin_l.load_state_dict(ours.fc_src.state_dict())
    layer.lin_r.load_state_dict(ours.fc_dst.state_dict())
    if ours.edge_dim:
        layer.lin_edge.load_state_dict(ours.fc_edge.state_dict())
    edges = repeated(graph, copies)
    return layer.to(DEVICE), lambda x, attr=None: layer(x, edges, attr)


def encoder(make_graph, batch, steps, features, hidden, last_steps=None, peers=None, sweep=None):
    def build(other=None, looped=False):
        torch.manual_seed(0)
        graph, length, width = make_graph(), 2 if SMOKE else steps, 4 if SMOKE else hidden
        model = TemporalGATEncoder(features, width, 1, graph, DEVICE, dropout=0.0, mix_state=False)
        x, shown = torch.randn(batch, graph.num_nodes, length, features, device=DEVICE), last_steps or length
        layer, attend = other(model.gnn, graph, batch * (1 if looped else length)) if other else (model.gnn, None)

        def forward():
            if other is None:
                return model(x, last_steps=last_steps)[0]
            sequence = model.lstm(model.pre_fc(x.permute(2, 0, 1, 3).flatten(1, 2)).relu())[0]
            if looped:
                mixed = sequence[:0]
                for step in sequence:
                    mixed = torch.cat((mixed, attend(step)[None]))
            else:
                mixed = attend(sequence.flatten(0, 1)).view_as(sequence)
            return model.fc(mixed[-shown:]).unflatten(1, (batch, -1)).permute(1, 2, 0, 3)

        def step():
            out = forward()
            out.square().mean().backward()
            grad = model.pre_fc.weight.grad
            model.zero_grad(), layer.zero_grad()
            return out.detach(), grad

        return step

    sides = {
        "DGL loop": functools.partial(build, dgl_layer, looped=True),
        "PyG loop": functools.partial(build, pyg_layer, looped=True),
        "DGL block-diagonal": functools.partial(build, dgl_layer),
        "PyG block-diagonal": functools.partial(build, pyg_layer),
    }
    return Workload({"safeops": build} | {side: sides[side] for side in (sides if peers is None else peers)}, sweep)


def layer(make_graph, snapshots, width, size, edge_dim=None):
    """The layer alone, from `width` features to the mean of four heads of `size`."""

    def build(theirs):
        torch.manual_seed(0)
        graph, steps, features = make_graph(), min(snapshots, 2) if SMOKE else snapshots, 4 if SMOKE else width
        graph = Graph(graph.edge_index, self_loops="keep")  # So that both sides are given the loops' features.
        ours = GATv2(features, 4 if SMOKE else size, 4, concat=False, edge_dim=edge_dim).to(DEVICE)
        x = torch.randn(steps, graph.num_nodes, features, device=DEVICE, requires_grad=True)
        attr = edge_dim and torch.randn(steps, graph.num_edges, edge_dim, device=DEVICE)
        module, attend = pyg_layer(ours, graph, steps) if theirs else (ours, None)

        def step():
            if theirs:
                out = attend(x.flatten(0, 1), attr if attr is None else attr.flatten(0, 1)).unflatten(0, x.shape[:2])
            else:
                out = ours(x, graph, edge_attr=attr)
            return out.detach(), torch.autograd.grad(out, (x, *module.parameters()), out.detach())[0]

        return step

    return {"safeops": lambda: build(False), "PyG block-diagonal": lambda: build(True)}


def drop_in(name, graphs, nodes, edges, heads=4, size=32, hubs=0, trains=True, all_peers=False):
    """PyG's layer and ours, from 128 features, on a batch of `graphs` graphs that neither has seen before.

    With `hubs`, that many nodes are the targets of half the edges and the sources of the others.
    """
    if SMOKE:
        graphs, nodes, edges, size = min(graphs, 2), min(nodes, 40), min(edges, 400), 4

    def build(module, wrap=lambda conv: conv):
        torch.manual_seed(0)
        conv = wrap(getattr(peer(module), name)(128, size, heads=heads).to(DEVICE))
        edge_index = torch.randint(nodes, (2, graphs * edges))
        if hubs:
            edge_index[1, ::2] %= hubs
            edge_index[0, 1::2] %= hubs
        edge_index = (edge_index + nodes * torch.arange(graphs).repeat_interleave(edges)).to(DEVICE)
        x = torch.randn(graphs * nodes, 128, device=DEVICE, requires_grad=True)

        def step():
            with torch.set_grad_enabled(trains):
                out = conv(x, edge_index.clone())
            if not trains:
                return (out,)
            return out.detach(), torch.autograd.grad(out, (x, *conv.parameters()), out.detach())[0]

        return step

    pyg = functools.partial(build, "torch_geometric.nn")
    sides = {"safeops": lambda: build("safeops.gnn.pyg"), "PyG": pyg}
    if all_peers and name != "TransformerConv":
        sides["DGL"] = lambda: pyg(functools.partial(OnDGL, name))
    if all_peers:
        sides["PyG, compiled"] = lambda: compiled(pyg, dynamic=True)
    return Workload(sides)


def changing(nodes, steps, edges):
    """The encoder on new edges at every step, beside their union under a mask and beside PyG's layer in a loop."""

    def build(way):
        torch.manual_seed(0)
        series = torch.randint(nodes, (steps, 2, edges)).to(DEVICE)
        union = Graph(series.transpose(0, 1).flatten(1), nodes) if way == "union" else None
        model = TemporalGATEncoder(16, 32, 1, union, DEVICE, dropout=0.0, mix_state=False)
        x = torch.randn(nodes, steps, 16, device=DEVICE)
        edge_mask = torch.eye(steps, dtype=torch.bool, device=DEVICE).repeat_interleave(edges, 1)
        conv = pyg_layer(model.gnn, Graph([[], []]), 1)[0] if way == "PyG" else model.gnn

        def forward():
            if way != "PyG":
                return (model(x, graph=list(series)) if union is None else model(x, edge_mask=edge_mask))[0]
            conv.add_self_loops = True
            sequence = model.lstm(model.pre_fc(x.transpose(0, 1)).relu())[0]
            return model.fc(torch.stack([conv(*own) for own in zip(sequence, series, strict=True)], 1))

        def step():
            out = forward()
            out.square().mean().backward()
            grad = model.pre_fc.weight.grad
            model.zero_grad(), conv.zero_grad()
            return out.detach(), grad

        return step

    ways = {"safeops": "steps", "union and edge_mask": "union", "PyG loop": "PyG"}
    return Workload({side: functools.partial(build, way) for side, way in ways.items()})


def node_classifier(nodes, edges, epochs):
    """A whole program: PyG's own three-layer GATv2 model, trained full-batch on a random graph."""

    def build(wrap=lambda model: model):
        models = peer("torch_geometric.nn.models")
        torch.manual_seed(0)
        edge_index, labels = torch.randint(nodes, (2, edges)).to(DEVICE), torch.randint(40, (nodes,)).to(DEVICE)
        x = torch.randn(nodes, 128).to(DEVICE)

        def step():
            torch.manual_seed(0)
            model = wrap(models.GAT(128, 128, 3, 40, v2=True, heads=4).to(DEVICE))
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(epochs):
                optimizer.zero_grad()
                out = model(x, edge_index)
                torch.nn.functional.cross_entropy(out, labels).backward()
                optimizer.step()
            return (out.detach(),)

        return step

    sides = {"safeops": functools.partial(build, patch), "PyG": build, "PyG, compiled": lambda: compiled(build)}
    return Workload(sides, is_long=True)


def river_encoder(hidden, nodes=256, steps=240, **options):
    return encoder(lambda: river(nodes), 1, steps, 24, hidden, **options)


WORKLOADS = {"gnn-river-64": river_encoder(64, steps=120 if QUICK else 240)}
if not QUICK:
    WORKLOADS |= {
        "gnn-river-256": river_encoder(256),
        "gnn-river-256-last-step": river_encoder(256, last_steps=1, peers=["DGL loop"]),
        "gnn-traffic": encoder(metr_la, 64, 12, 2, 32),
        "gnn-river-64-steps-x10": river_encoder(64, steps=2400, peers=[]),
        "gnn-river-64-nodes-x10": river_encoder(64, nodes=2560, peers=[]),
        # A GPU's graph has the size of ogbn-arxiv.
        "program-pyg": node_classifier(
            *(40, 400, 2) if SMOKE else (169_343, 2_315_598, 20) if CUDA else (50_000, 500_000, 4)
        ),
        "gnn-changing": changing(20, 3, 10) if SMOKE else changing(1000, 120, 340),
    }
    for short, name in {"pyg": "GATv2Conv", "gat": "GATConv", "tconv": "TransformerConv"}.items():
        large = functools.partial(drop_in, name, 1, 50_000, 500_000)
        WORKLOADS |= {
            f"gnn-layer-{short}-large": large(all_peers=True),
            f"gnn-layer-{short}-batch": drop_in(name, 64, 30, 64, all_peers=True),
        }
        if name != "GATv2Conv":
            WORKLOADS |= {
                f"gnn-shape-{short}-one-head": large(heads=1, size=16),
                f"gnn-shape-{short}-wide": drop_in(name, 1, 10_000, 100_000, size=256),
                f"gnn-shape-{short}-hubs": large(hubs=8),
                f"gnn-shape-{short}-inference": large(trains=False),
            }
    for steps in (1, 8, 60, 480):
        peers = ["PyG loop", "PyG block-diagonal"] if CUDA else ["DGL loop", "DGL block-diagonal"]
        WORKLOADS[f"sweep-steps-{steps}"] = river_encoder(64, steps=steps, peers=peers, sweep=("time steps", steps))
    if CUDA or SMOKE:
        tree, nodes = functools.partial(river, 256), 40 if SMOKE else 50_000
        WORKLOADS |= {
            # x and the output in the forward; x and both gradients in the backward.
            "gnn-layer": Workload(layer(tree, 240, 256, 256), bytes_moved=5 * 240 * 256 * 256 * 4),
            "gnn-layer-edge-features": Workload(layer(tree, 240, 256, 256, edge_dim=48)),
            "gnn-layer-one-snapshot": Workload(layer(functools.partial(scattered, nodes), 1, 128, 32)),
            "gnn-layer-hub": Workload(layer(functools.partial(star, 5 * nodes), 1, 128, 32)),
        }
