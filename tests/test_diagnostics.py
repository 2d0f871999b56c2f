import copy
import gc
import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn
from torch.torch_version import TorchVersion

from safeops import InputError, InsufficientMemoryError, UnsupportedError
from safeops._core import backends
from safeops.cli import main
from safeops.diagnostics import _devices, _models, estimate_memory
from tests.support import DEVICE, run_python
from tools import simcuda

GIB = 2**30


def model():
    """A tied table, a frozen layer, a half-precision layer and a three-axis weight."""
    parts = nn.ModuleList([nn.Embedding(100, 8), nn.Linear(8, 8), nn.Conv1d(8, 6, 3).bfloat16(), nn.Linear(8, 100)])
    parts[3].weight = parts[0].weight
    parts[1].requires_grad_(False)
    return parts


def allocated(tensors):
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("sgd", "SGD", {}),
        ("sgd_momentum", "SGD", {"momentum": 0.9}),
        ("adam", "Adam", {}),
        ("AdamW", "AdamW", {}),
        ("adafactor", "Adafactor", {}),
    ],
)
def test_against_the_bytes_allocated_after_a_step(name, kind, options):
    if not hasattr(torch.optim, kind):
        pytest.skip(f"this torch has no {kind}")
    real = model()
    trained = [p for p in real.parameters() if p.requires_grad]
    optimizer = getattr(torch.optim, kind)(real.parameters(), lr=0.1, **options)
    sum(p.square().sum() for p in trained).backward()
    optimizer.step()
    state = [x for own in optimizer.state.values() for key, x in own.items() if key != "step" and x is not None]
    logits = real[3](torch.ones(7, 8))
    with torch.device("meta"):
        meta = model()
    for source in (real, meta):
        assert estimate_memory(source, optimizer=name, ema=True, tokens=7).parts == {
            "weights": allocated(real.parameters()),
            "gradients": allocated(p.grad for p in trained),
            "optimizer state": allocated(state),
            "moving average": allocated(copy.deepcopy(trained)),
            "buffers": 0,
            "logits": allocated([logits]),
        }


def test_parameters_that_share_only_their_memory():
    pair = nn.ParameterList([nn.Parameter(shared) for shared in [torch.ones(10)] * 2])
    assert estimate_memory(pair, optimizer="sgd").total_bytes == 40 + 80


def test_a_classifier_has_no_logits_over_the_vocabulary():
    with torch.device("meta"):
        classifier = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(n_layer=1))
    assert estimate_memory(classifier, tokens=4096).parts["logits"] == 0


def failure_five(vocab=500_000, tied=False):
    return _models.translation_model(vocab, 512, 3, None, tied, torch.float32)


def test_the_500_000_word_model():
    report = estimate_memory(failure_five(), ema=True)
    assert (round(report.parameters / 1e6), round(report.total_bytes / GIB, 1)) == (791, 14.7)
    assert "activations come on top" in str(report)
    assert "source_embedding.weight (500000, 512)" in report.largest
    assert round(estimate_memory(failure_five(50_000), ema=True).total_bytes / GIB, 1) == 1.8
    sharded = estimate_memory(failure_five(), ema=True, tokens=4096, shards=8)
    assert sharded.total_bytes == report.total_bytes // 8 + 4096 * 500_000 * 4


def test_each_saving_is_what_that_change_saves(monkeypatch):
    monkeypatch.setattr(_devices, "gpus", list)

    def total(module, **changes):
        return estimate_memory(module, **{"ema": True, "tokens": 4096} | changes).total_bytes

    changed = {
        "a subword": total(failure_five(50_000)),
        "tied": total(failure_five(tied=True)),
        "sharding": total(failure_five(), shards=2),
        "the tiled": total(failure_five(), tokens=0),
    }
    savings = estimate_memory(failure_five(), ema=True, tokens=4096).savings
    assert len(savings) == 4
    for start, after in changed.items():
        assert next(size for name, size in savings.items() if name.startswith(start)) == total(failure_five()) - after


@pytest.fixture
def shared_card():
    """Two 16 GiB cards. Someone else holds 9 GiB of the second, and this process half a GiB."""
    with simcuda.memory_limit(16 * GIB), simcuda.memory_held_elsewhere(9 * GIB, device=1):
        yield torch.empty(GIB // 2, dtype=torch.uint8, device="cuda:1")


@pytest.mark.simulated
@pytest.mark.usefixtures("shared_card")
def test_require_names_the_other_user_and_the_remedies():
    report = estimate_memory(failure_five(), ema=True)
    report.require("cuda:0")
    message = (
        r"14\.7 GiB on cuda:1.*6\.5 GiB of 16\.0 GiB is free\. Other processes hold 9\.0 GiB[\s\S]*subword.* 12\.9 GiB"
    )
    with pytest.raises(InsufficientMemoryError, match=message):
        report.require(1)
    for device, error in (("cuda:2", InputError), ("gpu", InputError), ("meta", UnsupportedError)):
        with pytest.raises(error):
            report.require(device)


@pytest.mark.simulated
def test_require_agrees_with_what_a_training_step_can_allocate():
    def step(layer):
        layer.cuda().weight.sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9).step()

    report = estimate_memory(nn.Linear(500, 500, bias=False), optimizer="sgd_momentum")
    gc.collect()
    enough = torch.cuda.memory_allocated() + report.total_bytes
    with simcuda.memory_limit(enough):
        report.require("cuda")
        step(nn.Linear(500, 500, bias=False))
    gc.collect()
    with simcuda.memory_limit(enough - 1):
        with pytest.raises(InsufficientMemoryError):
            report.require("cuda")
        with pytest.raises(torch.cuda.OutOfMemoryError):
            step(nn.Linear(500, 500, bias=False))


def test_weights_that_are_there_are_not_asked_for_twice(monkeypatch):
    monkeypatch.setattr(_devices, "memory", lambda device: _devices.Memory(name="", total=9999, free=1200, others=0))
    layer = nn.Linear(10, 10, bias=False)
    estimate_memory(layer).require("cpu")
    with pytest.raises(InsufficientMemoryError):
        estimate_memory(layer.to("meta")).require("cpu")


def test_this_machines_own_memory_and_a_containers_limit(tmp_path, monkeypatch):
    estimate_memory(model()).require(DEVICE)
    with pytest.raises(InsufficientMemoryError):
        estimate_memory(failure_five(10**9)).require(DEVICE)
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    monkeypatch.setattr(_devices, "_CGROUP", tmp_path)
    assert _devices.memory(torch.device("cpu")).free == 3500


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "lion"}, {"tokens": -1}, {"shards": 0}, {"model": "gpt2"}, {"model": nn.ReLU(), "tokens": 1}],
)
def test_bad_arguments(options):
    with pytest.raises(InputError):
        estimate_memory(**{"model": model()} | options)


def command(line, *more):
    return CliRunner().invoke(main, [*line.split(), *map(str, more)])


def test_memory_from_a_toolkits_numbers():
    assert "14.7 GiB" in command("memory --vocab 500000 --width 512 --layers 3 --ema").output
    refused = command("memory --vocab 2000000000 --width 512 --layers 3 --device cpu")
    assert refused.exit_code == 1
    assert "Training needs at least" in refused.output
    for line in ("memory", "memory --vocab 5 --width 4", "memory --model x --tied", "memory --vocab 0"):
        assert command(line).exit_code == 2


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_memory_from_a_config(kind, tmp_path):
    cls = getattr(transformers, kind)
    real = cls(cls.config_class(vocab_size=90, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    real.config.save_pretrained(tmp_path)
    found = json.loads(command("memory --json --tokens 10 --model", tmp_path).stdout)
    assert (found["parameters"], found["parts"]["logits"]) == (real.num_parameters(), 10 * 90 * 4)


def test_a_bad_config_gives_one_line_of_plain_text(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "\\u001b[2Jx"}')
    result = CliRunner().invoke(main, ["memory", "--model", str(tmp_path)], color=True)
    assert result.exit_code == 1
    assert result.output.splitlines()[-1].startswith("Error: Cannot build")
    assert "\x1b" not in result.output


@pytest.mark.slow
def test_doctor_as_a_user_runs_it():
    findings = json.loads(run_python("-m", "safeops", "doctor", "--json", TRITON_INTERPRET="0"))
    assert findings["ok"]
    assert findings["versions"]["transformers"] == transformers.__version__
    choice = findings["backends"][str(DEVICE)]["loss"]
    assert choice["backend"] == "kernel" if DEVICE.type == "cuda" else choice["passed_over"]["kernel"]


@pytest.mark.slow
def test_doctor_runs_each_kernel_and_notices_a_wrong_one(launches, monkeypatch):
    result = command("doctor")
    assert result.exit_code == 0, result.output
    assert {"_gather_rows", "_gather_qkv", "_rotate", "_softmax_tile"} <= set(launches)

    from safeops_kernels import _launch

    launch = _launch.launch
    monkeypatch.setattr(
        _launch, "launch", lambda kernel, *a, **k: kernel.fn.__name__ == "_rotate" or launch(kernel, *a, **k)
    )
    result = command("doctor")
    assert result.exit_code == 1
    assert {line.split()[1] for line in result.output.splitlines() if "failed" in line} == {"rotary"}


def statuses():
    return {check["name"]: check for check in json.loads(command("doctor --json").stdout)["checks"]}


@pytest.mark.simulated
def test_doctor_notices_a_kernel_that_is_wrong_only_in_half_precision(monkeypatch):
    from safeops_kernels import _launch

    launch = _launch.launch

    def without_bfloat16_rotation(kernel, programs, device, first, *args, **constants):
        if (kernel.fn.__name__, first.dtype) != ("_rotate", torch.bfloat16):
            launch(kernel, programs, device, first, *args, **constants)

    monkeypatch.setattr(_launch, "launch", without_bfloat16_rotation)
    checks = statuses()
    assert {name: check["status"] for name, check in checks.items() if check["status"] != "passed"} == {
        "rotary kernel in bfloat16 on cuda:0": "failed",
        "rotary kernel in bfloat16 on cuda:1": "failed",
    }
    assert {"GATv2 kernel in float16 on cuda:1", "varlen attention in bfloat16 on cuda:0"} <= checks.keys()


@pytest.mark.simulated
def test_doctor_says_why_it_skips_bfloat16_on_a_t4_with_an_old_triton(monkeypatch):
    monkeypatch.setattr(backends, "_triton_version", lambda: TorchVersion("3.2.0"))
    with simcuda.capability(7, 5):
        result = command("doctor")
    assert result.exit_code == 0, result.output
    for finding in (
        "skipped  rotary kernel in bfloat16 on cuda:0: bfloat16 on a GPU before Ampere needs Triton 3.3",
        "passed   rotary kernel in float16 on cuda:0",
        "passed   row gather and pad kernel in bfloat16 on cuda:0",
        "passed   sdpa attention in float16 on cuda:0",
        "rope in bfloat16       reference",
        "not varlen: it needs an Ampere or newer GPU",
    ):
        assert finding in result.output


@pytest.mark.simulated
@pytest.mark.usefixtures("shared_card")
def test_doctor_reports_a_shared_card_and_a_faulty_link():
    assert "passed   copies between cuda:0 and cuda:1" in command("doctor").output
    with simcuda.faulty_link():
        result = command("doctor")
    assert result.exit_code == 1
    for finding in (
        "cuda:1  simulated GPU: 6.5 GiB of 16.0 GiB free; other processes hold 9.0 GiB (56%)",
        "failed   copies between cuda:0 and cuda:1: SafeOpsError: A test copy from cuda:0 to cuda:1",
    ):
        assert finding in result.output


@pytest.mark.simulated
def test_doctor_reports_a_full_card_and_goes_on():
    with simcuda.memory_limit(GIB), simcuda.memory_held_elsewhere(GIB, device=0):
        checks = statuses()
    assert "out of memory" in checks["loss kernel in float32 on cuda:0"]["detail"]
    assert checks["loss kernel in float32 on cuda:1"]["status"] == "passed"
