"""Every model type that holds a served base model among other parts gives each row what it gets alone, or refuses."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops import MaskError, UnsupportedError
from safeops.llama import patch_flash_attn, patch_info, unpatch
from safeops.llama.families.declared import MASK_READERS
from tests.llama import table
from tests.llama.models import Batch, additive, gradients
from tests.llama.test_images import GRIDS, IMAGE, image_inputs, with_images
from tests.llama.tiny import SETTINGS
from tests.llama.wrapped import AROUND_LLAMA, LANGUAGE_MODELS, WRAPPERS, found_wrappers, wrapper_model
from tests.support import DEVICE, assert_near, randn, tensor
from tests.versions import VERSION

pytestmark = pytest.mark.skipif(
    VERSION < table.VERSION, reason="docs/reference/models.md lists these for a later transformers"
)

SAMPLES = {"paligemma", "qwen2_audio", "smolvlm", "colpali"}
RECURRENT = {"lfm2_vl", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7"}
PLACEHOLDER = {
    **dict.fromkeys(("paligemma", "colpali", "pi0", "pi05", "cosmos3_omni", "vipllava", "blip-2"), IMAGE),
    "instructblip": IMAGE,
    "instructblipvideo": SETTINGS["video_token_id"],
    "qwen2_audio": SETTINGS["audio_token_id"],
}
"""The types that are given an image, a video or a sound here. The others get text alone."""


def each_of(names):
    marks = {name: () if name in SAMPLES else pytest.mark.slow for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in sorted(names)])


def models(name, text_type=None):
    stock = wrapper_model(name, text_type)
    return stock, patch_flash_attn(copy.deepcopy(stock))


def batch_for(name, grid):
    batch = with_images(GRIDS[grid] if isinstance(grid, str) else grid)
    batch.ids = batch.ids.masked_fill(batch.ids == IMAGE, PLACEHOLDER.get(name, 7))
    batch.ids = batch.ids if name == "cosmos3_omni" else batch.ids.masked_fill(batch.ids == IMAGE - 2, 8)
    batch.labels = batch.ids.masked_fill(~batch.real | (batch.ids > 50), -100)
    batch.media = randn(len(batch.documents), 384)
    return batch


def inputs_for(name, ids, mask, media):
    """`media` has a row for each document."""
    inputs, pixels = {"input_ids": ids, "attention_mask": mask}, media[:, :48].unflatten(1, (3, 4, 4))
    if name == "cosmos3_omni":
        return inputs | image_inputs(name, ids, media)
    if name == "qwen2_audio":
        sound = media[:, :64].unflatten(1, (4, 16))
        return inputs | {"input_features": sound, "feature_attention_mask": torch.ones_like(sound[:, 0]).long()}
    if name.startswith("instructblip"):
        inputs["qformer_input_ids"] = ids.new_ones(len(media), 2)
    if name in ("paligemma", "colpali"):  # The tokens up to the end of the image see each other.
        inputs["token_type_ids"] = ((ids == IMAGE).flip(1).cumsum(1).flip(1) == 0).long()
    if name.startswith("pi0"):
        actions = media[:, 100:196].unflatten(1, (3, 32))
        inputs |= {"noise": actions.flip(1), "actions": actions, "timestep": media[:, 0].sigmoid()}
        inputs |= {"pixel_attention_mask": torch.ones_like(media[:, :1]).bool()}
        inputs |= {"state": media[:, 200:232]} if name == "pi0" else {}
    has_frames = name in ("instructblipvideo", "pi0", "pi05")
    return inputs | ({"pixel_values": pixels[:, None] if has_frames else pixels} if name in PLACEHOLDER else {})


def together(name, batch, **changes):
    return inputs_for(name, batch.ids, batch.mask, batch.media) | changes


def each_alone(name, stock, batch):
    for (row, columns), media in zip(batch.documents, batch.media, strict=True):
        yield stock(**inputs_for(name, batch.ids[row, columns][None], batch.mask[row, columns][None], media[None]))


def assert_same_gradients(stock, expected, patched, actual):
    actual, expected = gradients(patched, actual), gradients(stock, expected)
    scale = max(grad.abs().max().item() for grad in expected.values() if grad is not None) / 100
    for key, grad in expected.items():
        if grad is not None:
            assert_near(actual[key], grad, name=key, scale=scale)


def assert_as_alone(name, stock, patched, batch, **changes):
    logits = [output.logits[0] for output in each_alone(name, stock, batch)]
    targets = torch.cat([batch.labels[row, columns[1:]] for row, columns in batch.documents])
    loss = F.cross_entropy(torch.cat([each[:-1] for each in logits]), targets)
    output = patched(**together(name, batch, labels=batch.labels, use_cache=False, **changes))
    assert_near(output.logits[batch.real], torch.cat(logits))
    assert not output.logits[~batch.real].any()
    assert_near(output.loss, loss)
    assert_same_gradients(stock, loss, patched, output.loss)


@pytest.mark.cpu_only
def test_every_type_that_holds_a_served_model_is_listed():
    assert found_wrappers() | set(AROUND_LLAMA) == set(WRAPPERS)


@each_of(LANGUAGE_MODELS)
def test_a_language_model_under_every_kind_of_mask(name):
    stock, patched = models(name)
    left, packed = batch_for(name, "left"), batch_for(name, "packed")
    assert_as_alone(name, stock, patched, batch_for(name, "right"))
    assert_as_alone(name, stock, patched, left)
    assert patch_info(patched).path == ("per_layer" if name in {*RECURRENT, "paligemma"} else "whole_stack")
    assert_as_alone(name, stock, patched, left, attention_mask=additive(left.mask))
    if name == "paligemma":
        with pytest.raises(MaskError, match="is additive"):
            patched(**together(name, left, attention_mask=additive(left.mask)))
    elif name in ("cosmos3_omni", "minicpmv4_7"):  # With no labels, nothing has spelt the mask anew for their mergers.
        given = (together(name, left, attention_mask=mask) for mask in (additive(left.mask), left.mask))
        assert_near(*(patched(**inputs).logits for inputs in given))
    for marks in ({"attention_mask": packed.segments}, packed.cu_seq_lens()):
        if name == "paligemma":
            with pytest.raises(UnsupportedError, match="packed documents"):
                patched(**together(name, packed, **marks))
        else:
            assert_as_alone(name, stock, patched, packed, **marks)


@each_of({*LANGUAGE_MODELS} - {"vibevoice"})  # It generates sound, by a loop that needs diffusers.
def test_generate_gives_what_stock_gives(name):
    (stock, patched), batch = models(name), batch_for(name, "left")
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= together(name, batch) | {"suppress_tokens": list(range(51, IMAGE + 1))}
    assert_near(*(torch.stack(model.generate(**options).logits) for model in (patched, stock)))


@each_of(PLACEHOLDER.keys() & set(LANGUAGE_MODELS))
def test_the_trainer_counts_the_labels_that_the_loss_has(name, tmp_path):
    pytest.importorskip("accelerate")
    patched, batch = models(name)[1], batch_for(name, "left")
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=DEVICE.type == "cpu")
    trainer = transformers.Trainer(patched, arguments)
    trainer.model_accepts_loss_kwargs = True
    _, count = trainer.get_batch_samples(iter([together(name, batch, labels=batch.labels)]), 1, DEVICE)
    assert count.flatten()[0] == (batch.labels != -100).sum() - len(batch.documents)


@pytest.mark.parametrize("text_type", ["gemma", "gemma2"])
def test_paligemma_with_a_prefix_that_sees_itself(text_type):
    (stock, patched), batch = models("paligemma", text_type), batch_for("paligemma", "left")
    assert_as_alone("paligemma", stock, patched, batch)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= together("paligemma", batch) | {"suppress_tokens": [IMAGE]}
    assert_near(*(torch.stack(model.generate(**options).logits) for model in (patched, stock)))


def test_a_model_that_reads_the_mask_is_checked_after_pickling_and_not_after_unpatching():
    (stock, patched), batch = models("paligemma"), batch_for("paligemma", "packed")
    inputs, stored = together("paligemma", batch, position_ids=batch.positions + 1), pickle.dumps(patched)
    unpatch(patched)
    loaded = pickle.loads(stored)
    with pytest.raises(UnsupportedError, match="PaliGemmaModel takes each row for one"):
        loaded.model.forward(**inputs)
    assert_near(patched(**inputs).logits, stock(**inputs).logits)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_each_model_that_is_declared_to_read_the_mask_exists():
    for holder in MASK_READERS:
        assert any(type(module) is holder.cls for module in wrapper_model(holder.folder).modules()), holder


@each_of(["colpali", "colqwen2"])
@pytest.mark.parametrize("grid", ["left", "right"])
def test_a_retriever_that_normalises_before_it_masks(name, grid):
    (stock, patched), batch, query = models(name), batch_for(name, grid), randn(128)
    for model in (stock, patched):
        torch.nn.init.zeros_(model.embedding_proj_layer.bias)  # As transformers initialises it.
    expected = torch.cat([output.embeddings[0] for output in each_alone(name, stock, batch)])
    actual = patched(**together(name, batch)).embeddings
    assert_near(actual[batch.real], expected)
    assert not actual[~batch.real].any()
    assert_same_gradients(stock, (expected @ query).sum(), patched, (actual @ query).sum())
    with pytest.raises(MaskError, match="is additive"):
        patched(**together(name, batch, attention_mask=additive(batch.mask)))


@each_of(["pi0", "pi05"])
@pytest.mark.parametrize("grid", ["left", "right"])
def test_a_second_model_that_attends_to_the_cache_of_the_first(name, grid):
    (stock, patched), batch = models(name), batch_for(name, grid)
    expected, actual = list(each_alone(name, stock, batch)), patched(**together(name, batch))
    assert_near(actual.logits, torch.cat([output.logits for output in expected]))
    assert_same_gradients(stock, sum(output.loss.mean() for output in expected) / 2, patched, actual.loss.mean())


@each_of(["shieldgemma2"])
def test_a_classifier_that_reads_the_last_column(name):
    (stock, patched), batch = models(name), batch_for(name, "left")
    expected = torch.cat([output.logits for output in each_alone(name, stock, batch)])
    assert_near(patched(**together(name, batch)).logits, expected)
    with pytest.raises(MaskError, match="Row 1 ends in padding"):
        patched(**together(name, batch_for(name, "right")))


@each_of(["jev"])
def test_a_head_that_scores_the_options_of_one_row(name):
    (stock, patched), ids = models(name), Batch([[1] * 12]).ids
    inputs = {"marks": tensor([[5, 12]]), "num_options": tensor([[2, 2]]), "question_type_ids": tensor([[0, 0]])}
    assert_near(patched(ids, **inputs).logits, stock(ids, **inputs).logits)
