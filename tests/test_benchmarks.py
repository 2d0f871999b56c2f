"""Both ways to run the benchmarks: they compare results first, and give no timing on a simulated GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

WITH_A_WRONG_SIDE = """
import runpy, sys, torch
from benchmarks.workloads import WORKLOADS, setting

WORKLOADS.clear()
results = {"safeops": torch.ones(3), "right": torch.ones(3), "wrong": torch.zeros(3)}
WORKLOADS["ones"] = setting.Workload({side: lambda x=x: lambda: (x,) for side, x in results.items()})
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def run_with_a_wrong_side(*args):
    command = [sys.executable, "-c", WITH_A_WRONG_SIDE, *map(str, args), "--smoke"]
    path = [str(ROOT / "src"), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "SAFEOPS_BENCH_SIZE": "smoke"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "its result differs from that of safeops" in done.stdout
    return done.stdout


@pytest.fixture
def pytest_benchmarks(monkeypatch, tmp_path):
    """The arguments of a run of its own, which keeps its files in `tmp_path`."""
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark times nothing in a worker.
    return "pytest", ROOT / "benchmarks", "-p", "no:cacheprovider", f"--benchmark-storage={tmp_path}"


@pytest.mark.cpu_only
@pytest.mark.hub
def test_every_workload_runs_and_its_sides_agree(tmp_path):
    pytest.importorskip("matplotlib")
    table = run_python("-m", "benchmarks", "--smoke", "--out", tmp_path)
    workloads = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert list(workloads["train-half-padded"]["sides"])[:2] == ["safeops", "stock SDPA"]
    assert all(name in table and (own["sides"] or own["not_run"]) for name, own in workloads.items())
    assert {path.name for path in tmp_path.glob("*.png")} == {"speed.png", "sweeps.png"}


@pytest.mark.cpu_only
@pytest.mark.slow
def test_pytest_saves_a_run_and_compares_the_next_with_it(pytest_benchmarks, tmp_path):
    arguments = ("-m", *pytest_benchmarks, "--smoke", "-k", "smoke-unpad-")
    run_python(*arguments, "--benchmark-autosave")
    (saved,) = (json.loads(path.read_text()) for path in tmp_path.rglob("*.json"))
    timed = {(own["group"], own["params"]["side"]) for own in saved["benchmarks"]}
    assert timed >= {("unpad", "safeops"), ("unpad", "torch indexing")}
    assert saved["machine_info"]["safeops"]["size"] == "smoke"
    table = run_python(*arguments, "--benchmark-compare")
    assert "test_speed[smoke-unpad-safeops] (0001" in table
    assert "test_speed[smoke-unpad-safeops] (NOW)" in table


@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_side_that_disagrees_fails_the_run_and_is_not_timed(pytest_benchmarks, tmp_path):
    run_with_a_wrong_side("benchmarks", "--out", tmp_path)
    assert list(json.loads((tmp_path / "results.json").read_text())["workloads"]["ones"]["sides"]) == [
        "safeops",
        "right",
    ]
    run_with_a_wrong_side(*pytest_benchmarks, f"--benchmark-json={tmp_path / 'pytest.json'}")
    timed = json.loads((tmp_path / "pytest.json").read_text())["benchmarks"]
    assert [own["params"]["side"] for own in timed] == ["safeops", "right"]


@pytest.mark.simulated
@pytest.mark.slow
def test_on_a_simulated_gpu_results_are_compared_and_nothing_is_timed(pytest_benchmarks, tmp_path):
    table = run_with_a_wrong_side("benchmarks", "--out", tmp_path).splitlines()
    assert table[1].startswith("A simulated GPU gives no timing")
    assert [line.split() for line in table[2:4]] == [["ones", "safeops", "runs"], ["ones", "right", "agrees"]]
    report = run_with_a_wrong_side(*pytest_benchmarks, "--benchmark-autosave")
    assert "a simulated GPU gives no timing" in report
    assert "1 failed, 2 skipped" in report
    assert list(tmp_path.rglob("*.json")) == []
