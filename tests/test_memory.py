import copy
import gc
import json

import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn

from safeops import InputError, InsufficientMemoryError, UnsupportedError
from safeops.cli import main
from safeops.diagnostics import _devices, _models, estimate_memory
from tests.support import DEVICE, GIB, command
from tools import simcuda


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


def test_the_floor_counts_no_memory_that_is_never_taken():
    table, whole = nn.Embedding(100, 8, sparse=True), torch.ones(50)
    for name, buffer in {"whole": whole, "part": whole[:9], "spread": torch.ones(1).expand(1000)}.items():
        table.register_buffer(name, buffer)
    parts = estimate_memory(table, optimizer="sgd").parts
    assert (parts["gradients"], parts["buffers"]) == (0, allocated(table.buffers()))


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
    assert sharded.total_bytes == (report.total_bytes - report.parts["gradients"]) // 8 + 4096 * 500_000 * 4


def test_each_saving_is_what_that_change_saves(monkeypatch):
    monkeypatch.setattr(_devices, "gpus", lambda: [0, 1])

    def total(module, **changes):
        return estimate_memory(module, **{"ema": True, "tokens": 4096} | changes).total_bytes

    changed = {
        "a subword": total(failure_five(50_000)),
        "tied": total(failure_five(tied=True)),
        "sharding": total(failure_five(), shards=2),
        "the tiled": total(failure_five(), tokens=0),
        "an 8-bit": total(failure_five(), optimizer="adam8bit"),
    }
    savings = estimate_memory(failure_five(), ema=True, tokens=4096).savings
    assert len(savings) == 5
    for start, after in changed.items():
        assert next(size for name, size in savings.items() if name.startswith(start)) == total(failure_five()) - after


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


@pytest.mark.simulated
@pytest.mark.parametrize("batch", [None, torch.ones(2, 256)], ids=["floor", "peak"])
def test_require_in_a_job_that_is_training_already(batch):
    gc.collect()
    before = torch.cuda.memory_allocated()
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))).cuda()
    optimizer, average = torch.optim.AdamW(layers.parameters()), torch.optim.swa_utils.AveragedModel(layers)
    report = estimate_memory(layers, batch=batch, optimizer="adamw", ema=True)
    for action in (lambda: layers(torch.ones(2, 256).cuda()).sum().backward(), optimizer.step, optimizer.zero_grad):
        action()
        with simcuda.memory_limit(before + int(1.02 * report.total_bytes)):
            report.require("cuda:0")
    with simcuda.memory_limit(before + int(0.98 * report.total_bytes)), pytest.raises(InsufficientMemoryError):
        report.require("cuda:0")
    del average


@pytest.mark.simulated
def test_another_models_optimizer_is_not_taken_for_this_ones():
    other, layer = (nn.Linear(256, 256, device="cuda") for _ in range(2))
    optimizer = torch.optim.Adam(other.parameters())
    other.weight.sum().backward()
    optimizer.step()
    report = estimate_memory(layer)
    gc.collect()
    limit = simcuda.memory_limit(torch.cuda.memory_allocated() + 2 * report.parts["weights"])
    with limit, pytest.raises(InsufficientMemoryError):
        report.require("cuda:0")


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
    [
        *({"optimizer": "lion"}, {"tokens": -1}, {"shards": 0}, {"model": "gpt2"}, {"model": nn.ReLU(), "tokens": 1}),
        *({"lora_rank": 0}, {"lora_targets": ["1"]}, {"lora_rank": 4, "lora_targets": ["q_proj"]}),
        *({"quantize": "2bit"}, {"model": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "quantize": "4bit"}),
    ],
)
def test_bad_arguments(options):
    with pytest.raises(InputError):
        estimate_memory(**{"model": model()} | options)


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


def test_the_command_counts_the_dtype_that_from_pretrained_loads(tmp_path):
    config = transformers.GPT2Config(vocab_size=90, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for flags, size in (("", loaded.dtype.itemsize), ("--dtype float32", 4)):
        found = json.loads(command(f"memory --json {flags} --model", tmp_path).stdout)
        assert found["parts"]["weights"] == size * loaded.num_parameters()


def test_a_bad_config_gives_one_line_of_plain_text(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "\\u001b[2Jx"}')
    result = CliRunner().invoke(main, ["memory", "--model", str(tmp_path)], color=True)
    assert result.exit_code == 1
    assert result.output.splitlines()[-1].startswith("Error: Cannot build")
    assert "\x1b" not in result.output
