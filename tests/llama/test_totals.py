"""The tokens of all calls, and the line that sums them up."""

import copy

from safeops.llama import Totals, patch_flash_attn, patch_info
from safeops.llama._totals import Tally
from tests.llama.models import build
from tests.llama.test_shared_prefixes import grouped


def test_totals_sum_the_calls_of_one_model():
    model, other, batch = patch_flash_attn(build()), patch_flash_attn(build()), grouped()
    assert patch_info(model).totals == patch_info(build()).totals == Totals(0, 0, 0)
    model(**batch.inputs(), use_cache=False)
    other(**batch.inputs(), use_cache=False)
    first, padded = patch_info(model).totals, batch.ids.numel()
    patch_flash_attn(model, share_prefixes=False)(**batch.inputs(), use_cache=False)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)  # Which keeps the padding.
    model(**batch.inputs(), use_cache=False)
    assert first == Totals(tokens_padded=padded, tokens_given=48, tokens_computed=22)
    assert patch_info(model).totals == Totals(3 * padded, 3 * 48, 22 + 48 + padded)
    assert patch_info(copy.deepcopy(model)).totals == Totals()


def test_the_summary_names_the_reason_behind_most_tokens_if_little_was_saved():
    tally = Tally()
    assert tally.summary() is None
    tally.add(1000, 1000, 1000, "a hook")
    for repeats in (3, 4):  # One reason in two wordings.
        tally.add(600, 600, 600, f"only {repeats} repeat")
    assert tally.summary() == (
        "2,200 tokens given (2,200 with padding), 2,200 computed (100%). "
        "Little was saved, mainly because only 4 repeat."
    )
    tally.add(7800, 2800, 300, None)
    assert tally.summary() == "5,000 tokens given (10,000 with padding), 2,500 computed (25%)."
