"""The peak that `estimate_memory` traces for a batch, against the allocator's."""

import functools
import gc
import json
import random
import sys
import threading

import pytest
import torch
import transformers
from torch import nn

from benchmarks.real_peak import allocator_peak, real_peak
from safeops import InputError, UnsupportedError
from safeops.cli._memory_plan import Plan, _largest, _peaks_with_changes
from safeops.diagnostics import _devices, estimate_memory
from safeops.llama import patch_flash_attn, patch_info
from tests.support import DEVICE, GIB, command
from tests.versions import VERSION, since
from tools import simcuda

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.5", reason="tracing needs torch 2.5 or later"),
    pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.*deprecated"),
]

WORDS = 2000
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def _no_simulated_kernels():
    """Their results decide no size."""
    if simcuda.is_active():
        with simcuda.skip_kernels():
            yield
    else:
        yield


def llama(*traits):
    config = transformers.LlamaConfig(
        **SIZES, intermediate_size=176, num_key_value_heads=2, tie_word_embeddings="tied" in traits
    )
    model = transformers.LlamaForCausalLM(config)
    if "bfloat16" in traits:
        model.bfloat16()
    if "checkpointing" in traits:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in traits})
    if "lora" in traits:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return patch_flash_attn(model, fused_loss="fused" in traits) if {"patched", "fused"} & set(traits) else model


def text(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(WORDS, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def on_meta(build):
    with torch.device("meta"):
        return build()


def assert_predicted(build, batch, **options):
    options = {"optimizer": "adamw"} | options
    real = real_peak(build, batch, DEVICE, **options)
    for model in (on_meta(build), build().to(DEVICE)):
        assert estimate_memory(model, batch=batch, device=DEVICE, **options).peak_bytes == pytest.approx(real, rel=0.05)


@pytest.mark.real_dtypes
@pytest.mark.parametrize(
    "case",
    [
        *("plain", "short", "padded", "bfloat16", "autocast", "accumulation", "lora", "checkpointing"),
        *("checkpointing reentrant padded", "autocast checkpointing short", "tied sgd short", "adafactor short"),
        *("adamw_fused short", "patched padded", "patched padded bfloat16", "fused", "fused autocast sgd"),
        *("fused padded autocast lora checkpointing"),
        # On a CPU, oneDNN's workspace for a bfloat16 product is a fifth of so small a peak.
        pytest.param("fused tied bfloat16 sgd short", marks=pytest.mark.simulated),
    ],
)
def test_the_peak_of_a_llama(case):
    traits = case.split()
    assert_predicted(
        functools.partial(llama, *traits),
        text(4, 4) if "short" in traits else text(50 if "padded" in traits else 128, 128),
        autocast=torch.bfloat16 if "autocast" in traits else None,
        accumulation="accumulation" in traits,
        optimizer=next((name for name in traits if name in ("sgd", "adafactor", "adamw_fused")), "adamw"),
    )


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", {"intermediate_size": 128}),
        ("T5ForConditionalGeneration", {"d_ff": 128, "d_kv": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
        pytest.param("MixtralForCausalLM", {"intermediate_size": 64, "num_key_value_heads": 2}, marks=since(5, 0)),
    ],
    ids=["gpt2", "bert", "t5", "mixtral"],
)
def test_the_peak_of_other_families(name, settings, autocast):
    kind = getattr(transformers, name)
    assert_predicted(lambda: kind(kind.config_class(**SIZES, **settings)), text(40, 96), autocast=autocast)


class Selecting(nn.Module):
    """Its shapes depend on the values of its batch."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, 1000)

    def forward(self, x, chosen):
        x = self.layer(x[:, : int(chosen.sum(1).max())])
        return self.head(x[chosen[:, : x.shape[1]]]).unsqueeze_(0).softmax(-1).square()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["float32", "autocast"])
def test_the_peak_of_a_plain_module_that_reads_its_batch(autocast):
    batch = {"x": torch.randn(2, 300, 32), "chosen": text(60, 200, 300)["attention_mask"][:2].bool()}
    assert_predicted(Selecting, batch, autocast=autocast)


@pytest.mark.simulated
@pytest.mark.real_dtypes
@pytest.mark.parametrize("case", ["plain", "bfloat16", "fused bfloat16"])
def test_a_machine_with_no_gpu_predicts_a_gpus_peak(case, monkeypatch):
    build, batch = functools.partial(llama, *case.split()), text(128, 128) if case == "plain" else text(50, 128)
    with simcuda.capability(8, 0):
        real = real_peak(build, batch, DEVICE)
    monkeypatch.setattr(_devices, "gpus", list)
    assert estimate_memory(on_meta(build), batch=batch).peak_bytes == pytest.approx(real, rel=0.05)


def budgeted(budget):
    """Its layers hold most of the peak."""
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 8}, intermediate_size=176, use_cache=False)
    return patch_flash_attn(transformers.LlamaForCausalLM(config), activation_budget=budget)


def short_rows():
    ids = torch.randint(8, (4, 64))
    return {"input_ids": ids, "labels": ids}


@since(4, 53)
@pytest.mark.parametrize("budget", ["2.3MiB", "1MiB"], ids=["recomputed", "parts"])
def test_the_peak_under_an_activation_budget(budget):
    assert_predicted(functools.partial(budgeted, budget), short_rows())


@since(4, 53)
@pytest.mark.simulated
def test_an_automatic_budget_follows_the_planned_gpu():
    build, batch, room = functools.partial(budgeted, "auto"), short_rows(), 3 * 2**20
    gc.collect()
    with simcuda.memory_limit(torch.cuda.memory_allocated() + room):
        real = real_peak(build, batch, DEVICE)
    tight, roomy = (estimate_memory(on_meta(build), batch=batch, gpu_memory=size).peak_bytes for size in (room, None))
    assert tight == pytest.approx(real, rel=0.05)
    assert tight < room < roomy


def test_a_meta_model_is_traced_for_cuda_and_a_real_one_for_its_device():
    batch, real, meta = text(4, 4), llama(), on_meta(llama)
    cpu, cuda = (estimate_memory(meta, batch=batch, device=device) for device in ("cpu", "cuda"))
    assert cuda.parts["optimizer temporaries"] == cuda.parts["weights"] > cpu.parts["optimizer temporaries"]
    assert estimate_memory(meta, batch=batch).parts == cuda.parts
    assert estimate_memory(real, batch=batch).parts == cpu.parts
    assert estimate_memory(real, batch=batch, gpu_memory="24GiB").parts == cuda.parts


def test_the_parts_of_the_peak():
    model = on_meta(llama)
    report, floor = (estimate_memory(model, batch=batch, ema=True) for batch in (text(128, 128), None))
    assert report.peak_bytes == report.total_bytes == sum(report.parts.values())
    assert report.parts["logits"] == 3 * 256 * WORDS * 4
    for part in ("weights", "optimizer state", "moving average"):
        assert report.parts[part] == pytest.approx(floor.parts[part], rel=1e-3)
    accumulated = estimate_memory(model, batch=text(128, 128), accumulation=True)
    assert (report.parts["gradients"], accumulated.parts["gradients"]) == (0, floor.parts["gradients"])
    assert "reached in the backward" in str(report)
    assert "Left out: the CUDA context" in str(report)
    assert floor.peak_bytes is None


def test_an_8_bit_optimizer_has_the_state_of_the_floor_and_no_temporaries():
    report, floor = (estimate_memory(llama(), batch=batch, optimizer="adamw_8bit") for batch in (text(4), None))
    assert report.parts["optimizer state"] == floor.parts["optimizer state"]
    assert report.parts["optimizer temporaries"] == 0


@pytest.mark.parametrize("traits", [(), ("checkpointing", "fused")])
def test_planned_adapters_are_traced_as_real_ones(traits):
    batch, plain = text(50, 128), llama(*traits)
    real = estimate_memory(llama("lora", *traits), batch=batch)
    assert estimate_memory(plain, batch=batch, lora_rank=16).parts == pytest.approx(real.parts, rel=1e-3)
    assert all(parameter.requires_grad for parameter in plain.parameters())


def test_the_callers_state_is_honoured_and_left_as_it_was():
    model, batch = llama("fused").eval(), text(20, 32)
    before, random_state = model(**batch).loss, torch.get_rng_state()
    info, ids = patch_info(model), batch["input_ids"].clone()
    expected = estimate_memory(model, batch=batch, autocast=torch.bfloat16).parts
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert estimate_memory(model, batch=batch).parts == expected
        assert torch.is_autocast_enabled("cpu")
    assert (patch_info(model), model.training) == (info, False)
    assert all(type(x) is nn.Parameter and x.grad is None for x in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(batch["input_ids"], ids)
    assert model(**batch).loss == before


def test_a_constant_that_a_cache_kept_from_the_trace_still_works():
    ramp = functools.cache(lambda: torch.arange(4.0))
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda _, args: args[0] + ramp())
    estimate_memory(layer, batch=torch.ones(4))
    assert torch.equal(layer(torch.ones(4)), nn.functional.linear(torch.arange(1.0, 5), layer.weight, layer.bias))


def test_a_terabyte_is_traced_without_being_allocated():
    model = on_meta(lambda: nn.Sequential(nn.Embedding(10, 2**18), nn.Linear(2**18, 2**18)))
    with allocator_peak(torch.device("cpu")) as taken:
        report = estimate_memory(model, batch=torch.zeros(4, dtype=torch.long), loss=lambda out: out.mean())
    assert report.peak_bytes == pytest.approx(5 * 256 * GIB, rel=0.01)
    assert taken.bytes < 2**20


@pytest.mark.parametrize(("traits", "length"), [(("fused",), 2048), (("checkpointing",), 64), (("bfloat16",), 64)])
def test_the_floor_is_not_above_a_real_peak(traits, length):
    batch = text(*[length // 8] * 8)
    real = real_peak(functools.partial(llama, *traits), batch, DEVICE, optimizer="sgd")
    report = estimate_memory(llama(*traits), optimizer="sgd", tokens=length)
    assert report.total_bytes <= real
    assert (report.parts["logits"] == 0) == ("fused" in traits)


def test_gradients_and_logits_are_not_both_in_the_floor():
    def build():
        return nn.Sequential(nn.Embedding(300, 256), *(nn.Linear(256, 256) for _ in range(4)), nn.Linear(256, 300))

    report = estimate_memory(build(), optimizer="sgd", tokens=64)
    real = real_peak(build, {"input": torch.zeros(64, dtype=torch.long)}, DEVICE, optimizer="sgd")
    assert report.total_bytes == 2 * report.parts["weights"] <= real


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def with_lock():
    layer = nn.Linear(4, 4)
    layer.lock = threading.Lock()
    return layer


OUTSIDE = nn.Parameter(torch.ones(4))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Calling(lambda x: x[x > 0]), r"in 0 \(Calling\), it reads values that depend on the weights"),
        (lambda: Calling(lambda x: x if x.isinf().any() else -x), "depend on the weights"),
        (lambda: Calling(lambda x: x * len(x.tolist())), "depend on the weights"),
        (lambda: Calling(lambda x: x + x.data_ptr()), "a tensor's address"),
        (lambda: Calling(lambda x: x * OUTSIDE), "a trainable tensor from outside"),
        (lambda: nn.Linear(5, 5), r"in 0 \(Linear\), RuntimeError"),
        (lambda: nn.LSTM(4, 4), r"what 0 \(LSTM\) keeps"),
        (lambda: torch.compile(nn.Linear(4, 4), backend="eager"), "0 is compiled"),
        (with_lock, "pickle"),
    ],
)
def test_a_model_that_cannot_be_traced_is_refused_by_name(build, reason):
    with pytest.raises(UnsupportedError, match=f"^Sequential cannot be traced: .*{reason}"):
        estimate_memory(nn.Sequential(build()), batch=torch.ones(2, 4))
    assert OUTSIDE.grad is None
    assert type(torch.ones(1)) is torch.Tensor


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch": "hello"}, InputError, "batch is a str"),
        ({"batch": {"input_ids": torch.ones(1, 4).long()}}, InputError, "Add labels"),
        ({"loss": lambda output: output.logits}, InputError, "no scalar loss"),
        ({"loss": "sum"}, InputError, "loss is 'sum'"),
        ({"autocast": True}, InputError, "autocast is True"),
        ({"tokens": 4}, InputError, "only one of them"),
        ({"device": "gpu"}, InputError, "device is 'gpu'"),
        ({"gpu_memory": "24"}, InputError, "with its unit"),
        ({"gpu_memory": "24GiB", "device": "cpu"}, InputError, "gpu_memory is given"),
        ({"pretrained": False}, InputError, "for the floor's advice"),
        ({"device": "mps"}, UnsupportedError, "mps"),
        ({"shards": 2}, UnsupportedError, "sharding"),
        ({"master_weights": True}, UnsupportedError, "master weights"),
        ({"lora_rank": 4, "quantize": "4bit"}, UnsupportedError, "quantized"),
        ({"batch": None, "device": "cpu"}, InputError, "device applies only"),
        ({"batch": None, "accumulation": True}, InputError, "accumulation applies only"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        estimate_memory(on_meta(llama), **{"batch": text(4)} | options)


def test_an_older_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
    with pytest.raises(UnsupportedError, match=r"torch 2\.5"):
        estimate_memory(nn.Linear(4, 4), batch=torch.ones(4))


@pytest.fixture
def memory(tmp_path):
    llama().config.save_pretrained(tmp_path)
    return lambda flags: command(f"memory {flags} --model", tmp_path)


def parsed(result):
    assert result.exit_code == 0, (result.stderr, result.exception)
    return json.loads(result.stdout)


def test_the_command_traces_what_its_flags_say(memory):
    flags = "--checkpointing --fused-loss --autocast bfloat16 --accumulation --optimizer sgd"
    found = parsed(memory(f"--json --batch-size 2 --length 128 {flags}"))
    options = {"autocast": torch.bfloat16, "accumulation": True, "optimizer": "sgd", "device": "cuda"}
    default = "reentrant" if VERSION < (5,) else "not reentrant"
    expected = estimate_memory(llama("checkpointing", default, "fused"), batch=text(128, 128), **options)
    assert found["peak_bytes"] == pytest.approx(expected.peak_bytes, rel=0.005)


@pytest.mark.slow
def test_what_the_command_says_would_fit_does_and_no_more(memory, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)  # LoRA is then not among the changes.

    def peak(flags, rows=4, length=256):
        line = f"--json --batch-size {rows} --length {length} {flags}"
        return parsed(memory(line))["peak_bytes"]

    room, asked = 15 * 2**20, "--batch-size 4 --length 256 --gpu-memory 15MiB"
    found = parsed(memory(f"--json {asked}"))
    rows, length, both = found["largest_batch_size"], found["largest_length"], "--fused-loss --checkpointing"
    assert not found["fits"]
    assert peak("", rows=rows) <= room < peak("", rows=rows + 1)
    assert peak("", length=length) <= room < peak("", length=length + 64)
    assert found["changes"][both] == peak(both) <= room < found["changes"]["--fused-loss"]
    assert "It does not fit in 15.0 MiB" in memory(asked).stdout


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--batch-size 2", 2, "needs --model, --batch-size and --length"),
        ("--gpu-memory 24GiB", 2, "--gpu-memory is for the traced peak"),
        ("--checkpointing", 2, "--checkpointing is for the traced peak"),
        ("--batch-size 2 --length 8 --gpu-memory lots", 1, "--gpu-memory is 'lots'"),
        ("--batch-size 2 --length 8 --from-scratch", 1, "for the floor's advice"),
        ("--batch-size 2 --length 8 --shards 2", 1, "sharding"),
        ("--batch-size 2000000000 --length 2000000000", 1, "tokens"),
    ],
)
def test_bad_flags(memory, flags, code, words):
    result = memory(flags)
    assert result.exit_code == code
    assert words in result.stderr


def test_a_change_that_raises_the_peak_hides_no_combination_that_fits(monkeypatch):
    def peak(plan):
        return 100 - 30 * plan.fused_loss - 30 * plan.checkpointing + 20 * (plan.dtype == torch.bfloat16)

    monkeypatch.setattr(Plan, "peak", peak)
    switches = {"checkpointing": False, "patch": False, "fused_loss": False}
    plan = Plan(
        model="", batch_size=1, length=1, dtype=torch.float32, optimizer="sgd", lora_rank=4, others=(), **switches
    )
    assert _peaks_with_changes(plan, 50)["--fused-loss --checkpointing"] == 40


def test_the_search_for_the_largest_count():
    draw = random.Random(0)
    for _ in range(300):
        flat, base, slope, curve, room, most, start = (draw.randint(1, n) for n in (900, 900, 50, 3, 9000, 200, 300))

        def peak(count):
            return max(flat, base + slope * count + (curve - 1) * count**2)  # noqa: B023

        assert _largest(peak, room, start, most) == sum(peak(count) <= room for count in range(1, most + 1))
