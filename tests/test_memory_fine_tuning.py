"""LoRA, quantized weights, master weights and 8-bit optimizers, against what the real libraries allocate."""

import json

import pytest
import torch
import transformers

from safeops import InputError, InsufficientMemoryError, UnsupportedError
from safeops.diagnostics import _devices, estimate_memory
from tests.support import command, run_ranks
from tests.test_memory import allocated

pytestmark = pytest.mark.cpu_only

BITSANDBYTES = {
    "4bit": {"load_in_4bit": True},
    "4bit_double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


def small(family="llama"):
    sizes = {"vocab_size": 100, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).bfloat16()
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=192)).bfloat16()


def large():
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128_256, num_hidden_layers=4))


def tensors_in(value):
    """With those that bitsandbytes hangs on a weight."""
    if isinstance(value, torch.Tensor):
        yield value
    if isinstance(value, torch.Tensor) or type(value).__name__ == "QuantState":
        for own in vars(value).values():
            yield from tensors_in(own)


def after_a_step(model, optimizer):
    weights = allocated(own for parameter in model.parameters() for own in tensors_in(parameter))
    ids = torch.arange(4)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    # Left out: step counts, and two tables of 256 numbers that all the weights share.
    state = [x for own in optimizer.state.values() for key, x in own.items() if key not in ("step", "qmap1", "qmap2")]
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    return {"weights": weights, "gradients": allocated(gradients), "optimizer state": allocated(state)}


def assert_parts(report, expected):
    assert {name: report.parts[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", "all-linear"), ("llama", ["q_proj"]), ("gpt2", "all-linear")]
)
def test_lora(family, targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=family == "gpt2")
    real = peft.get_peft_model(small(family), config)
    expected = after_a_step(real, torch.optim.Adam(real.parameters()))
    assert_parts(estimate_memory(real), expected)
    assert_parts(estimate_memory(small(family), lora_rank=4, lora_targets=targets), expected)
    with pytest.raises(InputError, match="already"):
        estimate_memory(real, lora_rank=4)


@pytest.mark.parametrize("quantize", BITSANDBYTES)
def test_lora_on_quantized_weights(quantize, tmp_path, monkeypatch):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    small().save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **BITSANDBYTES[quantize])
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")
    base.config.save_pretrained(tmp_path / "quantized")
    assert estimate_memory(base).parameters == small().num_parameters()
    real = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    expected = after_a_step(real, torch.optim.Adam([own for own in real.parameters() if own.requires_grad]))
    assert_parts(report := estimate_memory(real), expected)
    for arguments in ([tmp_path, "--quantize", quantize], [tmp_path / "quantized"]):
        parts = json.loads(command("memory --json --dtype bfloat16 --lora-rank 4 --model", *arguments).stdout)["parts"]
        assert expected.items() <= parts.items()

    def require(free):
        monkeypatch.setattr(_devices, "memory", lambda device: _devices.Memory(name="", total=0, free=free, others=0))
        report.require("cpu")

    require(expected["optimizer state"])  # All else is there already.
    with pytest.raises(InsufficientMemoryError):
        require(expected["optimizer state"] - 1)


def test_4_bit_weights_stored_as_bfloat16_for_fsdp():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(128, 70, bias=False, quant_storage=torch.bfloat16)
    before = estimate_memory(layer)
    assert before == estimate_memory(layer.to("cpu"))
    assert (before.parameters, before.total_bytes) == (128 * 70, allocated(tensors_in(layer.weight)))


def test_torchao_weights():
    quantization, layer = pytest.importorskip("torchao.quantization"), torch.nn.Linear(128, 70, bias=False)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    report = estimate_memory(layer)
    assert report.parameters == 128 * 70
    assert report.total_bytes == allocated(list(tensors_in(layer.weight))[1:]) < 128 * 70 * 1.2
    with pytest.raises(UnsupportedError, match="weight is a trainable"):
        estimate_memory(layer.requires_grad_())


@pytest.mark.filterwarnings("ignore")  # They are deprecated.
def test_layers_that_keep_their_weights_outside_parameters():
    layers = pytest.importorskip("torch.ao.nn.quantized.dynamic")
    with pytest.raises(UnsupportedError, match="cannot be counted"):
        estimate_memory(torch.nn.Sequential(layers.Linear(8, 8)))


def test_an_8_bit_optimizer():
    optimizers, real = pytest.importorskip("bitsandbytes").optim, small()
    expected = after_a_step(real, optimizers.AdamW8bit(real.parameters()))
    assert_parts(estimate_memory(real, optimizer="AdamW8bit"), expected)


def test_the_trainers_8_bit_optimizer(tmp_path):
    pytest.importorskip("bitsandbytes")
    real, args = small(), transformers.TrainingArguments(tmp_path, optim="adamw_8bit", report_to=[])
    trainer = transformers.Trainer(real, args)
    trainer.create_optimizer()
    assert_parts(estimate_memory(real, optimizer=args.optim), after_a_step(real, trainer.optimizer))


def test_master_weights_are_for_half_precision_weights_that_are_trained():
    half = estimate_memory(small(), master_weights=True)
    assert half.total_bytes - half.parts["buffers"] == 16 * half.parameters
    assert estimate_memory(small().float(), master_weights=True).parts["master weights"] == 0
    assert estimate_memory(small(), master_weights=True, lora_rank=4).parts["master weights"] == 0


@pytest.mark.slow
def test_master_weights_as_deepspeed_shards_them(tmp_path):
    pytest.importorskip("deepspeed")
    parts = estimate_memory(small(), master_weights=True, shards=2).parts
    for output in run_ranks("tests.stacks.master_weights_worker", 2, tmp_path):
        assert json.loads(output.splitlines()[-1]).items() <= parts.items()


def advice(monkeypatch, gpus=1, **options):
    monkeypatch.setattr(_devices, "gpus", lambda: range(gpus))
    return {name.split(",")[0][:13]: size for name, size in estimate_memory(large(), **options).savings.items()}


def test_a_pretrained_model_keeps_its_vocabulary(monkeypatch):
    def saved(**changes):
        return estimate_memory(large()).total_bytes - estimate_memory(large(), **changes).total_bytes

    assert advice(monkeypatch) == {
        "QLoRA: LoRA o": saved(lora_rank=16, quantize="4bit_double"),
        "LoRA of rank ": saved(lora_rank=16),
        "an 8-bit opti": saved(optimizer="adamw_8bit"),
    }
    assert set(advice(monkeypatch, pretrained=False)) == {"a subword voc", "tied tables: ", "an 8-bit opti"}


def test_no_advice_that_is_taken_already_or_needs_absent_gpus(monkeypatch):
    assert set(advice(monkeypatch, lora_rank=8)) == {"frozen layers", "frozen weight"}
    assert set(advice(monkeypatch, lora_rank=8, quantize="4bit_double")) == {"frozen weight"}
    assert "sharding over" in advice(monkeypatch, gpus=4, shards=2)
    for options in ({"gpus": 0}, {"gpus": 2, "shards": 2}, {"gpus": 2, "lora_rank": 8, "quantize": "8bit"}):
        assert "sharding over" not in advice(monkeypatch, **options)


def test_the_command_on_a_pretrained_config(tmp_path):
    config = large().config
    config.save_pretrained(tmp_path)
    assert "subword" not in command("memory --model", tmp_path).stdout
    assert "subword" in command("memory --from-scratch --model", tmp_path).stdout
    assert "Choose from q_proj" in command("memory --lora-rank 8 --lora-targets q_proj,v --model", tmp_path).stderr
    config.quantization_config = {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    config.save_pretrained(tmp_path)
    assert "such as model.layers.1.mlp" in command("memory --lora-rank 8 --model", tmp_path).stderr
    config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained(tmp_path)
    assert "quantized with gptq" in command("memory --lora-rank 8 --model", tmp_path).stderr
    assert command("memory --quantize none --model", tmp_path).exit_code == 0


def test_a_layer_is_linear_by_its_type_and_not_by_its_name():
    namesake = type("Conv1D", (torch.nn.Conv1d,), {})(4, 4, 3)
    derived = type("Projection", (transformers.pytorch_utils.Conv1D,), {})(8, 4)
    report = estimate_memory(torch.nn.Sequential(namesake, derived), lora_rank=2)
    assert report.parts["gradients"] == 4 * 2 * (8 + 4)
