"""benchmarks/gpu.sh, with a stand-in for compute-sanitizer."""

import fnmatch
import json
import os
import re
import subprocess
import sys

import pytest

from tests.bare import bare_python
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
PARTS = ["kernels", "headline", "sanitizer", "models", "other-tests", "other-benchmarks"]

SANITIZER = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do
    [ "$1" = --tool ] && echo "stand-in for $2"
    shift 2
done
exec "$@"
"""
RECORDING_PYTHON = f"""#!{sys.executable} -IS
import json, os, sys
print("called with", json.dumps(sys.argv[1:]))
sys.exit(os.environ.get("FAIL_AT") in sys.argv)
"""


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def script(tmp_path):
    executable(tmp_path / "compute-sanitizer", SANITIZER)

    def run(*args, python=None, **env):
        python = python or executable(tmp_path / "recorder", RECORDING_PYTHON)
        env |= {"PYTHON": str(python), "OUT": str(tmp_path / "out"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [ROOT / "benchmarks" / "gpu.sh", *args]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)

    return run


def parts_of(done):
    return re.findall(r"^== ([\w-]+)$", done.stdout, re.MULTILINE)


def calls(done, module):
    found = map(json.loads, re.findall(r"^called with (.*)", done.stdout, re.MULTILINE))
    return [call[2:] for call in found if call[:2] == ["-m", module]]


def test_it_runs_the_named_parts_or_all_in_order(script):
    done = script()
    assert (done.returncode, parts_of(done)) == (0, PARTS)
    assert parts_of(script("models", "headline")) == ["models", "headline"]


@pytest.mark.parametrize("part", ["kernel", "", "run_tests", "--quick"])
def test_an_unknown_part_is_refused_before_anything_runs(script, part):
    done = script("kernels", part)
    assert (done.returncode, done.stdout) == (2, "")
    assert " ".join(PARTS) in done.stderr


def test_a_failed_part_fails_the_run_and_does_not_stop_it(script):
    done = script(FAIL_AT="kernel and not slow and not hub and not cpu_only and not simulated")
    assert (done.returncode, parts_of(done)) == (1, PARTS)
    assert "Failed: sanitizer." in done.stderr


def test_each_test_file_is_in_one_part(script):
    def has(call, file):
        places = (file, *file.parents)
        return any(str(own) in call for own in places) and not any(f"--ignore={own}" in call for own in places)

    done = script("kernels", "models", "other-tests")
    assert done.returncode == 0, done.stdout + done.stderr
    runs = calls(done, "pytest")
    files = [path.relative_to(ROOT) for path in (ROOT / "tests").rglob("test_*.py")]
    assert [own for call in runs for own in call if own.startswith("tests") and not (ROOT / own).exists()] == []
    assert {sum(has(call, file) for call in runs) for file in files} == {1}


@pytest.mark.simulated
@pytest.mark.slow
def test_each_part_works_uninstalled_and_without_the_packages_of_single_features(script, tmp_path):
    done = script("--smoke", python=bare_python(tmp_path / "python"), JOBS="0")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    logs = {part: (tmp_path / "out" / f"{part}.log").read_text() for part in PARTS}
    for part in ("kernels", "sanitizer", "models", "other-tests"):
        assert re.search(r"\b\d+ passed", logs[part]), logs[part]
    for part in ("headline", "sanitizer", "other-benchmarks"):
        assert "A simulated GPU gives no timing" in logs[part]
    assert re.findall(r"stand-in for (\w+)", logs["sanitizer"]) == ["memcheck", "racecheck"]
    assert re.search(r"train-half-padded +stock SDPA +agrees", logs["headline"])
    assert list((tmp_path / "out").rglob("*.json")) == []

    # Left out: sweeps, what needs a download or TRL, and the search for prefixes, which runs on the host.
    from benchmarks.workloads import WORKLOADS

    ran = set(re.findall(r"^(\S+) +safeops ", logs["headline"] + logs["other-benchmarks"], re.MULTILINE))
    left_out = ("sweep-*", "eval-*", "program-*", "prefix-trl-dpo", "prefix-none", "find-prefixes-*")
    assert ran == WORKLOADS.keys() - {name for pattern in left_out for name in fnmatch.filter(WORKLOADS, pattern)}
