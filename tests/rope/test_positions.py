import warnings

import pytest
import torch

from safeops import MaskError, PositionError
from safeops._core import backends
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb, check_position_ids
from tests.support import DEVICE, host_syncs, randn, tensor


def test_the_message_gives_value_place_limit_device_and_cause():
    with pytest.raises(PositionError, match=rf"9 at row 1, column 2 on {DEVICE}.*below 8[\s\S]*likely longer"):
        check_position_ids(tensor([[0, 1, 2], [0, 1, 9]]), limit=8)


@pytest.mark.parametrize(
    ("ids", "limit", "message"),
    [
        ([[-1, 0]], None, r"cumsum\(mask\) - 1"),
        ([[0, -100]], None, "padding value"),
        ([[0, 8]], 8, "below 8"),
        ([[0, 2**24]], 2**30, "float32 stops counting"),
        ([[0, -(2**62)]], None, "corrupt copy"),
        ([[0.0, 1.0]], None, "integers"),
        ([[True, False]], None, "integers"),
        ([0, 1], None, "shape"),
    ],
)
def test_refused(ids, limit, message):
    with pytest.raises(PositionError, match=message):
        check_position_ids(tensor(ids), limit=limit)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
@pytest.mark.parametrize("mask", [None, [[1, 0, 1, 1]]])
def test_valid_ids_come_back_as_they_are_after_one_sync(dtype, mask):
    ids, mask = tensor([[7, 200, 3]], dtype), mask and tensor(mask)
    with host_syncs() as syncs:
        assert check_position_ids(ids, mask=mask) is ids
    assert len(syncs) == 1


def test_only_real_tokens_count():
    ids = tensor([[-1, 99, 0, 1]])
    assert check_position_ids(ids, limit=4, mask=tensor([[0, 0, 1, 1]] * 2)).tolist() == [[0, 0, 0, 1]]
    assert ids[0, 0] == -1
    with pytest.raises(PositionError, match="99 at row 0, column 1"):
        check_position_ids(ids, limit=4, mask=tensor([[0, 0, 1, 1], [0, 1, 1, 1]]))
    with pytest.raises(PositionError, match="shape"):
        check_position_ids(ids, mask=tensor([[1, 1]]))
    with pytest.raises(MaskError):
        check_position_ids(ids, mask=tensor([1, 1, 1, 1]))


def test_clamping_warns_once_with_the_count():
    rope, x = RotaryEmbedding(8, max_positions=4, on_invalid_position="clamp"), randn(1, 4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [rope(x, tensor([ids]))[1] for ids in ([-2, 1, 4, 9], [-1, 1, 3, 3], [0, 1, 3, 3])]
    assert [str(warning.message)[:14] for warning in caught] == ["Clamped 3 of 4"]
    assert torch.equal(results[0], results[2])
    assert torch.equal(results[1], results[2])


@pytest.mark.parametrize("shape", [(2, 5, 8), (2, 4, 5, 8)])
def test_the_module_compares_ids_with_its_input(shape):
    rope, x = RotaryEmbedding(8), randn(*shape)
    for rows in (1, 2):
        assert rope(x, tensor([[0] * 5] * rows))[0].shape == (rows, 5, 8)
    for ids in ([[0] * 6], [[0] * 5] * 3):
        with pytest.raises(PositionError, match="shape"):
            rope(x, tensor(ids))


@pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")
def test_the_check_stays_in_a_compiled_graph():
    rope, q = RotaryEmbedding(8, max_positions=16), randn(1, 2, 3, 8)

    def rotate(ids):
        return apply_rotary_pos_emb(q, q, *rope(q, ids))[0]

    compiled = torch.compile(rotate, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tensor([[0, 1, 15]])), rotate(tensor([[0, 1, 15]])))
    with pytest.raises(PositionError, match="16 at"):
        compiled(tensor([[0, 1, 16]]))
