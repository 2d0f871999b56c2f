"""Every family, and the heads and wrappers around them."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops import InputError, MaskError
from safeops.llama import patch_flash_attn, patch_info, unpatch
from safeops.llama.internal import patch_new_models
from tests.llama.models import (
    LEFT,
    PACKED,
    PATHS,
    RIGHT,
    UNCOMPILED,
    VOCABULARY,
    Batch,
    alone,
    assert_as_alone,
    build,
    causal_lm,
    config,
    gradients,
    modern,
    pair,
)
from tests.support import DEVICE, assert_near, host_syncs, randn
from tests.versions import VERSION

pytestmark = modern

# Before 4.53 stock's eager attention gives every layer the window, whatever the config says.
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": int(VERSION >= (4, 53))}
FAMILIES = {
    "Mistral": {"sliding_window": 3},
    "Qwen2": WINDOWS,
    "Qwen3": WINDOWS,
    "Gemma2": {
        "sliding_window": 3,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 3,
    },
    "Phi3": {"sliding_window": 4, "partial_rotary_factor": 0.5, "bos_token_id": 1},
}
if VERSION < (4, 50):  # Stock's eager Qwen2 has no window there, and its Phi-3 rotates whole heads.
    FAMILIES["Qwen2"] = {}
    del FAMILIES["Phi3"]["partial_rotary_factor"]
LONG = [[1] * 7 + [2] * 2, [0] * 3 + [1] * 6, [1, 2, 2, 2, 2, 2, 0, 0, 0]]
families = pytest.mark.parametrize("family", FAMILIES)


def models(family, head="ForCausalLM", **changes):
    causal_lm(family)  # Skips what this transformers lacks.
    return pair(getattr(transformers, family + head), **FAMILIES.get(family, {}), **changes)


@families
@pytest.mark.parametrize("path", PATHS)
def test_each_document_is_as_if_alone(family, path):
    (stock, patched), batch = models(family), Batch(LONG)
    with host_syncs() as syncs:
        out = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path])
    assert_as_alone(stock, patched, batch, out)
    assert (patch_info(patched).path, len(syncs)) == (path, 1)


@families
def test_the_kernels_and_checkpointing(family, kernels_by_default):
    (stock, patched), batch = models(family), Batch(PACKED)
    patched.gradient_checkpointing_enable()
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))
    assert "_rotate" in kernels_by_default


@families
def test_the_fused_loss(family):
    (stock, patched), batch = models(family), Batch(LONG)
    loss = patch_flash_attn(patched, fused_loss=True)(batch.ids, batch.segments, labels=batch.labels).loss
    assert patch_info(patched).fused_loss
    assert_near(loss, expected := alone(stock, batch)[1])
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name)


def scores(model, batch, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(batch.ids, attention_mask=batch.mask, **options).scores)


@families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("grid", [LEFT, [[1, 1], [0, 1]], [[1] * 5]], ids=["left", "short", "one"])
def test_generate(family, cache, grid):
    stock, patched = models(family)
    options = {"cache_implementation": "static", **UNCOMPILED} if cache == "static" else {}
    assert_near(scores(patched, Batch(grid), **options), scores(stock, Batch(grid), use_cache=False))


@pytest.mark.parametrize("cache", [{}, {"use_cache": False}], ids=str)
def test_phi3_switches_its_scaling_for_each_row_as_if_alone(cache):
    scaling = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    stock, patched = pair(causal_lm("Phi3"), original_max_position_embeddings=7, rope_scaling=scaling)
    batch = Batch([[1] * 8, [0] * 2 + [1] * 6, [0] * 3 + [1] * 5, [0] * 6 + [1] * 2])
    actual = scores(patched, batch, **cache)
    for row, columns in batch.documents:
        alone_batch = Batch([[1] * len(columns)])
        alone_batch.ids = batch.ids[row, columns][None]
        assert_near(actual[:, row], scores(copy.deepcopy(stock), alone_batch, use_cache=False)[:, 0])


@families
def test_ids_are_checked(family):
    patched, batch = models(family)[1], Batch(LEFT)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        patched(batch.ids + VOCABULARY, batch.mask)
    with pytest.raises(InputError, match="resize_token_embeddings"):
        patched.get_input_embeddings()(batch.ids + VOCABULARY)


@pytest.mark.parametrize("family", ["Llama", *FAMILIES])
@pytest.mark.parametrize("grid", [LEFT, RIGHT])
def test_classifiers(family, grid):
    batch = Batch(grid)
    for head, labels in (("ForSequenceClassification", batch.ids[:, 3] % 2), ("ForTokenClassification", batch.ids % 2)):
        stock, patched = (model.eval() for model in models(family, head))
        each = [stock(batch.ids[row, columns][None]).logits for row, columns in batch.documents]
        logits = torch.cat([own.flatten(0, -2) for own in each])
        by_token = labels.ndim == 2
        loss = F.cross_entropy(logits, labels[batch.real] if by_token else labels)
        out = patched(batch.ids, batch.mask, labels=labels.masked_fill(~batch.real, -100) if by_token else labels)
        assert_near(out.logits[batch.real] if by_token else out.logits, logits)
        actual = gradients(patched, out.loss)
        for name, grad in gradients(stock, loss).items():
            assert_near(actual[name], grad, name=name)


IMAGE = VOCABULARY - 1


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes)
    torch.manual_seed(0)
    settings = transformers.LlavaConfig(vision_config=vision, text_config=config(), image_token_index=IMAGE)
    return transformers.LlavaForConditionalGeneration(settings).to(DEVICE)


@pytest.mark.parametrize("how", ["model", "no argument"])
@pytest.mark.parametrize("grid", [LEFT, RIGHT])
def test_llava_trains_as_if_alone_and_its_tower_is_untouched(how, grid, request):
    stock, batch, images = llava(), Batch(grid), randn(2, 3, 4, 4)
    if how == "no argument":
        request.addfinalizer(unpatch)
        patch_flash_attn()
    patched = patch_flash_attn(llava()) if how == "model" else llava()
    total = 0
    for row, columns in batch.documents:
        batch.ids[row, columns[1]], batch.labels[row, columns[1]] = IMAGE, -100
        own = stock(batch.ids[row, columns][None], images[row][None], labels=batch.labels[row, columns][None])
        total = total + own.loss * (len(columns) - 2) / 5
    loss = patched(**batch.inputs(), pixel_values=images).loss
    assert patch_info(patched).path == "whole_stack"
    assert_near(loss, total)
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, total).items():
        if grad is not None:
            assert_near(actual[name], grad, name=name, scale=1e-3)
    tower, stock_tower = (getattr(model, "model", model).vision_tower for model in (patched, stock))
    assert not any("_safeops" in vars(module) or module._forward_pre_hooks for module in tower.modules())
    assert tower.config._attn_implementation == stock_tower.config._attn_implementation


def test_llava_generates_and_refuses_right_padding():
    stock, images = llava(), randn(2, 3, 4, 4)
    patched, left, right = patch_flash_attn(copy.deepcopy(stock)), Batch(LEFT), Batch(RIGHT)
    left.ids[:, 4] = right.ids[:, 1] = IMAGE
    assert_near(scores(patched, left, pixel_values=images), scores(stock, left, pixel_values=images))
    with pytest.raises(MaskError, match="padding_side"):
        scores(patched, right, pixel_values=images)


def test_without_a_model_every_served_family_is_patched(request):
    request.addfinalizer(unpatch)
    patch_flash_attn()
    assert patch_info(build(causal_lm("Qwen2"))).patched
    assert not patch_info(gpt2()).patched


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))


def test_each_class_of_whole_model_is_reported_once(request):
    request.addfinalizer(unpatch)
    reports = []
    patch_new_models(lambda *report: reports.append(report))
    built = [build(), build(), gpt2(), llava()]
    assert [patch_info(model).patched for model in built] == [True, True, False, True]
    assert [(name, why is None) for name, why in reports] == [
        ("LlamaForCausalLM", True),
        ("GPT2LMHeadModel", False),
        ("LlavaForConditionalGeneration", True),
    ]


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize(("label", "advice"), [(2, "num_labels=3"), (-1, "skip with -100")])
def test_a_classifiers_labels_are_checked_in_the_one_sync(head, label, advice):
    patched, batch = models("Qwen2", head)[1], Batch(LEFT)
    labels = batch.ids % 2 if "Token" in head else batch.ids[:, 3] % 2
    with host_syncs() as syncs:
        patched(batch.ids, batch.mask, labels=labels)
    assert len(syncs) == 1
    labels[1] = label
    with pytest.raises(InputError, match=f"(?s)labels has {label} at .*2 classes.*{advice}"):
        patched(batch.ids, batch.mask, labels=labels)


def test_a_regressions_labels_are_not_classes():
    stock, patched = (model.eval() for model in models("Qwen2", "ForSequenceClassification", num_labels=1))
    batch, labels = Batch(RIGHT), randn(2) * 100
    assert_near(*(model(batch.ids, batch.mask, labels=labels).loss for model in (patched, stock)))
