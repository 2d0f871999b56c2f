"""Without jiwer, rapidfuzz, nltk and polars, only the metrics and the file format that they serve are lost."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from safeops import UnsupportedError
from safeops.cli import main
from safeops.evaluation import evaluate
from tests.bare import MISSING, bare_python
from tests.evaluation.models import build, sentences, tokenizer, watch_batches
from tests.support import ROOT

pytestmark = pytest.mark.cpu_only

EVERYTHING_STARTS = f"""
import importlib, importlib.util, pkgutil, sys
import pytest, safeops

assert not any(map(importlib.util.find_spec, {MISSING}))
for module in pkgutil.walk_packages(safeops.__path__, "safeops."):
    importlib.import_module(module.name)

from safeops.evaluation import evaluate
from tests.evaluation.models import build, tokenizer

evaluate(build(), tokenizer(), ["w1"], ["w2"], metrics="bleu,rouge1", max_new_tokens=2, output_dir=sys.argv[1])
sys.exit(pytest.main(["--collect-only", "-q", "-m", "", "tests", "benchmarks"]))
"""


@pytest.mark.parametrize(
    ("metric", "package"), [("wer", "jiwer"), ("cer", "jiwer"), ("rougeL", "rapidfuzz"), ("rouge1_stem", "nltk")]
)
def test_a_metric_names_its_missing_package_before_anything_is_generated(monkeypatch, metric, package):
    monkeypatch.setitem(sys.modules, package, None)
    batches = watch_batches(model := build())
    with pytest.raises(UnsupportedError, match=f"(?s){metric} needs .*pip install {package}"):
        evaluate(model, tokenizer(), sentences(), sentences(), metrics=["bleu", metric])
    assert batches == []


def test_parquet_names_its_missing_package_before_the_model_loads(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "polars", None)
    (path := tmp_path / "a.parquet").touch()
    result = CliRunner().invoke(main, ["eval", "--model", "absent/model/folder", "--data", path, "--input-column", "x"])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "pip install polars" in result.stderr


@pytest.mark.slow
def test_the_package_the_benchmarks_and_the_tests_start(tmp_path):
    pytest.importorskip("pytest_benchmark")
    pytest.importorskip("torch_geometric")
    path = [str(ROOT / "src"), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [bare_python(tmp_path / "python"), "-c", EVERYTHING_STARTS, tmp_path / "run"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "test_speed[full-unpad-safeops]" in done.stdout
    assert "test_files.py::test_parquet" in done.stdout
    versions = json.loads((tmp_path / "run" / "results.json").read_text())["versions"]
    assert versions.keys() - {"safeops", "torch", "transformers"} == {"sacrebleu"}
