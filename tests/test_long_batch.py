"""The example that one long batch ends, on a simulated GPU."""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.versions import since

pytestmark = [pytest.mark.simulated, pytest.mark.slow, since(5, 27)]


@pytest.mark.parametrize("flags", [[], ["--trl"]], ids=["Trainer", "TRL"])
def test_it_finishes_under_fit_with_the_weights_of_a_run_with_room(flags):
    if flags:
        pytest.importorskip("trl")

    def run(*launcher, memory):
        sizes = ["--length", "96", "--rows", "16", "--memory-mib", str(memory)]
        command = [sys.executable, *launcher, "examples/long_batch.py", *sizes, *flags]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)

    assert "OutOfMemoryError" in run(memory=7).stderr
    fitted, roomy = run("-m", "safeops", "run", "--fit", memory=7), run(memory=1000)
    assert fitted.returncode == roomy.returncode == 0, fitted.stderr + roomy.stderr
    actual, expected = (list(map(float, done.stdout.rpartition("moved by")[2].split())) for done in (fitted, roomy))
    assert min(expected) > 0
    assert actual == pytest.approx(expected, abs=2e-6)
