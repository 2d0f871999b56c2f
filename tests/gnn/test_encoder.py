import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from safeops import GraphError, InputError
from safeops._core import backends
from safeops.gnn import Graph, TemporalGATEncoder
from safeops_kernels.graph_attention import _chunks
from tests.gnn.graphs import EDGES, NODES, assert_all_near, by_hand, import_dgl, randomised, with_gradients
from tests.support import DEVICE, assert_near, host_syncs, randn, run_ranks, tensor

STEPS = 4


def encoder(**options):
    torch.manual_seed(0)
    return randomised(
        TemporalGATEncoder(3, 6, 2, Graph(EDGES, NODES), num_layers=2, dropout=0.0, num_heads=2, **options)
    )


def step_by_step(model, x, mask, edge_mask, edge_attr):
    """One window, as a loop."""
    features = model.pre_fc(x.nan_to_num()).relu() * mask[..., None]
    sequence, state = model.lstm(features.transpose(0, 1))
    each = zip(sequence, edge_mask, edge_attr, mask.T, strict=True)
    steps = [by_hand(model.gnn, own, EDGES, mask.any(1), *rest) for own, *rest in each]
    mixed = [
        torch.stack([by_hand(model.gnn, own, EDGES, mask.any(1), edge_mask[-1], edge_attr[-1]) for own in part])
        for part in state
    ]
    return model.fc(torch.stack(steps, 1)) * mask.any(1)[:, None, None], *mixed


@pytest.mark.parametrize("varying", [(), (STEPS,), (2, STEPS)])
@pytest.mark.parametrize("last_steps", [None, 2])
def test_as_a_loop_over_windows_and_steps(backend, varying, last_steps):
    model, mask = encoder(edge_dim=1, backend=backend), randn(2, NODES, STEPS) > -0.7
    mask[1, 3] = False
    x = randn(2, NODES, STEPS, 3).masked_fill(~mask[..., None], torch.nan).requires_grad_()
    edge_mask, attr = randn(*varying, 8) > -1, randn(*varying, 8, grad=True)
    windows = zip(x, mask, edge_mask.expand(2, STEPS, 8), attr.expand(2, STEPS, 8)[..., None], strict=True)
    outputs, hidden, cell = zip(*(step_by_step(model, *window) for window in windows), strict=True)
    expected = torch.stack(outputs)[:, :, -(last_steps or STEPS) :], torch.cat(hidden, 1), torch.cat(cell, 1)
    actual = model(x, mask=mask, edge_mask=edge_mask, edge_attr=attr, last_steps=last_steps)
    inputs = [x, attr, *model.parameters()]
    assert_all_near(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-4)


def test_a_checkpoint_of_the_dgl_model_loads_strictly_and_agrees():
    dgl = import_dgl()
    g = dgl.graph(tuple(EDGES[:, :5].cpu()), num_nodes=NODES)
    parts = {"pre_fc": nn.Linear(3, 6), "lstm": nn.LSTM(6, 6), "gnn": dgl.nn.GATv2Conv(6, 6, 4), "fc": nn.Linear(6, 2)}
    theirs, x = randomised(nn.ModuleDict(parts)).cpu(), torch.randn(NODES, STEPS, 3)
    model = TemporalGATEncoder(3, 6, 2, g, DEVICE, 1, 0.3, 4).eval()
    model.load_state_dict(theirs.state_dict())
    sequence = theirs.lstm(theirs.pre_fc(x).relu().transpose(0, 1))[0]
    expected = theirs.fc(torch.stack([theirs.gnn(dgl.add_self_loop(g), step).mean(1) for step in sequence], 1))
    assert_near(model(x.to(DEVICE))[0].cpu(), expected)
    assert (g.num_nodes(), g.num_edges()) == (NODES, 5)


def test_filler_rows_and_added_loops_change_dgls_answer_and_not_ours():
    dgl, model, x = import_dgl(), encoder(), randn(NODES, STEPS, 3)
    layer, g, features = dgl.nn.GATv2Conv(3, 3, 1), dgl.add_self_loop(dgl.graph(([1], [0]))), torch.randn(2, 3)
    assert not torch.allclose(layer(g, features), layer(dgl.add_self_loop(g), features))
    assert layer(g, features * torch.tensor([[1.0], [0.0]]), get_attention=True)[1][0] > 0.01  # The filler's share.
    before = model(x)
    with pytest.raises(GraphError, match="nodes of one time window"):
        model(randn(NODES + 1, STEPS, 3))
    assert_all_near(model(x), before, 0)


@pytest.mark.parametrize("mix_state", [False, True])
def test_rows_follow_node_ids_and_other_nodes_are_absent(mix_state):
    model, x, attr = encoder(mix_state=mix_state, edge_dim=2), randn(NODES, STEPS, 3), randn(STEPS, 8, 2)
    ids, mask = tensor([3, 0, 2]), tensor([1, 0, 1, 1, 0])
    state = [randn(2, NODES, 6).masked_fill(mask[:, None] == 0, torch.nan) for _ in range(2)]
    outputs, hidden, cell = model(x, state, mask=mask, edge_attr=attr)
    part = model(x[ids], [own[:, ids] for own in state], node_ids=ids, edge_attr=attr)
    assert_all_near(part, (outputs[ids], hidden[:, ids], cell[:, ids]))
    assert not any(absent.any() for absent in (outputs[mask == 0], hidden[:, mask == 0], cell[:, mask == 0]))


@pytest.mark.parametrize("self_loops", ["ensure", "keep", "replace"])
@pytest.mark.parametrize("graph", [None, [EDGES] * STEPS], ids=["one graph", "a graph for each step"])
def test_a_missing_reading_gets_an_output_and_sends_nothing(backend, self_loops, graph):
    model, x = encoder(self_loops=self_loops, mix_state=False, backend=backend), randn(NODES, STEPS, 3)
    mask = torch.ones(NODES, STEPS, dtype=torch.bool, device=DEVICE)
    mask[0, -1] = False  # Node 0 hears from nodes 1, 2 and 3, and sends to node 1.

    def last_step(node, steps, value):
        changed = x.clone()
        changed[node, steps] = value
        return model(changed, mask=mask, last_steps=1, graph=graph)[0][:, 0]

    before, other_history = last_step(0, -1, torch.nan), last_step(0, slice(0, -1), 3.0)
    assert torch.equal(before, last_step(0, -1, 1000.0))
    # With no loop, its history moves only its attention, which is the same while no activation changes its sign.
    assert self_loops == "keep" or not torch.equal(before[0], other_history[0])
    assert torch.equal(before[1:], other_history[1:])
    assert not torch.equal(before[0], last_step(3, -1, 3.0)[0])


def test_a_node_with_no_reading_is_absent_only_from_a_whole_series():
    x, mask = randn(NODES, STEPS, 3), (torch.arange(NODES, device=DEVICE) != 2)[:, None].expand(NODES, STEPS)
    outputs, *state = encoder()(x, mask=mask)
    assert_near(outputs, encoder()(x, mask=mask[:, 0])[0])
    assert not outputs[2].any()
    assert encoder()(x, state, mask=mask)[0][2].all()
    assert encoder(mix_state=False)(x, mask=mask)[0][2].all()


def test_two_halves_give_the_whole():
    model, x, mask = encoder(mix_state=False), randn(2, NODES, 6, 3), randn(2, NODES, 6) > 0
    early, *state = model(x[:, :, :2], mask=mask[..., :2])
    late, *state = model(x[:, :, 2:], state, mask=mask[..., 2:])
    assert_all_near((torch.cat((early, late), 2), *state), model(x, mask=mask))


def test_last_steps_does_graph_work_for_those_steps_only():
    model, seen = encoder(mix_state=False), []
    model.gnn.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    x = randn(NODES, 50, 3)
    with host_syncs() as syncs:
        model(x, last_steps=1)
    assert (seen, syncs) == ([1], [])


@pytest.mark.parametrize("shape", [(0, NODES, STEPS), (NODES, 0), (0, STEPS)])
def test_empty_input(shape):
    outputs, hidden, _ = encoder()(randn(*shape, 3))
    assert (outputs.shape, hidden.shape) == ((*shape, 2), (2, NODES if shape == (NODES, 0) else 0, 6))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"node_ids": tensor([0, 1, 2, 1, 4])}, GraphError, "1 more than once"),
        ({"node_ids": [0, 1, 2, 3, 5]}, GraphError, "5 at index 4"),
        ({"node_ids": tensor([0, 1])}, GraphError, "one id for each row"),
        ({"node_ids": randn(NODES)}, GraphError, "integers"),
        ({"x": randn(NODES, 3)}, InputError, r"\(N, T, F\)"),
        ({"x": randn(NODES, STEPS, 4)}, InputError, "F = 3"),
        ({"x": torch.empty(NODES, STEPS, 3, device="meta")}, InputError, "one device"),
        ({"mask": randn(STEPS, NODES) > 0}, InputError, r"\(5, 4\)"),
        ({"edge_mask": randn(STEPS + 1, 8) > 0}, InputError, r"\(8,\) or \(4, 8\)"),
        ({"state": randn(2, NODES, 6)}, InputError, r"\(hidden, cell\)"),
        ({"state": (randn(2, STEPS, 6),) * 2}, InputError, r"\(2, 5, 6\)"),
        ({"last_steps": 5}, InputError, "at most 4"),
        ({"last_steps": 0}, InputError, "at least 1"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        encoder()(**{"x": randn(NODES, STEPS, 3)} | options)


@pytest.mark.slow
def test_copies_the_meta_device_autocast_and_compile():
    model, x = encoder(), randn(NODES, STEPS, 3)
    expected = model(x)
    with torch.device("meta"):
        empty = TemporalGATEncoder(3, 6, 2, Graph(EDGES.cpu(), NODES), num_layers=2, dropout=0.0, num_heads=2)
    empty.to_empty(device=DEVICE).load_state_dict(model.state_dict())
    for twin in (
        empty,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, backend="aot_eager") if backends.HAS_CUSTOM_OPS else model,
    ):
        assert_all_near(twin(x), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_all_near(model(x), expected, 2**-4)


def test_the_state_can_be_detached_in_place():
    _, hidden, cell = encoder()(randn(NODES, STEPS, 3))
    assert not any(part.detach_().requires_grad for part in (hidden, cell))


@pytest.mark.cpu_only
def test_a_second_derivative_is_the_references(backend):
    x, found = randn(NODES, STEPS, 3, grad=True), []
    for model in (encoder(backend=backend), encoder(backend="reference")):
        grads = torch.autograd.grad(model(x)[0].square().sum(), x, create_graph=True)
        found.append(with_gradients(grads, [x, *model.parameters()]))
    assert_all_near(*found, 1e-4)


def dense_case():
    torch.manual_seed(0)
    edges = torch.randint(40, (2, 1200))
    return TemporalGATEncoder(3, 32, 2, edges, DEVICE, dropout=0.0), randn(40, 16, 3)


def train_step(model, x):
    return with_gradients(model(x), list(model.parameters()))


def test_the_layer_holds_no_tensor_of_edges_by_steps_by_channels(backend, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK", 2**18)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # The profiler follows one thread.
    model, x = dense_case()[0], randn(32, 40, 32, grad=True)
    model.gnn.backend, whole = backend, model.graph.num_edges * 32 * 128 * 4
    if DEVICE.type == "cuda":
        model.gnn(x[:1], model.graph).sum().backward()  # cuBLAS allocates its workspace once.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model.gnn(x, model.graph).sum().backward()
        assert 0 < torch.cuda.max_memory_allocated() - before < whole / 2  # All that is alive at once.
    else:
        with torch.profiler.profile(profile_memory=True) as profile:
            model.gnn(x, model.graph).sum().backward()
        sizes = [event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::")]
        assert 0 < max(sizes) < whole / 10


def test_the_lstms_blocks_of_rows_do_not_mix():
    model, x, mask = encoder(), randn(400, NODES, 50, 3), randn(400, NODES, 50) > -1
    state = [randn(2, 400 * NODES, 6) for _ in range(2)]
    outputs, hidden, _ = model(x, state, mask=mask, last_steps=2)
    last = model(x[-1], [part[:, -NODES:] for part in state], mask=mask[-1], last_steps=2)
    assert_all_near((outputs[-1], hidden[:, -NODES:]), last[:2])


def test_the_same_bits_on_every_run_and_from_several_threads():
    model, x = dense_case()
    threads, expected = torch.get_num_threads(), train_step(model, x)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: train_step(model, x), range(6)):
            assert_all_near(found, expected, 0)
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads


class Encoded(torch.utils.data.Dataset):
    def __init__(self, model, x):
        self.model, self.x = model, x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.model(self.x)[0].detach()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="CUDA does not survive a fork")
def test_forked_data_loader_workers():
    model, x = dense_case()
    expected = model(x)[0]
    loader = torch.utils.data.DataLoader(
        Encoded(model, x), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_all_near(list(loader), [expected] * 2)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_ddp_averages_the_ranks_gradients(tmp_path):
    assert all("matched" in output for output in run_ranks("tests.gnn.ddp_worker", 2, tmp_path))


@pytest.mark.slow
def test_a_star_with_100_000_leaves(backend):
    leaves = torch.arange(1, 100_001)
    model = TemporalGATEncoder(2, 4, 1, torch.stack((leaves, 0 * leaves)), DEVICE, dropout=0.0, backend=backend)
    outputs = train_step(model, torch.ones(100_001, 2, 2, device=DEVICE))[0]
    assert_near(outputs[0], outputs[1], 1e-3)  # Equal inputs: the hub's average is any leaf's own value.
