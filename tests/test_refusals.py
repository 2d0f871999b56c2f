"""Checks that no test of a feature reaches. Each of these fails if its check is taken out."""

import types

import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn

from safeops import GraphError, InputError, MaskError, UnsupportedError
from safeops.attention import _dispatch, _flash_attn
from safeops.cli import _files, _json_rows, main
from safeops.diagnostics import _doctor, estimate_memory
from safeops.evaluation import evaluate
from safeops.gnn import GATv2, Graph
from safeops.guard import guard_indices
from safeops.loss import linear_cross_entropy
from safeops.padding import unpad_input
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb
from tests.evaluation.models import build, tokenizer
from tests.gnn.graphs import import_dgl


def run(model=None, words=None, inputs=("w1",), *references, **options):
    model = build() if model is None else model
    evaluate(model, tokenizer() if words is None else words, inputs, *references, progress=False, **options)


def under_fsdp1():
    model = build()
    next(model.parameters())._is_flat_param = True  # As FSDP1 marks its own.
    return model


def speech_model():
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))


def offloaded():
    model = build()
    model.decoder.block.to("meta")
    return model


def chat_tokenizer():
    words = tokenizer()
    words.chat_template = "{{ messages[0].content }}"
    return words


def heterograph():
    return import_dgl().heterograph({("a", "to", "b"): ([0], [0]), ("b", "from", "a"): ([0], [0])})


CHAT = [[{"role": "user", "content": "w1"}]]
DYNAMIC = {"rope_type": "dynamic", "factor": 2, "original_max_position_embeddings": 8}
Q = torch.zeros(1, 1, 1, 2)
ONE, COMPLEX = torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.complex64)
CASES = {
    "has no shape yet": (InputError, lambda: estimate_memory(nn.LazyLinear(3))),
    "Pass a torch.nn.Module": (InputError, lambda: guard_indices("gpt2")),
    "ignore_index is": (InputError, lambda: linear_cross_entropy(ONE, ONE, torch.tensor([0]), ignore_index=0.5)),
    "neither head_dim": (InputError, lambda: RotaryEmbedding.from_config({})),
    "undefined for dim=2": (InputError, lambda: RotaryEmbedding(2, scaling=DYNAMIC)),
    "a table with no rows": (InputError, lambda: apply_rotary_pos_emb(Q, Q, *[Q[0, 0, :0]] * 2, torch.tensor([[0]]))),
    "square of the length": (MaskError, lambda: unpad_input(ONE, torch.ones(1, 1, 1, 1, dtype=torch.bool))),
    "has generate": (InputError, lambda: run(nn.Linear(1, 1))),
    "FSDP1": (UnsupportedError, lambda: run(under_fsdp1())),
    "reads input_features": (InputError, lambda: run(speech_model())),
    "transformers tokenizer": (InputError, lambda: run(words="t5-small")),
    "no place for prefix": (InputError, lambda: run(build("llama"), chat_tokenizer(), CHAT, prefix="w2")),
    "positions for its loss": (InputError, lambda: run(build("gpt2"), None, ["w1"], ["w2 " * 50], metrics=["loss"])),
    "is a file": (InputError, lambda: run(output_dir=__file__)),
    "is offloaded": (UnsupportedError, lambda: run(offloaded(), output_dir="run")),
    "is bipartite": (GraphError, lambda: Graph([[0], [0]], (2, 3))),
    "a probability": (InputError, lambda: GATv2(1, 1, 1, attn_dropout=1.5)),
    "negative_slope is": (InputError, lambda: GATv2(1, 1, 1, negative_slope=float("nan"))),
    "real numbers": (InputError, lambda: GATv2(1, 1, 1, edge_dim=1)(ONE, [[0], [0]], edge_attr=COMPLEX)),
    "to_homogeneous": (GraphError, lambda: Graph(heterograph())),
    "no edge_index": (GraphError, lambda: Graph(pytest.importorskip("torch_geometric.data").Data())),
    "square adjacency": (GraphError, lambda: Graph(pytest.importorskip("scipy.sparse").eye(2, 3))),
}


@pytest.mark.parametrize("message", CASES)
def test_refused(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error, call = CASES[message]
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text\nh\0i", "holds a NUL"),
        ("a.json", '[{"text": "é"}]'.encode("cp1252"), "not UTF-8"),
        ("a.json", b'[{"text": "a", "text": "b"}]', "repeated key"),
        ("a.json", b"true", "holds no rows"),
        ("a.json", b'[{"text": "' + b"a" * 100 + b'"}]', "over the limit"),
    ],
)
def test_files(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_json_rows, "MAX_DOCUMENT", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        _files.read_table(tmp_path / name, ["text"], None)


def test_the_command_line(tmp_path):
    (tmp_path / "a.txt").write_text("w1")
    assert "Pass either --data" in CliRunner().invoke(main, ["eval", "--model", "m"]).output
    arguments = ["eval", "--model", str(tmp_path), "--inputs", str(tmp_path / "a.txt")]
    assert "Cannot load" in CliRunner().invoke(main, arguments).output


def test_a_back_end_that_is_not_installed_is_refused_before_any_input(monkeypatch):
    monkeypatch.setattr(_flash_attn, "_installed", dict)
    with pytest.raises(UnsupportedError, match="does not import"):
        _dispatch.require_installed("flash_attn")


def test_the_doctor_sees_a_kernel_that_is_off():
    def operation(backend, x):
        return [x * (1.01 if backend == "kernel" else 1)]

    with pytest.raises(ArithmeticError, match="off by"):
        _doctor._compare(operation, [(4,)], torch.device("cpu"), torch.float32)


def test_onednns_failure_to_allocate_is_out_of_memory(monkeypatch):
    from safeops.evaluation import _matmul as matmul

    def fail(*args):
        raise RuntimeError("could not create a primitive")

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", types.SimpleNamespace(default=fail), raising=False)
    with torch.no_grad(), pytest.raises(MemoryError):
        matmul._Linear(torch.ones(1, 1), None, [0])(ONE)
