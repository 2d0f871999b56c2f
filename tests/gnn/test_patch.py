"""`patch` and `unpatch` on models of PyG's and DGL's layers."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from safeops import GraphError, InputError
from safeops._core import backends
from safeops.gnn import GATConv, _operation, patch, unpatch
from tests.gnn.graphs import EDGES, NODES, assert_all_near, assert_same_training, import_dgl, randomised, with_gradients
from tests.support import DEVICE, assert_near, randn, run_python

pyg = pytest.importorskip("torch_geometric.nn")

COUNTS = {"user": 12, "item": 7}
RELATIONS = [("user", "follows", "user"), ("user", "buys", "item"), ("item", "bought_by", "user")]


@pytest.fixture
def fused_calls(monkeypatch):
    """The score of each call that reached our operation."""
    if not backends.HAS_CUSTOM_OPS:
        pytest.skip("kernels need torch 2.4")
    scores, attend = [], _operation.attend
    monkeypatch.setattr(_operation, "attend", lambda *args, **kw: scores.append(args[1].score) or attend(*args, **kw))
    return scores


def hetero_inputs():
    edges = {own: torch.stack([torch.randint(COUNTS[end], (20,)) for end in own[::2]]).to(DEVICE) for own in RELATIONS}
    return {"user": randn(12, 4), "item": randn(7, 4)}, edges


def hetero_conv():
    layers = pyg.GATConv(4, 3), pyg.TransformerConv(4, 3), pyg.GATv2Conv(4, 3, add_self_loops=False)
    return pyg.HeteroConv(dict(zip(RELATIONS, layers, strict=True))), hetero_inputs(), ["gat", "dot", "gatv2"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GATConv(4, 3, heads=2, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).tanh()


def to_hetero():
    return pyg.to_hetero(Net(), (list(COUNTS), RELATIONS)), hetero_inputs(), ["gat"] * 3


class Initialised(pyg.GATConv):
    """It changes nothing that is computed."""

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.ones_(self.att_src)


MODELS = {
    "GAT": lambda: (pyg.models.GAT(4, 6, 2, 3, heads=2), (randn(NODES, 4), EDGES), ["gat"] * 2),
    "GAT, v2": lambda: (
        pyg.models.GAT(4, 6, 2, v2=True, edge_dim=2, jk="cat"),
        (randn(NODES, 4), EDGES, None, randn(8, 2)),
        ["gatv2"] * 2,
    ),
    "a layer": lambda: (pyg.TransformerConv(4, 3, 2, beta=True), (randn(NODES, 4), EDGES), ["dot"]),
    "a subclass": lambda: (Initialised(4, 3, 2), (randn(NODES, 4), EDGES), ["gat"]),
    "HeteroConv": hetero_conv,
    "to_hetero": to_hetero,
}


def flat(out):
    return torch.cat([own.flatten() for own in out.values()]) if isinstance(out, dict) else out


@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_is_the_same_model(name, fused_calls):
    model, inputs, scores = MODELS[name]()
    modules, parameters, text = dict(model.named_modules()), dict(randomised(model).named_parameters()), repr(model)
    classes = [type(module) for module in model.modules()]
    expected = with_gradients([flat(model(*inputs))], list(parameters.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert patch(patch(model)) is model
    assert (dict(model.named_modules()), repr(model)) == (modules, text)
    assert [(key, id(own)) for key, own in model.named_parameters()] == [(k, id(own)) for k, own in parameters.items()]
    assert all(map(isinstance, model.modules(), classes))
    for own in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        fused_calls.clear()
        assert_all_near(with_gradients([flat(own(*inputs))], list(own.parameters())), expected, 1e-4)
        assert sorted(fused_calls) == sorted(scores)
    fused_calls.clear()
    assert unpatch(unpatch(model)) is model
    assert [type(module) for module in model.modules()] == classes
    assert_near(flat(model(*inputs)), expected[0])
    assert not fused_calls
    assert b"safeops" not in pickle.dumps(model)


def test_training_a_lazy_model_that_is_made_heterogeneous_after_the_patch(fused_calls):
    inputs, models = hetero_inputs(), []
    for change in (patch, lambda model: model):
        torch.manual_seed(1)
        model = change(pyg.models.GAT((-1, -1), 6, 2, 3, heads=2, add_self_loops=False))
        models.append(pyg.to_hetero(model, (list(COUNTS), RELATIONS)).to(DEVICE))
        models[-1](*inputs)
    assert len(fused_calls) == 6
    assert_same_training(*models, lambda model, _: (flat(model(*inputs)) - 1).square().mean(), range(4))


def test_a_patched_layer_keeps_its_hooks_and_checks_its_ids(fused_calls):
    layer, x = pyg.GATConv(4, 3).to(DEVICE), randn(NODES, 4)
    layer.register_forward_hook(lambda _, args, out: 2 * out)
    expected = layer(x, EDGES)
    assert_near(patch(layer)(x, EDGES), expected)
    layer.register_message_forward_hook(lambda _, args, out: 3 * out)
    assert_near(layer(x, EDGES), 3 * expected)
    assert fused_calls == ["gat"]
    with pytest.raises(GraphError, match="source 3"):
        layer(x[:3], EDGES)


def test_an_explainer_sees_the_same_model():
    from torch_geometric import explain

    from safeops.gnn.pyg import GATConv

    GATConv(1, 1)  # From now on, that class has a propagate which takes no mask.
    model, x, masks = pyg.models.GAT(4, 6, 2, 1).to(DEVICE), randn(NODES, 4), []
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for own in (patch(copy.deepcopy(model)), copy.deepcopy(patch(copy.deepcopy(model))), model):
        torch.manual_seed(1)
        explainer = explain.Explainer(own, explain.GNNExplainer(3), "model", config, edge_mask_type="object")
        masks.append(explainer(x, EDGES, index=0).edge_mask)
    assert masks[0].any()
    assert_all_near(masks[:2], masks[2:] * 2)


class OwnMessage(pyg.GATConv):
    def message(self, x_j, alpha):
        return x_j


class OwnForward(pyg.TransformerConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


def test_layers_that_compute_something_else_are_left_and_named():
    wrapped, named = pyg.GATConv(4, 3), pyg.GATConv(4, 3)
    wrapped.forward, named.backend = lambda x, edge_index: x, "mine"
    left = {
        "a": OwnMessage(4, 3),
        "b": OwnForward(4, 3),
        "c": pyg.GATv2Conv(4, 3, aggr="max"),
        "d": wrapped,
        "e": named,
    }
    model, classes = nn.ModuleDict(left | {"f": pyg.GATConv(4, 3)}), [type(layer) for layer in left.values()]
    with pytest.warns(UserWarning, match="left as they are") as caught:
        patch(model)
    assert str(caught[0].message).splitlines()[1:] == [
        "a (OwnMessage): message is overridden",
        "b (OwnForward): forward is overridden",
        "c (GATv2Conv): the kernel only sums whole messages",
        "d (GATConv): forward is overridden",
        "e (GATConv): our backend would hide its own",
    ]
    assert [type(layer) for layer in left.values()] == classes
    assert type(model["f"]) is not pyg.GATConv


@pytest.mark.filterwarnings("error::UserWarning")
def test_models_with_nothing_to_patch():
    from safeops.gnn.pyg import TransformerConv

    for layer in (GATConv(4, 3, 2), TransformerConv(4, 3)):
        kind = type(layer)
        assert type(unpatch(patch(layer))) is kind
    with pytest.warns(UserWarning, match="no GATConv"):
        patch(pyg.GCNConv(4, 3))
    for function in (patch, unpatch):
        with pytest.raises(InputError, match="model is a list"):
            function([])


@pytest.mark.cpu_only
@pytest.mark.parametrize(("name", "score"), [("GATConv", "gat"), ("GATv2Conv", "gatv2")])
@pytest.mark.parametrize("width", [4, 6])
def test_dgls_layers(name, score, width, fused_calls):
    dgl = import_dgl()
    graph, x = dgl.add_self_loop(dgl.graph(tuple(EDGES), num_nodes=NODES)), randn(NODES, width, grad=True)
    layer = randomised(getattr(dgl.nn, name)(width, 3, 2, negative_slope=0.3, residual=True, activation=torch.tanh))
    expected = with_gradients(layer(graph, x, get_attention=True), [x, *layer.parameters()])
    for own in (patch(layer), pickle.loads(pickle.dumps(layer))):
        assert_all_near(with_gradients(own(graph, x, get_attention=True), [x, *own.parameters()]), expected, 1e-4)
    layer.attn_drop.register_forward_hook(lambda _, args, out: 2 * out)
    assert_near(layer(graph, x, get_attention=True)[1], 2 * expected[1])
    assert fused_calls == [score] * 2
    with pytest.warns(UserWarning, match="attn_drop is replaced or has a hook"):
        assert type(patch(unpatch(layer))) is getattr(dgl.nn, name)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_patched_model_opens_in_a_new_process(tmp_path):
    model, x = patch(pyg.models.GAT(4, 6, 2)), randn(NODES, 4)
    torch.save((model, x, EDGES, model(x, EDGES)), tmp_path / "model.pt")
    code = """
import sys, torch
model, x, edges, expected = torch.load(sys.argv[1], weights_only=False)
print(torch.equal(model(x, edges), expected), type(model.convs[0]).__module__)
"""
    assert "True safeops" in run_python("-c", code, str(tmp_path / "model.pt"))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_patching_every_new_layer():
    code = """
import pickle, torch
from torch_geometric import nn
from safeops.gnn.internal import patch_new_layers

stored = pickle.dumps(nn.TransformerConv(4, 3))
for _ in range(2):
    patch_new_layers(print)
layers = *nn.models.GAT(4, 6, 2).convs, pickle.loads(stored), nn.GATConv(4, 3, aggr="max")
print([type(layer).__module__.startswith("safeops") for layer in layers])
print(layers[0](torch.ones(2, 4), torch.tensor([[0], [1]])).shape)
"""
    assert run_python("-c", code).splitlines()[-5:] == [
        "GATConv None",
        "TransformerConv None",
        "GATConv the kernel only sums whole messages",
        "[True, True, True, False]",
        "torch.Size([2, 6])",
    ]
