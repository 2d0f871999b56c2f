import pytest
import torch
import transformers

from safeops import MaskError
from safeops._core.calls import cached_tokens
from safeops.llama import patch_info
from tests.llama.models import CACHE, LEFT, PACKED, RIGHT, Batch, alone, causal_lm, modern, pair
from tests.support import DEVICE, assert_near, tensor
from tests.versions import VERSION
from tools import simcuda

MODES = {
    "greedy": {},
    "beam": {"num_beams": 3},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunked": {"prefill_chunk_size": 2},
}


def generate(model, batch, **options):
    options = {"max_new_tokens": 6, "do_sample": False, "output_scores": True, **options}
    if VERSION < (4, 41) and "cache_implementation" in options:
        pytest.skip("needs transformers 4.41 or later")
    if (
        "cache_implementation" in options and DEVICE.type == "cuda" and VERSION >= (4, 47)
    ):  # There transformers compiles the step.
        torch.compiler.reset()
        options["compile_config"] = transformers.CompileConfig(**{"backend": "eager"} if simcuda.is_active() else {})
    return model.eval().generate(batch.ids, attention_mask=batch.mask, return_dict_in_generate=True, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "grid", [LEFT, [[1] * 6], [[1, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1]]], ids=["left", "one", "hole"]
)
@pytest.mark.parametrize("stock_attention", ["eager", "sdpa"])
def test_generate_gives_stocks_tokens(mode, grid, stock_attention):
    if mode == "chunked" and VERSION < (5, 0):
        pytest.skip("needs transformers 5.0 or later")
    stock, patched = pair(attn_implementation=stock_attention)
    if mode == "chunked" and grid[0][1] == 0:  # A chunk that ends in a hole reads as right padding.
        with pytest.raises(MaskError, match="ends in padding"):
            generate(patched, Batch(grid), **MODES[mode])
        return
    # Without a cache, some releases of stock lose their causal mask.
    expected = generate(stock, Batch(grid), **{} if mode == "no cache" else MODES[mode])
    actual = generate(patched, Batch(grid), **MODES[mode])
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.scores), torch.stack(expected.scores))


@pytest.mark.parametrize("mode", ["greedy", "static"])
@pytest.mark.parametrize("window", [4, 8])
def test_generate_past_a_sliding_window(mode, window):
    stock, patched = pair(causal_lm("Mistral"), sliding_window=window)
    expected = generate(stock, Batch(LEFT), use_cache=False)
    assert_near(torch.stack(generate(patched, Batch(LEFT), **MODES[mode]).scores), torch.stack(expected.scores))


@pytest.mark.parametrize("mode", ["greedy", "beam", "static", "no cache"])
def test_generating_from_right_padding(mode):
    with pytest.raises(MaskError, match='padding_side = "left"'):
        generate(pair()[1], Batch(RIGHT), **MODES[mode], max_new_tokens=1)


def step(model, cache, mask, **extra):
    return model(tensor([[7], [9]]), mask, **{CACHE: cache}, **extra)


@pytest.mark.skipif((4, 42) <= VERSION < (4, 45), reason="stock makes no cache in training mode")
def test_decoding_by_hand_in_training_mode_gets_its_cache():
    (stock, patched), batch = pair(), Batch(LEFT)
    mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
    with torch.no_grad():
        actual, expected = (step(m, m(batch.ids, batch.mask)[CACHE], mask).logits for m in (patched, stock))
    assert_near(actual, expected)


@pytest.mark.parametrize(("family", "changes"), [("Llama", {}), ("Mistral", {"sliding_window": 3})])
def test_continuing_with_several_tokens_is_unpadded(family, changes):
    (stock, patched), batch = (
        pair(causal_lm(family), **changes),
        Batch([[1] * 9, [0] * 5 + [1] * 4, [0, 1, 1, 1, 1, 1, 1, 0, 0]]),
    )
    cache = patched.eval()(batch.ids[:, :4], batch.mask[:, :4], use_cache=True)[CACHE]
    assert_near(patched(batch.ids[:, 4:], batch.mask, **{CACHE: cache}).logits, alone(stock, batch)[0][:, 4:])
    assert patch_info(patched).reason == "a cache was passed"


@pytest.mark.parametrize(
    ("grid", "width", "extra", "message"),
    [
        (LEFT, 1, {}, r"cached tokens included: shape \(2, 7\)"),
        (RIGHT, 7, {}, "ends in padding"),
        ([[1, 1, 2, 2, 2, 2]] * 2, 7, {}, "packed documents"),
        (LEFT, 7, {"position_ids": tensor([[0]])}, "position id of 0"),
    ],
)
def test_a_refused_step_leaves_the_cache_alone(grid, width, extra, message):
    patched, batch = pair()[1].eval(), Batch(grid)
    cache = patched(batch.ids, batch.segments)[CACHE]
    with pytest.raises(MaskError, match=message):
        step(patched, cache, torch.nn.functional.pad(batch.mask, (0, 1), value=1)[:, -width:], **extra)
    assert cached_tokens(cache) == 6


@modern
def test_decoding_by_hand_with_a_static_cache_whose_first_row_is_padded():
    batch, logits = Batch(LEFT[::-1]), []
    mask = torch.nn.functional.pad(batch.mask, (0, 4))
    for model in pair():
        sizes = {"max_batch_size": 2, "device": mask.device} if VERSION < (4, 56) else {}
        cache, seen = transformers.StaticCache(config=model.config, max_cache_len=10, **sizes), mask.clone()
        with torch.no_grad():
            model.eval()(batch.ids, seen, **{CACHE: cache}, cache_position=tensor(range(6)))
            seen[:, 6] = 1
            logits.append(step(model, cache, seen, cache_position=tensor([6])).logits)
    assert_near(logits[1], logits[0])


@modern
def test_a_packed_cache_cropped_to_one_document_can_go_on():
    patched, batch = pair()[1].eval(), Batch(PACKED)
    cache = patched(batch.ids, batch.segments)[CACHE]
    cache.crop(-4)
    for _ in range(2):
        step(patched, cache, None)
    assert cache.get_seq_length() == 4


@pytest.mark.skipif(VERSION >= (4, 56), reason="contrastive search has left transformers")
def test_contrastive_search_on_a_left_padded_row_is_as_if_alone():
    (stock, patched), batch = pair(), Batch(LEFT)
    options = {"penalty_alpha": 0.6, "top_k": 3, "max_new_tokens": 8}
    actual = patched.eval().generate(batch.ids, attention_mask=batch.mask, **options)[1, 3:]
    assert torch.equal(actual, stock.eval().generate(batch.ids[1:, 3:], **options)[0])


@pytest.mark.skipif(VERSION < (4, 56), reason="a StaticCache has sliding layers from 4.56")
@torch.no_grad()
def test_a_mask_as_wide_as_a_static_cache_whose_layers_all_slide():
    (stock, patched), batch = pair(causal_lm("Mistral"), sliding_window=4), Batch(LEFT)
    cache = transformers.StaticCache(config=patched.config, max_cache_len=32)
    logits = patched.eval()(batch.ids, torch.nn.functional.pad(batch.mask, (0, 26)), **{CACHE: cache}).logits
    assert_near(logits, alone(stock, batch)[0])
