"""`torch.func` over the operations and over a patched model, against plain autograd on plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jvp, vmap

from safeops import InputError, PositionError, UnsupportedError
from safeops.attention import varlen_attention
from safeops.llama import patch_flash_attn
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb
from tests.llama.models import LEFT, PACKED, RIGHT, VOCABULARY, Batch, build, modern
from tests.support import assert_near, randn, tensor

pytestmark = pytest.mark.cpu_only


def assert_transforms(function, x):
    """`function` gives a scalar. Its plain backward is what other tests prove."""

    def plain(x):
        return torch.autograd.grad(function(x := x.detach().requires_grad_()), x)[0]

    tangent, samples = torch.randn_like(x), torch.stack((x, 0.5 * x))
    assert_near(grad(function)(x), plain(x), 1e-4)
    assert_near(jvp(function, (x,), (tangent,))[1], (plain(x) * tangent).sum(), 1e-4)
    assert_near(vmap(grad(function))(samples), torch.stack(list(map(plain, samples))), 1e-4)


@pytest.mark.parametrize("options", [{}, {"window": 2}, {"softcap": 2.0}, {"sinks": True}, {"causal": False}], ids=str)
@pytest.mark.parametrize("offsets", [[0, 3, 8], [0, 4, 8], [0, 600]], ids=["ragged", "even", "in blocks"])
def test_attention(options, offsets):
    layout = SequenceLayout.from_cu_seqlens(tensor(offsets))
    options = {"sinks": randn(4)} if "sinks" in options else options
    attend = lambda x: varlen_attention(x, x[:, :2].cos(), x[:, 2:], layout, **options).square().mean()  # noqa: E731
    assert_transforms(attend, randn(offsets[-1], 4, 8))


def test_unpadding_and_rotation():
    mask, rope = tensor([[1, 1, 1], [0, 1, 1]]), RotaryEmbedding(8)

    def function(x):
        layout = SequenceLayout.from_mask(mask)
        q, _ = apply_rotary_pos_emb(x, x, *rope(x, mask.cumsum(1)), unsqueeze_dim=2)
        return layout.pad(layout.unpad(q).sin()).square().sum()

    assert_transforms(function, randn(2, 3, 2, 8))


def test_mapped_position_ids_are_checked_in_every_sample():
    rope, x, ids = RotaryEmbedding(8), randn(1, 3, 8), tensor([[[0, 1, 2]], [[4, 5, 6]]])
    assert_near(vmap(lambda ids: rope(x, ids)[0])(ids)[1], rope(x, ids[1])[0])
    with pytest.raises(PositionError):
        vmap(lambda ids: rope(x, ids)[0])(4 - ids)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none"}, {"softcap": 2.0}, {"label_smoothing": 0.1, "weight": True}], ids=str
)
def test_the_loss(options):
    weight, target = randn(11, 4), tensor([1, -100, 10])
    options = options | {"weight": randn(11).abs()} if "weight" in options else options
    assert_transforms(lambda x: linear_cross_entropy(x, weight, target, **options).sum(), randn(3, 4))


def test_mapped_targets():
    x, weight, targets = randn(3, 4), randn(11, 4), tensor([[1, -100, 10], [2, 3, 4], [-100] * 3])
    losses = vmap(lambda target: linear_cross_entropy(x, weight, target))
    assert_near(losses(targets), torch.stack([F.cross_entropy(x @ weight.T, y) for y in targets]).nan_to_num())
    with pytest.raises(InputError, match="target has 11"):
        losses(targets.masked_fill(targets == 4, 11))


NAME = "model.layers.0.self_attn.k_proj.weight"


def loss_function(model):
    def loss(weight, ids, mask, labels):
        return functional_call(model, {NAME: weight}, (ids, mask), {"labels": labels, "use_cache": False}).loss

    return loss, model.get_parameter(NAME).detach()


@modern
@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("grid", [RIGHT, LEFT, PACKED])
def test_a_patched_model(grid, fused_loss):
    batch, (loss, weight) = Batch(grid), loss_function(patch_flash_attn(build(), fused_loss=fused_loss))
    assert_transforms(lambda weight: loss(weight, batch.ids, batch.segments, batch.labels), weight)


@modern
@pytest.mark.parametrize("grid", [RIGHT, LEFT])
def test_a_gradient_for_each_sample(grid):
    batch, (loss, weight) = Batch(grid), loss_function(patch_flash_attn(build()))
    found = vmap(grad(loss), (None, 0, 0, 0))(weight, *(x[:, None] for x in batch.inputs().values()))
    for row, columns in batch.documents:
        ids = batch.ids[row, columns][None]
        assert_near(found[row], grad(loss_function(build())[0])(weight, ids, None, ids), 1e-4)


@modern
def test_every_sample_is_checked():
    batch, (loss, weight) = Batch(PACKED), loss_function(patch_flash_attn(build()))
    mapped = vmap(loss, (None, 0, 0, 0))
    with pytest.raises(UnsupportedError, match="no packed documents"):
        mapped(weight, batch.ids[:, None], batch.segments[:, None], batch.labels[:, None])
    batch.ids[1, 2] = VOCABULARY
    with pytest.raises(InputError, match=f"input_ids has {VOCABULARY}"):
        mapped(weight, batch.ids[:, None], batch.mask[:, None], batch.labels[:, None])
