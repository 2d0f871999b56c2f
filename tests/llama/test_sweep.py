"""Every causal-LM type of the installed transformers is exact under the patch, or refused."""

import copy
import dataclasses

import pytest
import torch

from safeops import UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from safeops.llama.families import declared
from safeops.llama.families.family import Head
from safeops.llama.internal import compare_with_rows_alone
from tests.llama import table
from tests.llama.models import UNCOMPILED, Batch
from tests.llama.tiny import CAUSAL_LM_TYPES, meta_model, served_types, stray_window, tiny_model
from tests.support import ROOT, assert_near
from tests.versions import VERSION, since

SERVED = served_types()
# The short run takes one type of each kind.
SAMPLES = {"llama", "gemma3", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_vl", "granite"}


def each_of(names):
    marks = {name: () if name in SAMPLES else pytest.mark.slow for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in sorted(names)])


@each_of(SERVED)
def test_each_row_is_as_if_alone(name):
    found, is_recurrent = compare_with_rows_alone(tiny_model(name)), SERVED[name].recurrent is not None
    has_own_loss = name == "got_ocr2" and VERSION < (4, 52)
    assert len(found) == 9
    for each in found:
        assert each.is_refused == (is_recurrent and "packed" in each.name and VERSION < (5, 13)), each
        if not each.is_refused:
            assert each.error < 1e-4, each
            assert each.path == ("per_layer" if is_recurrent or "cache" in each.name else "whole_stack"), each
            assert each.why_unfused is None or has_own_loss, each


@each_of(SERVED)
def test_one_left_padded_row_with_every_output_and_a_stray_window(name):
    """Some layers name a window that their mask ignores, and some releases skip the mask of a batch of one."""
    stock, batch = tiny_model(name, **stray_window(name)).eval(), Batch([[0] * 3 + [1] * 12])
    ids, options = batch.ids.clamp(max=50), {"output_hidden_states": True, "use_cache": False}
    patched = patch_flash_attn(copy.deepcopy(stock))
    actual = patched(input_ids=ids, attention_mask=batch.mask, **options)
    expected = stock(input_ids=ids[:, 3:], attention_mask=batch.mask[:, 3:], **options)
    for ours, theirs in zip(*((out.logits, *(out.hidden_states or ())) for out in (actual, expected)), strict=True):
        assert_near(ours[:, 3:], theirs)
    assert_near(patched(input_ids=ids, attention_mask=batch.mask, use_cache=False).logits[:, 3:], expected.logits)


@each_of(SERVED)
@pytest.mark.parametrize("cache", [None, pytest.param("static", marks=since(5, 27))])
def test_generate_gives_each_row_what_it_gets_alone(name, cache):
    stock, batch = tiny_model(name).eval(), Batch([[1] * 12, [0] * 7 + [1] * 5])
    options = {"max_new_tokens": 4, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, **UNCOMPILED} if cache else {}
    ids = batch.ids.clamp(max=50)  # Below the image tokens.
    actual = patch_flash_attn(copy.deepcopy(stock)).generate(ids, attention_mask=batch.mask, **options)
    for row, columns in batch.documents:
        tokens = actual.sequences[row, columns[0] : -1][None]
        assert_near(
            torch.stack(actual.scores)[:, row],
            stock(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0, -4:],
        )


@pytest.mark.cpu_only
@each_of(CAUSAL_LM_TYPES.keys() - SERVED.keys())
def test_every_other_type_is_refused(name):
    model = meta_model(name)
    with pytest.raises(UnsupportedError):
        patch_flash_attn(model)
    assert not patch_info(model).patched


@since(5, 4)
@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("granite", {"head": Head()}),
        ("cohere", {"plain_rope": True}),
        ("qwen2_moe", {"window": lambda attention, named: named}),
        ("hunyuan_v1_dense", {"absolute_positions": False}),
        ("ministral3", {"absolute_positions": False}),
    ],
)
def test_a_wrong_declaration_is_noticed(name, mistake, monkeypatch):
    family = declared.BY_TYPE[name]
    key = family.module_name, family.prefix + family.base
    monkeypatch.setitem(declared._BY_BASE, key, dataclasses.replace(family, **mistake))
    assert max(each.error for each in compare_with_rows_alone(tiny_model(name))) > 1e-2


@pytest.mark.cpu_only
@pytest.mark.skipif(VERSION != table.VERSION, reason="the table is that of another transformers")
def test_the_table_in_the_manual_is_that_of_this_sweep():
    assert table.render() in (ROOT / "docs/reference/models.md").read_text(), "run python -m tests.llama.table"
    assert len({SERVED[name] for name in SERVED.keys() & CAUSAL_LM_TYPES.keys()} - set(declared._WITH_IMAGES)) >= 70
