"""The examples and the docstrings' examples keep working."""

import doctest
import importlib.util
import pkgutil
import re

import pytest

import safeops
from tests.support import ROOT, data_file, run_python

pytestmark = pytest.mark.cpu_only


def example(name, *args):
    return run_python(ROOT / "examples" / f"{name}.py", *args)


def figures(label, output):
    return [float(number) for number in re.search(rf"{label}((?: +[\d.]+)+)", output)[1].split()]


@pytest.mark.hub
def test_finetune_on_a_file_saved_by_windows(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffThe river rose\r\nall night.\r\n \r\nIt fell.\r\n".encode())
    output = example("finetune", "--text", tmp_path / "a.txt", "--steps", 2)
    (first, patched_first), (second, patched_second) = (figures(f"loss, step {step}", output) for step in (1, 2))
    assert (patched_first, patched_second) == pytest.approx((first, second), abs=2e-3)
    assert second < first


@pytest.mark.slow
def test_device_side_assert():
    output = example("device_side_assert")
    assert (output.count("IndexError"), output.count("InputError"), output.count("PositionError")) == (4, 3, 3)
    assert output.count("computed angles: no error") == 2


@pytest.mark.slow
def test_large_vocabulary():
    losses = re.findall(r"loss ([\d.]+)", example("large_vocabulary", "--vocab", 5000, "--tokens", 64))
    assert float(losses[-1]) < float(losses[0])


@pytest.mark.slow
def test_the_river_forecast_learns_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    # Repeating the last reading gives 0.48.
    assert figures("test MSE", example("river_forecast", "--epochs", 12, "--plot", tmp_path / "a.png"))[0] < 0.4
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_chickenpox_forecast(tmp_path):
    pytest.importorskip("matplotlib")
    data = data_file("graphs/chickenpox.json", "github.com/benedekrozemberczki/pytorch_geometric_temporal")
    assert figures("test MSE", example("river_forecast", "--data", data, "--plot", tmp_path / "a.png"))[0] < 0.7418


@pytest.mark.hub
def test_the_spelling_corrector_learns():
    pytest.importorskip("accelerate")
    before, after = figures("\neval_loss", example("spelling_corrector", "--steps", 4, "--eval-rows", 4))
    assert after < before


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(safeops.__path__, "safeops.")]
    names = [name for name in names if "pyg" not in name or importlib.util.find_spec("torch_geometric")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_heavy_imports_are_lazy():
    program = (
        "import sys, safeops, safeops.cli; assert not {'torch', 'transformers'} & set(sys.modules);"
        "import safeops.gnn, safeops.attention, safeops.rope, safeops.loss, safeops.guard, safeops.diagnostics;"
        "print(sorted({'transformers', 'numba'} & set(sys.modules)))"
    )
    assert run_python("-c", program).strip() == "[]"
