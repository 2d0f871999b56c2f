import pytest
import torch
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.llama.modeling_llama import rotate_half

from safeops import InputError, PositionError
from safeops._core import backends
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb
from tests.support import DEVICE, assert_near, randn, tensor


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotary", [16, 6])
@pytest.mark.parametrize("form", ["heads first", "tokens first", "packed"])
def test_as_transformers_rotates(interleaved, rotary, form):
    tokens, axis = {"heads first": ((2, 5), 1), "tokens first": ((1, 5), 2), "packed": ((9,), 1)}[form]
    q, k = (randn(*tokens[:axis], heads, *tokens[axis:], 16, grad=True) for heads in (4, 2))
    cos, sin = randn(*tokens, rotary, grad=True), randn(*tokens, rotary, grad=True)
    partner = rotate_every_two if interleaved else rotate_half

    def theirs(x):
        turned = x[..., :rotary]
        swapped = partner(turned.reshape(1, 1, -1, rotary)).view_as(turned)
        return torch.cat((turned * cos.unsqueeze(axis) + swapped * sin.unsqueeze(axis), x[..., rotary:]), -1)

    results = [apply_rotary_pos_emb(q, k, cos, sin, axis, interleaved=interleaved), (theirs(q), theirs(k))]
    grads = [torch.randn_like(x) for x in results[0]]
    torch.testing.assert_close(*[(*out, *torch.autograd.grad(out, (q, k, cos, sin), grads)) for out in results])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("copy", [lambda x: x, lambda x: x.double(), lambda x: x[:, :3], lambda x: x[0]])
def test_angles_made_for_the_other_pairing_are_refused(interleaved, copy):
    q = randn(1, 2, 3, 8)
    cos, sin = map(copy, RotaryEmbedding(8, interleaved=interleaved)(q, tensor([[0, 1, 2]])))
    with pytest.raises(InputError, match=f"interleaved={interleaved}, but this call has"):
        apply_rotary_pos_emb(q, q, cos, sin, interleaved=not interleaved)
    rotated, _ = apply_rotary_pos_emb(q, q, cos, sin, interleaved=interleaved)
    assert_near(rotated.float().norm(dim=-1), q.norm(dim=-1))


def test_a_whole_head_is_refused_where_a_separate_part_rotates():
    config = {"model_type": "deepseek_v2", "qk_rope_head_dim": 8, "rope_theta": 1e4}
    rope, q = RotaryEmbedding.from_config(config), randn(1, 2, 3, 24)
    angles = rope(q, tensor([[0, 1, 2]]))
    with pytest.raises(InputError, match="q has 24 channels, but this model rotates a separate part of 8"):
        apply_rotary_pos_emb(q, q, *angles, interleaved=rope.interleaved)
    with pytest.raises(InputError, match="q has 24 channels"):
        torch.compile(lambda: apply_rotary_pos_emb(q, q, *angles, interleaved=rope.interleaved), backend="eager")()
    rotated, _ = apply_rotary_pos_emb(q[..., 16:], q[..., 16:], *angles, interleaved=rope.interleaved)
    assert_near(rotated.norm(dim=-1), q[..., 16:].norm(dim=-1))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("angles", ["given", "made", "cast"])
def test_a_compiled_call_refuses_the_other_pairing(interleaved, angles):
    rope, q, ids = RotaryEmbedding(8, interleaved=interleaved), randn(1, 2, 3, 8), tensor([[0, 1, 2]])
    given = rope(q, ids)

    def rotate(pairing):
        cos, sin = given if angles == "given" else rope(q, ids)
        cos, sin = (cos.double(), sin.double()) if angles == "cast" else (cos, sin)
        return apply_rotary_pos_emb(q, q, cos, sin, interleaved=pairing)[0]

    torch.compiler.reset()
    out = torch.compile(rotate, fullgraph=backends.HAS_CUSTOM_OPS, backend="aot_eager")(interleaved)
    assert_near(out, rotate(interleaved))
    with pytest.raises(InputError, match=f"interleaved={interleaved}, but this call has"):
        torch.compile(rotate, backend="aot_eager")(not interleaved)


@pytest.fixture
def table():
    q = randn(2, 4, 3, 8)
    return q, [x[0] for x in RotaryEmbedding(8)(q[:1, :1, :1], torch.arange(6, device=DEVICE)[None])]


@pytest.mark.parametrize("leading", [(), (1, 1)])
def test_the_table_form(table, leading):
    (q, angles), ids = table, tensor([[3, 4, 5], [0, 0, 1]], torch.uint8)
    expected = apply_rotary_pos_emb(q, q, *RotaryEmbedding(8)(q, ids), ids)[0]
    assert_near(apply_rotary_pos_emb(q, q, *(x.view(*leading, 6, 8) for x in angles), ids)[0], expected)


def test_a_plain_lookup_wraps_and_overruns_where_ours_refuses(table):
    q, (cos, sin) = table
    assert torch.equal(cos.cpu()[torch.tensor([-1])], cos.cpu()[5:])
    with pytest.raises(IndexError):
        cos.cpu()[torch.tensor([6])]
    for ids in ([[-1, 0, 1]], [[4, 5, 6]]):
        with pytest.raises(PositionError, match="below 6, the length of the cos/sin table"):
            apply_rotary_pos_emb(q, q, cos, sin, tensor(ids))
    expected = apply_rotary_pos_emb(q, q, cos, sin, tensor([[0, 0, 5]]))
    with pytest.warns(RuntimeWarning, match="Clamped 2"):
        clamped = apply_rotary_pos_emb(q, q, cos, sin, tensor([[-1, 0, 6]]), on_invalid_position="clamp")
    torch.testing.assert_close(clamped, expected)
    masked = apply_rotary_pos_emb(q, q, cos, sin, tensor([[-1, 0, 5]]), mask=tensor([[0, 1, 1]] * 2))
    torch.testing.assert_close(masked, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"k": randn(2, 2, 4, 8)},
        {"k": randn(2, 2, 3, 4)},
        {"q": randn(3, 8)},
        {"q": randn(2, 4, 3, 8).long()},
        {"sin": randn(2, 3, 4)},
        {"cos": randn(2, 3, 16), "sin": randn(2, 3, 16)},
        {"cos": randn(2, 4, 8), "sin": randn(2, 4, 8)},
        {"cos": randn(6, 8), "sin": randn(6, 8), "position_ids": tensor([[0, 1]])},
        {"unsqueeze_dim": 2},
        {"unsqueeze_dim": 0},
    ],
)
def test_bad_input(change):
    arguments = {"q": randn(2, 4, 3, 8), "k": randn(2, 2, 3, 8), "cos": randn(2, 3, 8), "sin": randn(2, 3, 8)}
    with pytest.raises(InputError):
        apply_rotary_pos_emb(**arguments | change)


def test_vmap_over_the_angles():
    q, angles = randn(1, 2, 3, 8), randn(4, 1, 3, 8)
    mapped = torch.func.vmap(lambda own: apply_rotary_pos_emb(q, q, own.cos(), own.sin())[0])(angles)
    assert_near(mapped[3], apply_rotary_pos_emb(q, q, angles[3].cos(), angles[3].sin())[0])
