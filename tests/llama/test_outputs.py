"""What a patched model returns behaves as a stock model's outputs do."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import LlamaModel

from safeops import MaskError, UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import CACHE, LEFT, PATHS, RIGHT, Batch, alone, build, gradients, modern, pair
from tests.support import assert_near, randn, tensor

WHOLE = [[1] * 6] * 2
paths = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)
grids = pytest.mark.parametrize("grid", [RIGHT, WHOLE], ids=["padded", "whole"])


def tensors_of(output):
    return [output.logits, *output.hidden_states, *(output.attentions or ())]


@paths
@grids
@pytest.mark.parametrize("attentions", [False, True])
def test_every_output_is_on_the_way_to_the_loss(options, grid, attentions):
    batch, found = Batch(grid), []
    for model in pair():
        output = model(**batch.inputs(), output_hidden_states=True, output_attentions=attentions, **options)
        for x in tensors_of(output):
            x.retain_grad()
        output.loss.backward()
        found.append([x.grad for x in tensors_of(output)])
    for theirs, ours in zip(*found, strict=True):
        seen = batch.causal_4d() if ours.ndim == 4 else 1  # A hidden key's weight is 0, whatever its gradient.
        assert_near(ours * seen, theirs * seen)


@paths
def test_a_gradient_can_be_asked_for_or_hooked(options):
    batch, found = Batch(RIGHT), []
    for model in pair():
        output = model(**batch.inputs(), output_hidden_states=True, **options)
        found.append(torch.autograd.grad(output.loss, [output.logits, output.hidden_states[1]], retain_graph=True))
        output.logits.register_hook(lambda grad: 3 * grad)
        found[-1] += (gradients(model, output.loss)["model.norm.weight"],)
    for theirs, ours in zip(*found, strict=True):
        assert_near(ours, theirs)


@paths
@grids
def test_logits_can_be_edited_before_the_backward(options, grid):
    (stock, patched), batch = pair(), Batch(grid)
    output = patched(**batch.inputs(), **options)
    output.logits.div_(0.7)
    assert_near(
        *(gradients(m, x)["lm_head.weight"] for m, x in ((patched, output.loss), (stock, alone(stock, batch)[1])))
    )


@paths
@grids
def test_del_frees_the_outputs_without_the_garbage_collector(options, grid):
    patched, batch = pair()[1], Batch(grid)
    patched(**batch.inputs(), output_hidden_states=True, **options)
    gc.disable()
    try:
        output = patched(**batch.inputs(), output_hidden_states=True, **options)
        watched = list(map(weakref.ref, tensors_of(output)))
        del output
        assert [x() for x in watched] == [None] * 4
    finally:
        gc.enable()


@paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_retriever_may_normalise_before_it_masks(options, dtype):
    patched, batch = pair(LlamaModel)[1].to(dtype), Batch(LEFT)
    hidden = patched(batch.ids, batch.mask, **options)[0]
    assert hidden[~batch.real].unique().tolist() == [2**-10]
    embeddings = hidden / hidden.norm(dim=-1, keepdim=True) * batch.mask[..., None]
    assert all(x.isfinite().all() for x in (embeddings, *gradients(patched, embeddings[..., 0].sum()).values()))


@paths
@pytest.mark.parametrize("has_bias", [False, True])
def test_logits_are_zero_at_padding_when_the_head_runs_padded(options, has_bias):
    stock, batch = build(), Batch(LEFT)
    stock.lm_head.bias = torch.nn.Parameter(randn(stock.config.vocab_size)) if has_bias else None
    patched = patch_flash_attn(copy.deepcopy(stock))
    patched.lm_head.register_forward_pre_hook(lambda module, args: None)
    assert_near(patched(batch.ids, batch.mask, **options).logits, alone(stock, batch)[0])


def step(model, cache, mask):
    return model(tensor([[7], [9]]), mask, **{CACHE: cache}).logits


@modern
@pytest.mark.parametrize("use", [lambda x: x, copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_plain_training_call_is_unpadded_and_still_returns_its_cache(use):
    (stock, patched), batch = pair(), Batch(LEFT)
    cache = use(patched(batch.ids, batch.mask)[CACHE])
    assert isinstance(cache, transformers.DynamicCache)
    assert patch_info(patched).path == "whole_stack"
    mask = F.pad(batch.mask, (0, 1), value=1)
    assert_near(step(patched, cache, mask), step(stock, stock(batch.ids, batch.mask)[CACHE], mask))


@modern
def test_the_cache_of_shared_prefixes_is_stocks_or_says_why_not():
    (stock, patched), ids = pair(), tensor([[*range(1, 12), 20], [*range(1, 12), 21]])
    mask = torch.ones_like(F.pad(ids, (0, 1)))
    cache = patched(ids)[CACHE]
    assert patch_info(patched).tokens_computed == 13
    assert_near(step(patched, cache, mask), step(stock, stock(ids)[CACHE], mask))
    ids[1] = F.pad(ids[1], (1, -1))
    cache = patched(ids, ids > 0)[CACHE]
    assert patch_info(patched).tokens_computed == 12
    with pytest.raises(UnsupportedError, match="use_cache=True"):
        step(patched, cache, F.pad(ids > 0, (0, 1), value=True))


@modern
def test_gradients_pass_through_that_cache():
    batch, found = Batch(LEFT), []
    for model in pair():
        logits = step(model, model(batch.ids, batch.mask)[CACHE], F.pad(batch.mask, (0, 1), value=1))
        found.append(gradients(model, logits.square().mean())["model.layers.0.self_attn.v_proj.weight"])
    assert_near(*found)


@modern
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("use", [lambda x: x, copy.copy])
def test_a_cache_remembers_its_padding(is_training, use):
    (stock, patched), batch = (model.train(is_training) for model in pair()), Batch(LEFT)
    with pytest.raises(MaskError, match=r"cache holds padding[\s\S]*\(2, 7\)"):
        step(patched, use(patched(batch.ids, batch.mask)[CACHE]), None)
    assert_near(
        *(step(model, model(batch.ids, torch.ones_like(batch.mask))[CACHE], None) for model in (patched, stock))
    )


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("remove", [lambda m: delattr(m, "embed_tokens"), lambda m: setattr(m, "embed_tokens", None)])
def test_a_base_model_without_its_embedding_takes_embeddings(is_before, remove):
    stock, batch, embeds = build(LlamaModel), Batch(RIGHT), randn(2, 6, 32)
    model = copy.deepcopy(stock)
    for action in (remove, patch_flash_attn)[:: 1 if is_before else -1]:
        action(model)
    assert_near(*(m(inputs_embeds=embeds, attention_mask=batch.mask)[0][batch.real] for m in (model, stock)))
