"""Shared prefixes and dropout: only what will run is an obstacle, and "always" shares across it."""

import warnings

import pytest
import torch

from safeops import InputError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import Batch, build, gradients
from tests.llama.test_shared_prefixes import PROMPT, batch_of, counts, grouped, with_dropout_module
from tests.support import assert_near
from tests.versions import since


def dropping(**options):
    model = build()
    with_dropout_module(model)
    return patch_flash_attn(model, **options).train()


def test_always_gives_all_copies_one_draw_and_each_call_a_new_one():
    inputs = batch_of([[PROMPT], [PROMPT]]).inputs()
    always, apart = dropping(share_prefixes="always"), dropping()
    first, second = (always(**inputs).logits for _ in range(2))
    assert counts(always) == (24, 12)
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, second)
    with pytest.warns(UserWarning, match='act_fn.1 has p=0.1.*share_prefixes="always"'):
        assert not torch.equal(*apart(**inputs).logits)


@since(4, 36)
def test_checkpointing_repeats_the_draw():
    found = []
    for is_checkpointed in (False, True):
        model = dropping(share_prefixes="always")
        if is_checkpointed:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        found.append(gradients(model, model(**grouped().inputs(), use_cache=False).loss))
        assert counts(model) == (48, 22)
    for name, expected in found[0].items():
        assert_near(found[1][name], expected, name=name)


@pytest.mark.parametrize(
    ("options", "make_batch", "notices"),
    [({}, grouped, 1), ({}, lambda: Batch([[1] * 9] * 2), 0), ({"share_prefixes": False}, grouped, 0)],
)
def test_it_is_offered_once_and_only_where_it_would_pay(options, make_batch, notices):
    model = dropping(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model(**make_batch().inputs())
    assert sum('"always"' in str(notice.message) for notice in caught) == notices


@since(4, 36)
def test_always_does_not_cover_attention_dropout():
    model = patch_flash_attn(build(attention_dropout=0.1), share_prefixes="always").train()
    model(**grouped().inputs())
    assert (counts(model), "attention_dropout=0.1" in patch_info(model).why_not_shared) == ((48, 48), True)


@pytest.mark.parametrize("value", ["never", "Always", "False", ""])
def test_any_other_string_is_refused(value):
    model = build()
    with pytest.raises(InputError, match=f"share_prefixes is {value!r}"):
        patch_flash_attn(model, share_prefixes=value)
    assert not patch_info(model).patched
