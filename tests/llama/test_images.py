"""Vision-language models, given images."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops import MaskError, PositionError, UnsupportedError
from safeops._core.calls import parameter_names
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import VOCABULARY, Batch, additive, gradients
from tests.llama.tiny import served_types, tiny_model
from tests.support import assert_near, host_syncs, randn, tensor
from tests.versions import VERSION

IMAGE, START = VOCABULARY - 1, VOCABULARY - 3
QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
QWEN_VL = getattr(transformers, "Qwen2_5_VLForConditionalGeneration", None)
TAKES_TYPES = QWEN_VL is not None and "mm_token_type_ids" in parameter_names(QWEN_VL.forward)
GRIDS = {
    "right": [[1] * 16, [1] * 9 + [0] * 7],
    "left": [[1] * 16, [0] * 7 + [1] * 9],
    "packed": [[1] * 14 + [2] * 9 + [0], [0] * 12 + [1] * 12],
}


def models(name, **options):
    if name not in served_types():
        pytest.skip("not served on this transformers")
    stock = tiny_model(name).eval()
    patched = patch_flash_attn(copy.deepcopy(stock), **options)
    patched.training = True
    return stock, patched


def with_images(grid):
    """Each document gets an image of four tokens."""
    batch = Batch(grid)
    batch.ids = batch.ids.clamp(max=50)
    for row, columns in batch.documents:
        batch.ids[row, columns[1]], batch.ids[row, columns[2:6]] = START, IMAGE
    batch.labels = batch.ids.masked_fill(~batch.real | (batch.ids == IMAGE), -100)
    return batch


def image_inputs(name, ids, pixels):
    types = (ids == IMAGE).long()
    if name == "gemma3":
        return {"pixel_values": pixels[:, :48].unflatten(1, (3, 4, 4)), "token_type_ids": types}
    sizes = {"image_grid_thw": tensor([[1, 4, 4]] * len(pixels)), "pixel_values": pixels.view(-1, 24)}
    return {**sizes, "mm_token_type_ids": types} if TAKES_TYPES else sizes


def each_alone(name, stock, batch, pixels):
    logits, total, count = [], 0, 0
    for (row, columns), image in zip(batch.documents, pixels, strict=True):
        ids, labels = batch.ids[row, columns][None], batch.labels[row, columns[1:]]
        # With no mask, some releases take an image's repeated ids for documents.
        inputs = {"attention_mask": torch.ones_like(ids), **image_inputs(name, ids, image[None])}
        logits.append(stock(input_ids=ids, **inputs, use_cache=False).logits[0])
        total = total + F.cross_entropy(logits[-1][:-1], labels, reduction="sum")
        count += int((labels != -100).sum())
    return torch.cat(logits), total / count


@pytest.mark.parametrize("how", ["whole", "cache", "fused"])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", ["gemma3", *QWENS])
def test_each_document_is_as_if_alone(name, grid, how):
    (stock, patched), batch = models(name, fused_loss=how == "fused"), with_images(GRIDS[grid])
    pixels = randn(len(batch.documents), 384)
    logits, loss = each_alone(name, stock, batch, pixels)
    inputs = {**batch.inputs(), "attention_mask": batch.segments, **image_inputs(name, batch.ids, pixels)}
    if name == "qwen3_5" and grid == "packed" and VERSION < (5, 13):
        with pytest.raises(UnsupportedError, match="recurrent layers"):
            patched(**inputs, use_cache=how == "cache")
        return
    output = patched(**inputs, use_cache=how == "cache")
    is_whole = how != "cache" and name not in ("gemma3", "qwen3_5")
    assert (patch_info(patched).path == "whole_stack", patch_info(patched).fused_loss) == (is_whole, how == "fused")
    assert_near(output.loss, loss)
    if how != "fused":
        assert_near(output.logits[batch.real], logits)
    actual = gradients(patched, output.loss)
    for key, grad in gradients(stock, loss).items():
        if grad is not None:
            assert_near(actual[key], grad, name=key, scale=1e-2)


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_an_additive_mask_places_images_as_the_mask_that_it_means(name):
    (stock, patched), batch, pixels = models(name), with_images(GRIDS["left"]), randn(2, 384)
    output = patched(input_ids=batch.ids, attention_mask=additive(batch.mask), **image_inputs(name, batch.ids, pixels))
    assert_near(output.logits[batch.real], each_alone(name, stock, batch, pixels)[0])
    with pytest.raises(MaskError, match="one entry for each token"):
        patched(input_ids=batch.ids, attention_mask=batch.mask[:, 1:], **image_inputs(name, batch.ids, pixels))


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_generate(name):
    (stock, patched), batch, pixels = models(name), with_images(GRIDS["left"]), randn(2, 384)
    options = {"max_new_tokens": 4, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    options |= {"attention_mask": batch.mask, **image_inputs(name, batch.ids, pixels), "suppress_tokens": [IMAGE]}
    actual, expected = (torch.stack(model.eval().generate(batch.ids, **options).scores) for model in (patched, stock))
    assert_near(actual[..., :IMAGE], expected[..., :IMAGE])


def three_axes(stock, batch, name):
    """Each document's own ids, which fall and repeat inside its image."""
    axes = batch.ids.new_zeros(3, *batch.ids.shape)
    for row, columns in batch.documents:
        ids = batch.ids[row, columns][None]
        inputs = image_inputs(name, ids, randn(1, 384))
        axes[:, row, columns] = stock.model.get_rope_index(
            ids, **{k: v for k, v in inputs.items() if "pixel" not in k}
        )[0][:, 0]
    return axes


@pytest.mark.parametrize("text_axis", [False, True])
def test_ids_on_three_axes_mark_documents_and_are_checked(text_axis):
    (stock, patched), batch, pixels = models("qwen2_5_vl"), with_images(GRIDS["packed"]), randn(3, 384)
    axes = three_axes(stock, batch, "qwen2_5_vl")
    axes = torch.cat((batch.positions[None], axes)) if text_axis else axes
    inputs = {**batch.inputs(), **image_inputs("qwen2_5_vl", batch.ids, pixels), "use_cache": False}
    assert_near(patched(**inputs, position_ids=axes).loss, each_alone("qwen2_5_vl", stock, batch, pixels)[1])
    with pytest.raises(PositionError, match="3 ids for each token"):
        patched(**inputs, position_ids=axes[:2])
    axes[-1, 0, 3] = -5
    with pytest.raises(PositionError, match="has -5"):
        patched(**inputs, position_ids=axes)


def test_text_alone_is_unpadded_though_the_model_could_take_images():
    patched, batch = models("gemma3")[1], Batch(GRIDS["left"])
    inputs = {"input_ids": batch.ids.clamp(max=50), "attention_mask": batch.mask, "use_cache": False}
    with host_syncs() as syncs:
        patched(**inputs)
    assert (patch_info(patched).path, len(syncs)) == (
        "whole_stack",
        2,
    )  # It embeds its ids itself, and they are checked then.
    patched(**inputs, token_type_ids=torch.zeros_like(batch.ids))
    assert patch_info(patched).path == "whole_stack"


def test_an_image_that_the_mask_hides_stays_hidden():
    (stock, patched), batch, pixels = models("qwen3_vl"), with_images(GRIDS["right"]), randn(2, 384)
    mask, positions = batch.mask.masked_fill(batch.ids == IMAGE, 0), three_axes(stock, batch, "qwen3_vl")
    inputs = {"attention_mask": mask, "position_ids": positions, **image_inputs("qwen3_vl", batch.ids, pixels)}
    assert_near(*(model(batch.ids, **inputs, use_cache=False).logits[mask.bool()] for model in (patched, stock)))


def test_embeddings_after_a_call_with_images():
    (stock, patched), batch = models("qwen2_5_vl"), with_images(GRIDS["left"])
    patched(**batch.inputs(), **image_inputs("qwen2_5_vl", batch.ids, randn(2, 384)))
    inputs = {"inputs_embeds": randn(2, 16, 32), "attention_mask": batch.mask}
    assert_near(patched(**inputs).logits[batch.real], stock(**inputs).logits[batch.real])


@pytest.mark.parametrize(("attention", "path"), [("vision", "per_layer"), (None, "whole_stack")])
def test_gemma4_needs_its_own_masks_only_where_image_tokens_see_each_other(attention, path):
    if "gemma4" not in served_types():
        pytest.skip("not served on this transformers")
    stock, batch = tiny_model("gemma4", use_bidirectional_attention=attention).eval(), with_images(GRIDS["packed"])
    patched, ids, types = patch_flash_attn(copy.deepcopy(stock)), batch.ids.clamp(max=50), (batch.ids == IMAGE).long()
    logits = patched(input_ids=ids, attention_mask=batch.segments, mm_token_type_ids=types, use_cache=False).logits
    assert patch_info(patched).path == path
    for row, columns in batch.documents:
        own = stock(input_ids=ids[row, columns][None], mm_token_type_ids=types[row, columns][None])
        assert_near(logits[row, columns], own.logits[0])
