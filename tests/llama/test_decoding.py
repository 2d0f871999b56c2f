"""A step of `generate()` costs what stock's does, and is still safe."""

import copy
import types

import pytest
import torch
import transformers

from safeops import InputError, MaskError, PositionError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import CACHE, LEFT, UNCOMPILED, VOCABULARY, Batch, build, pair
from tests.llama.tiny import served_types, tiny_model
from tests.support import assert_near, host_syncs, tensor
from tests.versions import since
from tools import simcuda

pytestmark = [since(4, 46), pytest.mark.real_dtypes]

GRIDS = {"unpadded": [[1] * 6] * 2, "padded": LEFT}
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static", **UNCOMPILED},
}


def generate(model, batch, tokens, **options):
    torch.manual_seed(0)
    options = {"max_new_tokens": tokens, "output_scores": True, "return_dict_in_generate": True, **options}
    return model.eval().generate(batch.ids.clamp(max=50), attention_mask=batch.mask, **options)


def a_step(model, batch, **options):
    """The counts of the fourth token."""
    runs = []
    for tokens in (3, 3, 4):  # The first run may pay for what is done once.
        with simcuda.counting() as counts:
            generate(model, batch, tokens, eos_token_id=None, **options)
        runs.append(counts)
    _, short, long = runs
    return types.SimpleNamespace(
        syncs=long.syncs - short.syncs,
        launches=long.launches - short.launches,
        kernels=len(long.kernels) - len(short.kernels),
        plans=len(long.sdpa_problems["cudnn"]) - len(short.sdpa_problems["cudnn"]),
    )


def assert_costs_no_more(stock, patched, batch, **options):
    theirs, ours = (a_step(model.bfloat16(), batch, **options) for model in (stock, patched))
    assert ours.syncs <= theirs.syncs
    assert ours.launches <= theirs.launches
    assert (ours.kernels, ours.plans) == (0, 0)


@pytest.mark.simulated
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("mode", MODES)
def test_a_step_has_stocks_syncs_no_more_launches_and_no_plan(grid, mode):
    assert_costs_no_more(*pair(attn_implementation=None), Batch(GRIDS[grid]), **MODES[mode])


@pytest.mark.simulated
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    "name", ["mistral", "phi3", "gemma2", "gemma3", "gpt_oss", "deepseek_v3", "qwen3_moe", "qwen2_5_vl", "lfm2"]
)
def test_so_has_that_of_other_kinds_of_model(name, grid):
    assert name in served_types()
    stock = tiny_model(name)
    if name not in ("gemma2", "gpt_oss"):  # SDPA has neither a soft cap nor sinks.
        stock.set_attn_implementation("sdpa")
    assert_costs_no_more(stock, patch_flash_attn(copy.deepcopy(stock)), Batch(GRIDS[grid]))


def syncs_of_a_step(model, **options):
    found = []
    for tokens in (3, 4):
        with host_syncs() as seen:
            generate(model, Batch(LEFT), tokens, **options)
        found.append(seen.count("numpy"))
    return found[1] - found[0]


@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams"])
def test_a_step_fetches_nothing(mode):
    assert syncs_of_a_step(pair()[1], **MODES[mode]) == 0


def test_a_step_by_hand_keeps_its_check_even_inside_the_loop():
    patched, batch = pair()[1], Batch(LEFT)

    def look_ahead(ids, scores):
        with pytest.raises(InputError, match=f"input_ids has {VOCABULARY} at row 0"):
            patched(
                tensor([[VOCABULARY], [1]]), torch.ones_like(ids[:, :1]).expand(-1, ids.shape[1] + 1), **{CACHE: cache}
            )
        with pytest.raises(MaskError, match="cached tokens included"):
            patched(tensor([[1], [1]]), batch.mask[:, :1], **{CACHE: cache})
        return scores

    cache = transformers.DynamicCache()
    out = generate(patched, batch, 3, logits_processor=[look_ahead], **{CACHE: cache})
    assert torch.equal(out.sequences, generate(pair()[0], batch, 3).sequences)


@pytest.mark.parametrize("pad", [VOCABULARY, -1])
def test_a_pad_id_outside_the_embedding_is_refused_once_a_row_would_get_it(pad):
    (stock, patched), batch = pair(), Batch(LEFT)
    expected = generate(stock, batch, 4).sequences
    assert torch.equal(generate(patched, batch, 4, pad_token_id=pad).sequences, expected)
    with pytest.raises(InputError, match=f"input_ids has {pad} at row 0"):
        generate(patched, batch, 4, pad_token_id=pad, eos_token_id=int(expected[0, 6]))


@pytest.mark.parametrize("widened_by", ["head", "processor"])
def test_scores_wider_than_the_embedding_keep_the_check(widened_by):
    model, processors = build(), [lambda ids, scores: torch.nn.functional.pad(scores, (0, 1), value=1e4)]
    if widened_by == "head":
        model.lm_head, processors = torch.nn.Linear(32, VOCABULARY + 1).to(model.device), []
        model.lm_head.bias.data[-1] = 1e4
    with pytest.raises(InputError, match=f"input_ids has {VOCABULARY} at row 0"):
        generate(patch_flash_attn(model), Batch(LEFT), 3, logits_processor=processors)


@pytest.mark.parametrize("name", ["forced_bos_token_id", "forced_eos_token_id"])
def test_a_forced_id_outside_the_scores_is_refused_before_the_loop(name):
    patched = pair()[1]
    with pytest.raises(InputError, match=f"{name} is {VOCABULARY}, but the model has {VOCABULARY} tokens"):
        generate(patched, Batch(LEFT), 3, **{name: VOCABULARY})
    assert patch_info(patched).path is None


@since(5, 17)
def test_positions_that_count_past_float32_are_refused():
    with pytest.raises(PositionError, match=f"has {2**24} at row 0"):
        generate(pair()[1], Batch(LEFT), 5, position_ids=tensor([range(2**24 - 8, 2**24 - 2)] * 2))


def hide_first_token(inputs):
    mask = inputs["attention_mask"].clone()
    mask[0, 0] = inputs["input_ids"].shape[1] > 1
    return {**inputs, "attention_mask": mask}


@pytest.mark.parametrize("by", ["prepare_inputs_for_generation", "head hook", "base hook"])
def test_a_mask_that_the_users_code_edits_between_steps_is_read(by):
    models = pair()
    for model in models:
        if by == "prepare_inputs_for_generation":
            stock = model.prepare_inputs_for_generation
            model.prepare_inputs_for_generation = lambda *a, stock=stock, **kwargs: hide_first_token(
                stock(*a, **kwargs)
            )
        else:
            owner = model if by == "head hook" else model.model
            owner.register_forward_pre_hook(lambda _, args, kwargs: (args, hide_first_token(kwargs)), with_kwargs=True)
    expected, actual = (torch.stack(generate(model, Batch(LEFT), 4).scores) for model in models)
    assert_near(actual, expected)
    assert not torch.allclose(expected, torch.stack(generate(build(), Batch(LEFT), 4).scores), atol=1e-3)


def test_a_hook_added_in_mid_loop_gets_a_real_mask():
    patched, widths = pair()[1], []

    def note(module, args, kwargs):
        widths.append(kwargs["attention_mask"].shape[-1])

    def add_hook(ids, scores):
        if ids.shape[1] == 7:
            patched.model.layers[1].register_forward_pre_hook(note, with_kwargs=True)
        return scores

    actual = generate(patched, Batch(LEFT), 4, logits_processor=[add_hook])
    assert_near(torch.stack(actual.scores), torch.stack(generate(build(), Batch(LEFT), 4).scores))
    assert len(widths) == 2
    assert widths[0] >= 8


@since(4, 53)
def test_a_static_cache_that_fills_in_mid_loop_is_refused():
    patched = pair()[1]
    cache = transformers.StaticCache(config=patched.config, max_batch_size=2, max_cache_len=8, device=patched.device)
    with pytest.raises(InputError, match="room for 8 tokens and holds 8"):
        generate(patched, Batch(LEFT), 5, **{CACHE: cache}, **UNCOMPILED)
