"""Putting the patch on, taking it off, and carrying it around."""

import copy
import functools
import json
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM, LlamaModel
from transformers.models.llama.modeling_llama import LlamaAttention

from safeops import InputError, UnsupportedError, _hf
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.llama.models import (
    LEFT,
    PACKED,
    RIGHT,
    Batch,
    Multimodal,
    OwnLoopForCausalLM,
    alone,
    assert_as_alone,
    build,
    config,
    gradients,
    modern,
    pair,
)
from tests.support import DEVICE, assert_near, randn, run_python
from tests.versions import since


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def test_twice_is_harmless_and_unpatch_restores_stock():
    (stock, patched), batch = pair(), Batch(LEFT)
    once = hooks(patched)
    assert patch_flash_attn(patched) is patched
    assert hooks(patched) == once
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
    unpatch(patched)
    assert not patch_info(patched).patched
    assert torch.equal(patched(**batch.inputs()).loss, stock(**batch.inputs()).loss)
    assert [(type(m), vars(m).keys()) for m in patched.modules()] == [
        (type(m), vars(m).keys()) for m in stock.modules()
    ]
    assert hooks(patched) == 0


def test_a_model_that_shares_the_config_is_untouched():
    one, batch = build(), Batch(LEFT)
    other = LlamaForCausalLM(one.config).to(DEVICE)
    before = other(**batch.inputs()).logits
    patch_flash_attn(one)(**batch.inputs())
    assert torch.equal(other(**batch.inputs()).logits, before)
    assert one.config is other.config


def test_checkpoints_stay_stock(tmp_path):
    for name, model in zip(("stock", "patched"), pair(), strict=True):
        model.save_pretrained(tmp_path / name, safe_serialization=True)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "stock" / file).read_bytes() == (tmp_path / "patched" / file).read_bytes()


def test_a_deep_copy_is_patched_and_independent():
    (stock, patched), batch = pair(), Batch(PACKED)
    patched(**batch.inputs())
    twin = copy.deepcopy(patched)
    unpatch(patched)
    assert_as_alone(stock, twin, batch, twin(batch.ids, batch.segments, labels=batch.labels))
    unpatch(twin)
    assert hooks(twin) == 0


@pytest.mark.slow
def test_pickle_into_a_fresh_process(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    (stock, patched), batch = pair(), Batch(PACKED)
    inputs = batch.inputs() | {"attention_mask": batch.segments}
    patched(**inputs)
    (tmp_path / "job").write_bytes(pickle.dumps(([pickle.dumps(patched), cloudpickle.dumps(patched)], inputs)))
    program = (
        "import pickle, sys; models, inputs = pickle.load(open(sys.argv[1], 'rb'));"
        "print([pickle.loads(model)(**inputs).loss.item() for model in models])"
    )
    losses = json.loads(run_python("-c", program, tmp_path / "job"))
    assert losses == pytest.approx([alone(stock, batch)[1].item()] * 2, rel=1e-5)


def test_threads_do_not_share_a_batch():
    (stock, patched), batches = pair(), [Batch(grid) for grid in (LEFT, RIGHT, PACKED)]
    with ThreadPoolExecutor(3) as pool:
        losses = pool.map(lambda b: patched(b.ids, b.segments, labels=b.labels).loss.item(), batches * 10)
        assert list(losses) == pytest.approx([alone(stock, b)[1].item() for b in batches] * 10, rel=1e-5)


def test_a_wrapper_with_two_models():
    stock, batch = build(), Batch(LEFT)
    both = patch_flash_attn(torch.nn.ModuleDict({"policy": build(), "reference": build()}))
    for model in both.values():
        assert_as_alone(stock, model, batch, model(**batch.inputs()))


@pytest.mark.real_dtypes
def test_the_back_end_is_logged_once_and_reported(caplog):
    with caplog.at_level(logging.INFO, "safeops"):
        patched = pair()[1]
        assert (patch_info(patched).backend, patch_info(patched).path) == ("sdpa", None)
        patched(**Batch(LEFT).inputs())
        patched.eval()(**Batch(LEFT).inputs(), use_cache=True)
    assert sum("back end: sdpa" in record.message for record in caplog.records) == 1
    info = patch_info(patched)
    assert (info.path, list(info.passed_over)) == ("per_layer", ["flash_attn", "varlen"])
    assert "use_cache=False" in info.reason


@pytest.fixture
def patch_everything():
    assert patch_flash_attn() is None
    yield
    unpatch()


@pytest.mark.parametrize("cls", [LlamaForCausalLM, OwnLoopForCausalLM])
def test_without_a_model_it_patches_those_built_afterwards(cls, request, tmp_path):
    stock, batch = build(cls), Batch(PACKED)
    stock.save_pretrained(tmp_path)
    request.getfixturevalue("patch_everything")
    for model in (build(cls), cls.from_pretrained(tmp_path).to(DEVICE)):
        assert_as_alone(stock, model, batch, model(batch.ids, batch.segments, labels=batch.labels))
        unpatch(model)
        assert_near(model(**Batch(RIGHT).inputs()).loss, stock(**Batch(RIGHT).inputs()).loss)
    assert patch_info(build(LlamaModel)).patched
    assert not patch_info(stock).patched
    unpatch()
    assert not patch_info(build(cls)).patched


@pytest.mark.parametrize("own_loop", [False, True])
def test_a_llava_style_model_trains_as_stock_does(own_loop):
    stock, batch = build(Multimodal), Batch(RIGHT)
    if own_loop:
        stock.model.reentrant = True
    else:
        stock.model = build(LlamaModel)
    patched = patch_flash_attn(copy.deepcopy(stock))
    batch.ids[:, 1] = -200
    inputs = {**batch.inputs(), "images": randn(2, 5, 32)}
    actual = gradients(patched, patched(**inputs).loss)
    for name, expected in gradients(stock, stock(**inputs).loss).items():
        assert_near(actual[name], expected, name=name)
    assert patch_info(patched).path == ("per_layer" if own_loop else "whole_stack")


@since(4, 53)
def test_a_model_with_only_the_attention_name_is_right():
    unpatch(pair()[1])  # Registers the name, which stays.
    stock, named = build().eval(), build(attn_implementation="safeops").eval()
    for grid in (LEFT, RIGHT, PACKED):
        batch = Batch(grid)
        logits = named(batch.ids, batch.mask, batch.positions, use_cache=False).logits
        assert_near(logits[batch.real], alone(stock, batch)[0][batch.real])
    for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
        inputs = {
            "input_ids": Batch(LEFT).ids,
            "attention_mask": Batch(LEFT).mask,
            "max_new_tokens": 5,
            **options,
        }
        assert torch.equal(named.generate(**inputs), stock.generate(**inputs))


def test_layers_added_after_patching_are_served():
    (stock, patched), batch = pair(), Batch(PACKED)
    patched.model.layers[1] = copy.deepcopy(stock.model.layers[1])
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


def foreign(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))


@pytest.mark.parametrize("where", ["class", "instance", pytest.param("registry", marks=modern)])
def test_someone_elses_attention_patch(where, monkeypatch):
    model = build()
    last = model.model.layers[-1].self_attn
    if where == "class":
        monkeypatch.setattr(LlamaAttention, "forward", foreign(LlamaAttention.forward))
        with pytest.raises(UnsupportedError):
            patch_flash_attn()
    elif where == "instance":
        last.forward = foreign(last.forward)
    else:
        functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        monkeypatch.setitem(getattr(functions, "_global_mapping", functions), "ring", lambda *args: None)
        model.config._attn_implementation = "ring"
    with pytest.raises(UnsupportedError):
        patch_flash_attn(model)
    assert hooks(model) == 0
    assert model.model.layers[0].self_attn.config is model.config


def test_someone_elses_patch_applied_later(monkeypatch):
    patched = pair()[1]
    monkeypatch.setattr(LlamaAttention, "forward", foreign(LlamaAttention.forward))
    with pytest.raises(UnsupportedError, match="other attention patch"):
        patched(**Batch(RIGHT).inputs())


@pytest.mark.real_dtypes
def test_what_cannot_be_served(monkeypatch):
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))
    for model in (gpt2, "a name"):
        with pytest.raises(UnsupportedError, match="family that the patch serves"):
            patch_flash_attn(model)
    model = LlamaModel(config())
    for options in ({"backend": "fast"}, {"on_invalid_position": "ignore"}):
        with pytest.raises(InputError):
            patch_flash_attn(model, **options)
    with pytest.raises(UnsupportedError, match="varlen"):
        patch_flash_attn(build(), backend="varlen")(**Batch(RIGHT).inputs())  # Never in float32.
    monkeypatch.setattr(_hf, "VERSION", (4, 30))
    with pytest.raises(UnsupportedError, match=r"from transformers 4\.31"):
        patch_flash_attn(model)
    assert hooks(model) == 0
