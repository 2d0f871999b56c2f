"""Bad input raises a typed error, changes nothing, and the next call works."""

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM

from safeops import InputError, MaskError, PositionError, UnsupportedError
from safeops._core.calls import cached_tokens
from safeops.attention._plan import LayerOptions, Plan
from safeops.llama import patch_flash_attn
from safeops.padding._masks import Mask
from tests.llama.models import (
    CACHE,
    PACKED,
    PATHS,
    RIGHT,
    Batch,
    OwnLoopForCausalLM,
    additive,
    alone,
    build,
    modern,
    pair,
)
from tests.support import DEVICE, assert_near, randn, tensor
from tests.versions import VERSION

BATCH = Batch(RIGHT)


def edited(x, at, value):
    x = x.clone()
    x[at] = value
    return x


def mask(value):
    return {"attention_mask": value}


def positions(*rows):
    return {"position_ids": tensor(rows)}


CASES = {
    "rank 1": (mask(BATCH.mask[0]), MaskError, "2-D"),
    "rank 3": (mask(BATCH.causal_4d()[:, 0]), MaskError, "2-D"),
    "a list": (mask(RIGHT), MaskError, "list"),
    "batch": (mask(BATCH.mask[:1]), MaskError, r"\(1, 6\)"),
    "short": (mask(BATCH.mask[:, :5]), MaskError, r"shape \(2, 6\)"),
    "long": (mask(BATCH.mask.repeat(1, 2)), MaskError, r"\(2, 12\)"),
    "NaN": (mask(edited(BATCH.mask.float(), (1, 2), torch.nan)), MaskError, "nan at row 1, column 2"),
    "other value": (mask(BATCH.mask * 3), MaskError, "3 at row 0"),
    "float zeros": (mask(BATCH.mask * 0.0), MaskError, "all 0"),
    "4-D length": (mask(BATCH.causal_4d()[..., :5]), MaskError, r"\(2, 1, 6, 6\)"),
    "4-D heads": (mask(BATCH.causal_4d().expand(-1, 3, -1, -1)), MaskError, r"\(2, 3, 6, 6\)"),
    "4-D 0 and 1": (mask(BATCH.causal_4d().float()), MaskError, r"mask.bool\(\)"),
    "4-D integer": (mask(BATCH.causal_4d().long()), MaskError, "int64"),
    "4-D NaN": (
        mask(edited(additive(BATCH.causal_4d()), (1, 0, 2, 3), torch.nan)),
        MaskError,
        r"\(1, 0, 2, 3\)",
    ),
    "4-D +inf": (mask(additive(BATCH.causal_4d(), torch.inf)), MaskError, "inf at"),
    "offsets fall": ({"cu_seq_lens_q": tensor([0, 6, 4, 12])}, MaskError, "4 at index 2"),
    "offsets overrun": ({"cu_seq_lens_q": tensor([0, 6, 13])}, MaskError, "ends at 13"),
    "offsets stop short": ({"cu_seq_lens_q": tensor([0, 6, 8])}, MaskError, "ends at 8"),
    "offsets span rows": ({"cu_seq_lens_q": tensor([0, 4, 12])}, MaskError, "into row 1"),
    "q and k": (
        {"cu_seq_lens_q": tensor([0, 6, 12]), "cu_seq_lens_k": tensor([0, 2, 6, 12])},
        MaskError,
        "differ",
    ),
    "offsets and segments": (
        {**mask(tensor(PACKED)), "cu_seq_lens_q": tensor([0, 3, 6, 12])},
        MaskError,
        "disagree",
    ),
    "ids and segments": ({**mask(tensor(PACKED)), **positions([0, 1, 2, 0, 1, 2])}, MaskError, "disagree"),
    "negative position": (positions([0, 1, -3, 3, 4, 5]), PositionError, "-3 at row 0, column 2"),
    "huge position": (positions([0, 1, 2, 3, 4, 2**24]), PositionError, "float32 stops counting"),
    "float positions": (positions([0.0, 1, 2, 3, 4, 5]), PositionError, "float32"),
    "position shape": (positions([0, 1, 2]), PositionError, r"\(1, 3\)"),
    "positions all 0": (
        positions([0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 1]),
        PositionError,
        "3 real tokens of row 1",
    ),
    "token past the table": (
        {"input_ids": edited(BATCH.ids, (1, 1), 61)},
        InputError,
        "resize_token_embeddings",
    ),
    "negative token": ({"input_ids": edited(BATCH.ids, (0, 4), -200)}, InputError, "-200 at row 0, column 4"),
    "float tokens": ({"input_ids": BATCH.ids.float()}, InputError, "integers"),
    "no tokens": ({"input_ids": BATCH.ids[:, :0]}, InputError, "at least one"),
    "label past the table": (
        {"labels": edited(BATCH.labels, (0, 3), 61)},
        InputError,
        "61 at row 0, column 3",
    ),
    "negative label": ({"labels": edited(BATCH.labels, (0, 3), -1)}, InputError, "-1 at"),
    "float labels": ({"labels": BATCH.labels.float()}, InputError, "integers"),
    "label shape": ({"labels": BATCH.labels[:, 1:]}, InputError, r"\(2, 5\)"),
    "labels on padding": ({"labels": BATCH.ids + 1}, InputError, r"row 1, column 4[\s\S]*masked_fill"),
    "kept column": ({"logits_to_keep": tensor([6])}, InputError, "logits_to_keep"),
}
if VERSION < (4, 49):  # Its models do not take these arguments.
    CASES = {name: case for name, case in CASES.items() if not case[0].keys() & {"cu_seq_lens_q", "logits_to_keep"}}


@pytest.fixture(scope="module", params=[*PATHS, "own_loop"])
def setting(request):
    stock, patched = pair(OwnLoopForCausalLM if request.param == "own_loop" else LlamaForCausalLM)
    return patched, PATHS.get(request.param, {}), alone(stock, BATCH)[1]


@pytest.mark.parametrize("case", CASES)
def test_refused(setting, case):
    (patched, options, loss), (change, error, message) = setting, CASES[case]
    cache = transformers.DynamicCache() if VERSION >= (4, 36) else None
    with pytest.raises(error, match=message):
        patched(**BATCH.inputs() | change, **options, **({CACHE: cache} if options.get("use_cache") else {}))
    assert cached_tokens(cache) == 0
    assert_near(patched(**BATCH.inputs(), **options).loss, loss)


def test_bad_ids_under_padding_pass(setting):
    patched, options, loss = setting
    inputs = BATCH.inputs() | {"position_ids": BATCH.positions.masked_fill(~BATCH.real, -(2**40))}
    if options:
        inputs["input_ids"] = BATCH.ids.masked_fill(~BATCH.real, 10**6)
    assert_near(patched(**inputs, **options).loss, loss)


def test_ids_are_checked_where_a_subclass_embeds_them():
    with pytest.raises(InputError, match="-200 at index 1"):
        pair()[1].get_input_embeddings()(tensor([5, -200]))


def test_a_custom_loop_that_loses_the_document_marks():
    patched, batch = pair(OwnLoopForCausalLM)[1], Batch(PACKED)
    patched.model.passes_ids = False
    with pytest.raises(MaskError, match="Pass position_ids to each layer"):
        patched(batch.ids, batch.segments)


def test_a_hook_that_swaps_the_mask_of_unpadded_layers():
    patched = pair()[1]
    patched.model.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(UnsupportedError, match="replaced the mask"):
        patched(**BATCH.inputs())


def test_both_ids_and_embeddings():
    with pytest.raises(InputError, match="exactly one"):
        pair()[1](BATCH.ids, inputs_embeds=randn(2, 6, 32))


def test_ids_for_a_base_model_without_its_embedding():
    model = build()
    del model.model.embed_tokens
    with pytest.raises(InputError, match="no embed_tokens"):
        patch_flash_attn(model)(BATCH.ids)


@modern
def test_an_option_of_attention_that_would_be_ignored():
    with pytest.raises(UnsupportedError, match="position_bias"):
        pair()[1](**BATCH.inputs(), position_bias=randn(4))


@modern
def test_learned_frequencies():
    patched = pair()[1]
    patched.model.rotary_emb.inv_freq.requires_grad_()
    with pytest.raises(UnsupportedError, match="inv_freq is learned"):
        patched(**BATCH.inputs())


def test_a_plan_refuses_what_its_mask_cannot_serve():
    real, options = BATCH.real.cpu().numpy(), LayerOptions(True, None, 0.0, None, None)
    plan, q = Plan(Mask(keys=real, dense=BATCH.causal_4d(), is_4d=True), real & False, DEVICE), randn(2, 1, 6, 8)
    with pytest.raises(UnsupportedError, match="not causal plus padding"):
        plan.attend("varlen", q, q, q, options)
    with pytest.raises(MaskError, match="6 keys but the layer has 5"):
        plan.attend("auto", q, q[:, :, 1:], q[:, :, 1:], options)
