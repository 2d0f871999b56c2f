"""`safeops run`, in real processes."""

import json
import os
import subprocess
import sys
from unittest.mock import ANY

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
loss = {loss}
loss(torch.ones(1, 2), torch.tensor([5]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "flags", "loss"),
    [("", (), "{}"), ("import safeops.rope", ("--eager",), "torch.compile({}, fullgraph=True)")],
    ids=["plain", "compiled"],
)
def test_it_guards_by_default_and_after_the_scripts_own_settings(tmp_path, first, flags, loss):
    (tmp_path / "train.py").write_text(BAD_LABEL.format(first=first, loss=loss.format("torch.nn.CrossEntropyLoss()")))
    done = python(tmp_path, *RUN, *flags, "train.py", OMP_NUM_THREADS="1")
    assert (done.returncode, done.stdout) == (1, f"None {min(2, os.cpu_count())}\n"), done.stderr
    assert "InputError: In cross_entropy or nll_loss, target has 5 at index 0" in done.stderr
    assert "train.py:8." in done.stderr


@pytest.mark.slow
def test_unlike_programs_train_to_the_same_weights(tmp_path):
    def train(*launcher):
        done = python(tmp_path, *launcher, "-m", "tests.guard.programs", path=[ROOT], OMP_NUM_THREADS="1")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr.count("pass --eager")

    expected, _ = train()
    assert train(*RUN) == (expected, 1)
    # Without its generated kernels, a compiled program draws other random numbers.
    assert train(*RUN, "--eager") == (expected | {"inductor": ANY}, 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise adds its frame again")
def test_a_traceback_through_modules_is_pythons_own(tmp_path):
    (tmp_path / "job.py").write_text("import torch\ntorch.nn.Sequential(torch.nn.Linear(1, 1))(torch.ones(2))")
    assert seen(python(tmp_path, *RUN, "job.py")) == seen(python(tmp_path, "job.py"))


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


BUILDS = """
import torch, transformers
sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
served = [transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)) for _ in range(2)]
other = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
ids = torch.tensor([[3, 4, 5]])
served[1](ids, labels=ids).loss.backward()

from safeops.llama import patch_info
print(patch_info(served[1]).path, patch_info(served[1]).fused_loss)
other(ids, labels=ids + 50)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "error"), [("--patch", "IndexError"), ("--guard --fused-loss", "HostInputError")])
def test_it_says_once_what_it_patched(tmp_path, flags, error):
    (tmp_path / "train.py").write_text(BUILDS)
    done = python(tmp_path, *RUN, *flags.split(), "train.py")
    assert done.stdout.split() == ["whole_stack", str("fused" in flags)], done.stderr
    patched, passed_over = (line for line in done.stderr.splitlines() if line.startswith("safeops: "))
    assert patched == "safeops: patched LlamaForCausalLM"
    assert passed_over.startswith("safeops: did not patch BertForMaskedLM: ")
    assert f"{error}: " in done.stderr


@pytest.mark.slow
def test_it_patches_graph_layers(tmp_path):
    pytest.importorskip("torch_geometric")
    program = """if 1:
        import torch, torch_geometric.nn
        layer = torch_geometric.nn.GATConv(2, 2)
        layer(torch.ones(3, 2), torch.tensor([[0], [3]]))"""
    (tmp_path / "train.py").write_text(program)
    done = python(tmp_path, *RUN, "--patch", "train.py")
    assert "safeops: patched GATConv" in done.stderr
    assert done.stderr.rstrip().rpartition("\nsafeops.errors.")[1]


@pytest.mark.slow
def test_trls_own_sft_script(tmp_path):
    pytest.importorskip("trl")
    from tests.llama.models import VOCABULARY, build
    from tests.stacks.training import ROWS, arguments, assert_same_steps, tokenizer

    def train(name, rows, *launcher):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
        config = arguments(tmp_path / f"{name}-out", model_name_or_path="start", dataset_name=name, report_to="none")
        (tmp_path / "sft.yaml").write_text(json.dumps(config))
        script = ("-m", "trl.scripts.sft", "--config", "sft.yaml")
        return python(tmp_path, *launcher, *script, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "home"))

    start = build()
    start.save_pretrained(tmp_path / "start")
    tokenizer().save_pretrained(tmp_path / "start")
    stock, ours = train("stock", ROWS), train("ours", ROWS, *RUN, "--guard", "--patch")
    assert (stock.returncode, ours.returncode) == (0, 0), stock.stderr + ours.stderr
    assert ours.stderr.count("safeops: patched LlamaForCausalLM") == 1
    assert_same_steps(start, *(type(start).from_pretrained(tmp_path / f"{name}-out") for name in ("stock", "ours")))

    bad = train("bad", [[*row, VOCABULARY] for row in ROWS], *RUN)
    assert bad.returncode == 1
    assert "embed_tokens, on cpu, at " in bad.stderr
    assert "resize_token_embeddings" in bad.stderr
