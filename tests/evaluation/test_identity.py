"""A folder is not resumed once anything that decides its numbers has changed, wherever that is kept."""

import functools
import json

import pytest
import torch
import transformers
from torch import nn

from safeops import InputError
from safeops.evaluation import evaluate
from safeops.llama import patch_flash_attn
from tests.evaluation.models import build, sentences, tokenizer
from tests.support import DEVICE


def run(folder, model, **options):
    return evaluate(model, tokenizer(), sentences(3), max_new_tokens=3, output_dir=folder, progress=False, **options)


class Shift(nn.Module):
    def __init__(self, how, size):
        super().__init__()
        shift = torch.full((32,), float(size), device=DEVICE)
        if how == "buffer":
            self.register_buffer("shift", shift, persistent=False)
        else:
            self.shift = {"tensor": shift, "list": [shift], "number": size}[how]

    def forward(self, x):
        return x + (self.shift[0] if isinstance(self.shift, list) else self.shift)


def with_shift(how):
    return lambda model, size: setattr(model.model, "norm", nn.Sequential(model.model.norm, Shift(how, size)))


def quantise(model, size):
    model.lm_head.weight.data.mul_(size)
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def steer(model, size):
    if size > 1:
        model.model.norm.register_forward_hook(lambda module, args, out: out.add_(size))


def steer_input(model, size):
    model.lm_head.register_forward_pre_hook(lambda module, args: args[0] + size)


def steer_steps(model, size):
    model.model.norm.register_forward_hook(lambda module, args, out: out + size * (out.shape[1] == 1))


def swap_tokens(path):
    def change(model, size):
        def hook(module, args, kwargs):
            if args:
                return (args[0].clamp(max=size), *args[1:]), kwargs
            return args, kwargs | {"input_ids": kwargs["input_ids"].clamp(max=size)}

        model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)

    return change


def scale_forward(model, size):
    stock = model.model.norm.forward
    model.model.norm.forward = functools.wraps(stock)(lambda x: stock(x) * size)


def stretch_positions(model, size):
    for name, buffer in model.named_buffers():
        if name.endswith(("inv_freq", "cos_cached")):
            buffer.div_(size)


def activate(model, size):
    model.model.layers[1].mlp.act_fn = nn.ReLU() if size > 1 else nn.Tanh()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        pytest.param(quantise, "weights outside", marks=pytest.mark.cpu_only),
        *((with_shift(how), "weights outside") for how in ("buffer", "tensor", "list")),
        (with_shift("number"), r"module attributes \(model.norm.\*.shift"),
        (lambda model, size: setattr(model.model.norm, "variance_epsilon", size), "variance_epsilon"),
        (stretch_positions, "inv_freq"),
        (activate, "act_fn.class"),
        (steer, "hooks"),
        (steer_input, "hooks"),
        (steer_steps, "hooks"),
        *((swap_tokens(path), "hooks") for path in ("", "model", "model.embed_tokens")),
        (scale_forward, "forward methods"),
    ],
)
def test_a_change_outside_the_parameters(tmp_path, change, message):
    def model(size):
        change(built := build("llama"), size)
        return built

    first = model(1)
    result = run(tmp_path, first)
    with pytest.raises(InputError, match=message):
        run(tmp_path, model(2))
    assert run(tmp_path, model(1)) == run(tmp_path, first) == result


@pytest.mark.parametrize(
    "how", ["encoder's hook", "wrapper", "partial", "torch's function", "another's method", "on the class", "child"]
)
def test_what_only_one_run_has(tmp_path, monkeypatch, how):
    model = build("t5")
    norm = model.encoder.final_layer_norm
    result, stock = run(tmp_path / "plain", model), type(norm).forward
    forwards = {
        "wrapper": functools.wraps(stock)(lambda x: -stock(norm, x)),
        "partial": functools.partial(torch.mul, 2),
        "torch's function": torch.tanh,
        "another's method": model.decoder.final_layer_norm.forward,
    }
    if how == "encoder's hook":
        swap_tokens("encoder")(model, 5)
    elif how == "on the class":
        monkeypatch.setattr(type(norm), "forward", functools.wraps(stock)(lambda self, x: -stock(self, x)))
    elif how == "child":
        model.encoder.dropout = nn.Sequential(nn.Tanh())
    else:
        norm.forward = forwards[how]
    with pytest.raises(InputError, match=r"made with other (hooks|forward methods|module attributes)"):
        run(tmp_path / "plain", model)
    assert run(tmp_path / "changed", model) == run(tmp_path / "changed", model)
    monkeypatch.undo()
    with pytest.raises(InputError, match="made with other"):
        run(tmp_path / "changed", build("t5"))
    assert run(tmp_path / "plain", build("t5")) == result


def test_a_subclass_counts_with_its_forward_and_may_be_patched(tmp_path):
    def model(size):
        class Scaled(transformers.LlamaForCausalLM):
            def forward(self, input_ids=None, **kwargs):
                return super().forward(input_ids.clamp(max=size), **kwargs)

        built = build("llama")
        built.__class__ = Scaled
        return built

    result = run(tmp_path, model(5))
    with pytest.raises(InputError, match="other forward methods"):
        run(tmp_path, model(6))
    assert run(tmp_path, patch_flash_attn(model(5))) == result


def test_the_precision_in_force_around_the_call(tmp_path):
    model, precision = build("llama"), torch.get_float32_matmul_precision()
    result = run(tmp_path, model)
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.raises(InputError, match=r"precision \(autocast"):
        run(tmp_path, model)
    try:
        torch.set_float32_matmul_precision("medium")
        with pytest.raises(InputError, match="float32 matmuls"):
            run(tmp_path, model)
    finally:
        torch.set_float32_matmul_precision(precision)
    assert run(tmp_path, model) == result


def test_what_changes_no_number_may_change(tmp_path):
    result, model, seen = run(tmp_path, build("llama")), build("llama").train(), []
    model.model.norm.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    model.register_forward_pre_hook(lambda module, args: args)
    model.model.norm.forward = torch.no_grad()(model.model.norm.forward)
    assert run(tmp_path, model) == run(tmp_path, patch_flash_attn(build("llama"))) == result
    assert (len(seen), model.training) == (2, True)
    assert json.loads((tmp_path / "run.json").read_text())["forwards"] == {}  # Nothing of one transformers release.
    if DEVICE.type == "cuda":
        assert run(tmp_path, build("llama").cpu()) == result


def test_what_an_older_folder_lacks_is_not_compared(tmp_path):
    result, model = run(tmp_path, build("llama")), build("llama")
    record = json.loads((tmp_path / "run.json").read_text())
    for name in ("other_weights", "attributes", "hooks", "forwards", "precision", "noise"):
        del record[name]
    (tmp_path / "run.json").write_text(json.dumps(record))
    steer(model, 2)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert run(tmp_path, model) == result
