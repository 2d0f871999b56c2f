"""`safeops run`, in real processes."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, command

pytestmark = pytest.mark.cpu_only
RUN = ("-m", "safeops", "run")


def python(folder, *args, path=(), **env):
    entries = [*path, ROOT / "src", ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, entries)), "CUDA_VISIBLE_DEVICES": "", **env}
    return subprocess.run([sys.executable, *args], cwd=folder, env=env, capture_output=True, text=True, timeout=400)


def seen(done):
    return done.returncode, done.stdout, done.stderr


INTROSPECTION = """
import os, sys
print(sys.argv, sys.path, __name__, __file__, __package__, sys.modules["__main__"].__dict__ is globals())
print(sys.stdout.write_through, sys.flags, sys.warnoptions, os.environ.get("SITE"), "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("options", "program", "ending"),
    [
        ((), ("in/job.py", "--guard", "--", "-m", "--help", "a b"), "sys.exit(7)"),
        (("-u", "-W", "error::UserWarning"), ("-m", "in.job", "-x"), "raise KeyError(1)"),
        (("-O",), ("--", "in/job.py"), "sys.exit('a message')"),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, options, program, ending):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/job.py").write_text(INTROSPECTION + ending)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['SITE'] = 'True'")
    expected = python(tmp_path, *options, *program, path=[tmp_path])
    assert expected.returncode != 0
    assert "True False" in expected.stdout
    assert seen(python(tmp_path, *options, *RUN, *program, path=[tmp_path])) == seen(expected)


@pytest.mark.parametrize(
    ("line", "message"), [("run", "Missing argument"), ("run --gaurd a.py", "--guard"), ("run -m", "name of a module")]
)
def test_a_wrong_command_line(line, message):
    result = command(line)
    assert result.exit_code == 2
    assert message in result.output


BAD_LABEL = """
import os
os.environ["OMP_NUM_THREADS"] = "2"
{first}
import torch
print(os.environ.get("RANK"), torch.get_num_threads())
loss = torch.compile(torch.nn.functional.cross_entropy, fullgraph=True)
loss(torch.ones(1, 2), torch.tensor([5]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import safeops.rope"])
def test_it_guards_by_default_and_after_the_scripts_own_settings(tmp_path, first):
    (tmp_path / "train.py").write_text(BAD_LABEL.format(first=first))
    done = python(tmp_path, *RUN, "train.py", OMP_NUM_THREADS="1")
    assert (done.returncode, done.stdout) == (1, f"None {min(2, os.cpu_count())}\n"), done.stderr
    assert "InputError: In cross_entropy or nll_loss, target has 5 at index 0" in done.stderr
    assert "train.py:8." in done.stderr


SPAWNS = """
import multiprocessing

def work():
    import torch
    torch.ones(2)[torch.tensor([2])]

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()
    child.join()
"""


@pytest.mark.slow
def test_under_torchrun_and_in_a_spawned_child(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS)
    # The ranks meet through a file, so that nothing listens on a network interface.
    meeting = ("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=store", "--local-addr=127.0.0.1")
    torchrun = ("-m", "torch.distributed.run", *meeting)
    done = python(tmp_path, *torchrun, *RUN, "train.py", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert done.returncode == 0, done.stderr
    assert "InputError: In x[index], index has 2 at index 0" in done.stderr
