"""What the CPU kernels need from their process: threads, and Numba's cache."""

import importlib.util
import sys
import threading

import numba
import pytest
import torch
import torch.nn.functional as F

from safeops._core import backends
from safeops.gnn import GATv2, Graph
from safeops_kernels import _threads
from safeops_kernels.graph_attention import _cpu, _loops
from tests.gnn.graphs import EDGES, NODES, assert_all_near, randomised, with_gradients
from tests.support import randn, run_python

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")]


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("is_pair", [False, True])
def test_one_snapshot_is_spread_over_the_threads(is_pair, three_threads, monkeypatch):
    monkeypatch.setattr(_cpu, "THREAD_WORK", 1)
    threads = {"forward": set(), "backward": set()}
    for name, seen in threads.items():
        kernel = getattr(_loops, name)
        monkeypatch.setattr(_loops, name, lambda *args, f=kernel, s=seen: s.add(threading.get_ident()) or f(*args))
    layer, graph = randomised(GATv2(4, 3, 2, edge_dim=2)), Graph(torch.randint(30, (2, 200)), 33)
    x, attr, edge_mask, found = randn(33, 4, grad=True), randn(200, 2, grad=True), randn(200) > -1, []
    for layer.backend in ("kernel", "reference"):
        options = {"edge_attr": attr, "edge_mask": edge_mask, "return_attention": True}
        out, (_, weights) = layer((x, 2 * x) if is_pair else x, graph, **options)
        found.append(with_gradients([out, weights], [x, attr, *layer.parameters()]))
    assert_all_near(*found, 1e-4)
    assert [len(own) for own in threads.values()] == [3, 3]


def test_a_graph_too_large_for_the_processors_cache():
    layer, x = randomised(GATv2(4, 32, 4)), randn(5000, 4, grad=True)
    graph, found = Graph(torch.randint(5000, (2, 4000)), 5000), []
    for layer.backend in ("kernel", "reference"):
        found.append(with_gradients([layer(x, graph)], [x, *layer.parameters()]))
    assert_all_near(*found, 1e-4)


@pytest.mark.parametrize(("heads", "size"), [(1, 1), (5, 4), (4, 16), (21, 39)])
def test_heads_and_channels_of_any_number_of_vectors(heads, size):
    layer, x, attr, found = randomised(GATv2(4, size, heads, edge_dim=2)), randn(NODES, 4, grad=True), randn(8, 2), []
    for layer.backend in ("kernel", "reference"):
        found.append(with_gradients([layer(x, EDGES, edge_attr=attr)], [x, *layer.parameters()]))
    assert_all_near(*found, 1e-4)


def test_the_weights_over_the_whole_range_of_scores():
    layer, scores = GATv2(1, 1, 1, negative_slope=1, self_loops="keep"), -torch.logspace(-6, 30, 500)
    for parameter, value in ((layer.attn, 1), (layer.fc_src.weight, 1), (layer.fc_dst.weight, 0)):
        parameter.data.fill_(value)
    x = F.pad(torch.cat((scores, torch.tensor([torch.nan])))[:, None], (0, 1))[..., None]
    weights = layer(x, [[0, 1], [1, 1]], return_attention=True)[1][1][:, 0, 0]
    torch.testing.assert_close(weights[:-1].double(), scores.double().sigmoid(), rtol=5e-7, atol=2e-38)
    assert weights[-1].isnan()


def test_a_failed_job_raises_and_the_threads_go_on(three_threads):
    with pytest.raises(ZeroDivisionError):
        _threads.run(lambda n: 1 / n, [1, 0, 2])
    assert _threads.run(lambda n: _threads.run(abs, [n, -n]), range(4)) == [[n, n] for n in range(4)]


def test_jobs_run_in_turn_where_no_thread_can_start(three_threads, monkeypatch):
    def refuse(*args):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(_threads, "_worker", refuse)
    assert _threads.run(abs, [-1, -2]) == [1, 2]


AFTER_MAIN = """
import sys, threading, torch
from safeops.gnn import Graph, TemporalGATEncoder

torch.set_num_threads(2)
model = TemporalGATEncoder(3, 32, 1, Graph(torch.randint(300, (2, 900)), 300), backend="kernel")

def train():
    model(torch.randn(300, 8, 3))[0].sum().backward()
    print("trained")

if sys.argv[1] == "warm":
    train()
threading.Thread(target=lambda: threading.main_thread().join() or train()).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("start", "steps"), [("warm", 2), ("cold", 1)])
def test_a_thread_that_outlives_the_main_one(start, steps):
    assert run_python("-c", AFTER_MAIN, start).count("trained") == steps


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Imports one small kernel anew at each call, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "own.py").write_text("from safeops_kernels._numba import njit\n@njit()\ndef f(x): return 2 * x")

    def load():
        spec = importlib.util.spec_from_file_location("own", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setitem(sys.modules, "own", module)
        return module.f

    return load


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a hole": lambda data: data[: len(data) // 8] + bytes(len(data) // 4) + data[len(data) // 8 + len(data) // 4 :],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_replaced(new_kernel, tmp_path, suffix, damage):
    new_kernel()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    for hits in (0, 1):
        kernel = new_kernel()
        assert (kernel(4), len(kernel.stats.cache_hits)) == (8, hits)


def test_a_full_disk_costs_only_the_cache(new_kernel, tmp_path):
    resource = pytest.importorskip("resource")
    new_kernel()(1)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")  # The next signature then takes the name of the first one's file.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        result = new_kernel()(0.25)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result, new_kernel()(0.25)) == (0.5, 0.5)


def test_a_kernel_compiles_where_nothing_can_be_cached():
    from safeops_kernels._numba import njit

    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # It has no file beside which to keep a cache.
    assert njit()(namespace["double"])(4) == 8


def test_an_edit_to_a_neighbouring_file_compiles_anew(new_kernel, tmp_path):
    new_kernel()(1)
    (tmp_path / "inlined.py").write_text("changed = True")
    kernel = new_kernel()
    assert (kernel(4), len(kernel.stats.cache_hits)) == (8, 0)
