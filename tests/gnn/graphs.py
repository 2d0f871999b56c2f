"""Graphs to test on, and GATv2 written out edge by edge."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from safeops.gnn import GATv2, Graph
from safeops_kernels.graph_attention import reference
from safeops_kernels.graph_attention.problem import Problem, Projected
from tests.support import DEVICE, assert_near, randn, tensor

# A hub, a duplicate edge, two loops on one node, a node with one edge and an isolated one.
EDGES = tensor([[1, 2, 3, 1, 0, 2, 2, 3], [0, 0, 0, 0, 1, 2, 2, 2]])
NODES = 5
SCORES = ["gatv2", "gat", "dot"]


def import_dgl():
    os.environ["DGLBACKEND"] = "pytorch"
    return pytest.importorskip("dgl")


@st.composite
def graphs(draw):
    nodes = draw(st.integers(1, 9))
    node = st.integers(0, nodes - 1)
    pairs = draw(st.lists(st.tuples(node, node), min_size=1, max_size=14))
    pairs += pairs[: draw(st.integers(0, 2))] + [(leaf, 0) for leaf in range(nodes)] * draw(st.booleans())
    return tensor(pairs).T, nodes + draw(st.integers(0, 1))


def randomised(module):
    """Biases start at 0, which would hide their faults."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn(parameter.shape) * 0.5)
    return module.to(DEVICE)


def by_hand(layer, x, edges, mask=None, edge_mask=None, edge_attr=None, sends=None):
    """One snapshot, with exactly one self loop for each node."""
    heads, size = layer.attn.shape[1:]
    rows = []
    for i in range(len(x)):
        incoming = [
            (e, j)
            for e, (j, target) in enumerate(edges.T.tolist())
            if target == i and (edge_mask is None or edge_mask[e]) and (mask is None or mask[j])
        ]
        incoming = [(e, j) for e, j in incoming if sends is None or sends[j] or j == i]
        loops = [e for e, j in incoming if j == i]
        incoming = [(e, j) for e, j in incoming if e not in loops[1:]]
        attrs = [0 if edge_attr is None else layer.fc_edge(edge_attr[e]) for e, _ in incoming]
        sources = [j for _, j in incoming]
        if not loops:
            sources, attrs = [*sources, i], [*attrs, sum(attrs) / max(len(attrs), 1)]
        if mask is not None and not mask[i]:
            rows.append(x.new_zeros(heads, size))
            continue
        src = layer.fc_src(x[sources])
        z = torch.stack([own + layer.fc_dst(x[i]) + attr for own, attr in zip(src, attrs, strict=True)])
        weights = (F.leaky_relu(z.view(-1, heads, size), 0.2) * layer.attn).sum(-1, keepdim=True).softmax(0)
        rows.append((weights * src.view(-1, heads, size)).sum(0))
    return torch.stack(rows).flatten(1) if layer.concat else torch.stack(rows).mean(1)


def everything(backend, size=3, dtype=torch.float32, snapshots=3, varying=True, concat=True, edges=EDGES):
    """A layer with every option on, as a function of its inputs and weights."""
    torch.manual_seed(0)
    layer = randomised(GATv2(4, size, 2, concat=concat, edge_dim=2, attn_dropout=0.3, backend=backend)).to(dtype)
    by_edge = *[snapshots] * varying, edges.shape[1]
    x, attr = randn(snapshots, NODES, 4, dtype=dtype, grad=True), randn(*by_edge, 2, dtype=dtype, grad=True)
    options = {"edge_mask": randn(*by_edge) > -1, "return_attention": True}
    names = [name for name, _ in layer.named_parameters()]

    def function(x, attr, *weights):
        torch.manual_seed(1)
        arguments = (x, Graph(edges, NODES)), {**options, "edge_attr": attr}
        out, (_, alpha) = torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), *arguments)
        return out, alpha

    return function, [x, attr, *layer.parameters()]


def operands(score, edges, counts, heads=2, size=3, snapshots=2, mean=True, shared=True):
    """All that the operator takes with this score, on a graph whose self loops are replaced."""
    graph, width = Graph(edges, counts, self_loops="replace")._on(DEVICE), heads * size
    rows = *counts, *[counts[0]] * (score == "dot")
    features, edges = Projected(*(randn(snapshots, n, width, grad=True) for n in rows)), graph.ends.shape[1]
    given = {"factor": randn(snapshots, edges, heads, grad=True), "live": randn(snapshots, edges) > -1}
    if score != "dot":
        given["att"] = randn(1 + (score == "gat"), heads, size, grad=True)
    if score == "gat":
        given["bias"] = randn(snapshots, edges, heads, grad=True)
    else:
        given["edge_weight"] = randn(2, width, grad=True)
        given["edge_attr"] = randn(1 if shared else snapshots, edges, 2, grad=True)
    return features, Problem(graph, score, heads, 0.2, mean, True, **given)


def assert_kernel_is_reference(features, problem):
    from safeops_kernels.graph_attention import op

    inputs = [x for x in (*features, *problem) if isinstance(x, torch.Tensor) and x.requires_grad]
    assert_all_near(*(with_gradients(own.attend(features, problem), inputs) for own in (op, reference)), 1e-4)


def with_gradients(outputs, inputs):
    """The outputs, and one vector with their gradients under fixed upstream gradients."""
    total = sum((out * torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape)).sum() for out in outputs)
    grads = torch.autograd.grad(total + sum(x.nan_to_num().sum() * 0 for x in inputs), inputs)
    return [*outputs, torch.cat([grad.flatten() for grad in grads])]


def assert_all_near(actual, expected, tolerance=1e-5):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_near(ours, theirs, tolerance, f"result {number}")


def assert_same_training(ours, theirs, loss, batches):
    """From equal weights, SGD gives the same losses and ends at the same weights."""
    found = []
    for model in (ours, theirs):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
        before = torch.cat([own.detach().flatten().cpu() for own in model.parameters()])
        for batch in batches:
            optimizer.zero_grad()
            losses.append(loss(model, batch))
            losses[-1].backward()
            optimizer.step()
        change = torch.cat([own.detach().flatten().cpu() for own in model.parameters()]) - before
        assert change.abs().max() > 0.01
        found.append((torch.stack(losses).cpu(), change))
    assert_all_near(*found, 1e-4)
