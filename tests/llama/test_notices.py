"""A loss that differs from stock's is announced once, and no other is."""

import warnings

import pytest
import torch

from tests.llama.models import VOCABULARY, pair
from tests.support import tensor

COLUMNS = [list(range(12))] * 2


@pytest.mark.parametrize(
    ("mask", "period", "cause"),
    [
        ([[1] * 12, [1] * 7 + [0] * 5], None, None),
        ([[1] * 12, [0] * 5 + [1] * 7], None, "from padding"),
        ([[1] * 12] * 2, 5, "from another document"),
    ],
    ids=["right padding", "left padding", "packed"],
)
def test_over_three_steps(mask, period, cause):
    (stock, patched), mask = pair(), tensor(mask)
    positions = {"position_ids": tensor(COLUMNS) % period} if period else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            ids = torch.randint_like(mask, VOCABULARY)
            inputs = {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100), **positions}
            assert torch.allclose(patched(ids, **inputs).loss, stock(ids, **inputs).loss) == (cause is None)
    notices = [str(notice.message) for notice in caught if "The patched model" in str(notice.message)]
    assert [cause in notice for notice in notices] == ([True] if cause else [])
