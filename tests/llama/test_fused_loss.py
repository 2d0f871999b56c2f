import warnings

import pytest
import torch
import torch.nn.functional as F

from safeops import UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import (
    LEFT,
    PACKED,
    PATHS,
    VOCABULARY,
    Batch,
    alone,
    assert_as_alone,
    build,
    gradients,
    modern,
    projected_rows,
)
from tests.support import assert_near, host_syncs, tensor


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("grid", [LEFT, PACKED, [[1] * 4], [[0] * 4]])
@pytest.mark.parametrize("tied", [False, True])
def test_same_loss_and_gradients_with_no_logits(path, grid, tied):
    stock, batch = build(tie_word_embeddings=tied), Batch(grid)
    patched = patch_flash_attn(build(tie_word_embeddings=tied), fused_loss=True)
    with host_syncs() as syncs, projected_rows() as rows:
        loss = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path]).loss
    assert (rows[-1], len(syncs), patch_info(patched).fused_loss) == (0, 1, True)
    expected = alone(stock, batch)[1]
    assert_near(loss, expected)
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name)


@modern
def test_num_items_in_batch_and_a_tuple_output():
    patched, batch = patch_flash_attn(build(), fused_loss=True), Batch(LEFT)
    loss, logits, _ = patched(**batch.inputs(), num_items_in_batch=tensor(21), return_dict=False)
    assert_near(loss, alone(build(), batch)[1] / 3)
    assert "fused_loss" in repr(logits)


@pytest.mark.parametrize(
    "use",
    [lambda x: x[:, :-1], lambda x: x.shape, lambda x: x / 2, lambda x: F.softmax(x, -1), lambda x: torch.argmax(x)],
)
def test_using_the_logits_names_the_option(use):
    logits = patch_flash_attn(build(), fused_loss=True)(**Batch(LEFT).inputs()).logits
    with pytest.raises(UnsupportedError, match="fused_loss=True"):
        use(logits)


@pytest.mark.parametrize("why", ["eval", "subclass", "wrapped", "hook"])
def test_the_unfused_path(why):
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    models, batch = (build(), build()), Batch(LEFT)
    for model in models:
        if why == "eval":
            model.eval()
        elif why == "subclass":
            model.lm_head.__class__ = Scaled
        elif why == "hook":
            model.lm_head.register_forward_hook(lambda _, args, out: 2 * out)
    stock, patched = models[0], patch_flash_attn(models[1], fused_loss=True)
    if why == "wrapped":
        for model in models:
            model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The patched model skips")
        patched(**batch.inputs())
        assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
    reason = patch_info(patched).passed_over["fused_loss"]
    assert [reason in str(warning.message) for warning in caught] == ([] if why == "eval" else [True])


def test_without_labels_there_are_logits():
    patched, batch = patch_flash_attn(build(), fused_loss=True), Batch(LEFT)
    patched(**batch.inputs())
    with pytest.warns(UserWarning, match="needs labels"):
        assert patched(batch.ids, batch.mask).logits.shape == (2, 6, VOCABULARY)


def test_it_stays_fused_after_the_vocabulary_is_resized():
    patched = patch_flash_attn(build(), fused_loss=True)
    patched.resize_token_embeddings(70)
    patched(**Batch(LEFT).inputs())
    assert patch_info(patched).fused_loss
