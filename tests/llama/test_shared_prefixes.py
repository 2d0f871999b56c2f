"""Rows that begin alike: the same results from fewer tokens, and every reason to stand aside."""

import copy
import importlib.util

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops.attention import _shared
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import Batch, alone, assert_as_alone, build, causal_lm, gradients, modern, pair, projected_rows
from tests.llama.test_families import FAMILIES
from tests.llama.tiny import served_types, tiny_model
from tests.support import assert_near, host_syncs, tensor
from tests.versions import VERSION, since


def batch_of(rows, left=()):
    """`rows` are lists of documents, and `left` the padding before each row."""
    margins = [*left, *[0] * len(rows)]
    numbers = [
        [0] * n + [i + 1 for i, own in enumerate(row) for _ in own] for row, n in zip(rows, margins, strict=False)
    ]
    batch = Batch([row + [0] * (max(map(len, numbers)) - len(row)) for row in numbers])
    batch.ids[batch.real] = tensor([token for row in rows for own in row for token in own])
    batch.labels = batch.ids.masked_fill(~batch.real, -100)
    return batch


PROMPT = list(range(3, 15))


def grouped():
    """48 tokens, of which 22 are distinct."""
    return batch_of(
        [[[*PROMPT, 20, 21, 22]], [[*PROMPT, 20, 30]], [[*PROMPT]], [[*PROMPT[:1], *range(40, 46)]]], [0, 2]
    )


def counts(model):
    return patch_info(model).tokens_given, patch_info(model).tokens_computed


@st.composite
def forests(draw):
    documents = []
    for _ in range(draw(st.integers(2, 7))):
        stem = draw(st.sampled_from([[], *documents]))
        stem = stem[: draw(st.integers(len(stem) // 2, len(stem)))]
        documents.append(stem + draw(st.lists(st.integers(1, 3), min_size=0 if stem else 1, max_size=6)))
    rows = [[]]
    for document in draw(st.permutations(documents)):
        rows += [[]] if rows[-1] and draw(st.booleans()) else []
        rows[-1].append(document)
    return rows, draw(st.lists(st.integers(0, 3), min_size=len(rows), max_size=len(rows)))


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_random_trees_are_as_if_each_row_were_alone(family, monkeypatch):
    monkeypatch.setattr(_shared, "_LEAST_GAIN", -100)  # Share whatever can be shared.
    stock, patched = pair(causal_lm(family), **FAMILIES.get(family, {}))

    @settings(max_examples=settings().max_examples // 2)
    @given(forests(), st.booleans())
    def check(forest, has_positions):
        batch = batch_of(*forest)
        output = patched(batch.ids, batch.segments, batch.positions if has_positions else None, labels=batch.labels)
        assert_as_alone(stock, patched, batch, output)
        prefixes = [tuple(own[:end]) for row in forest[0] for own in row for end in range(1, len(own) + 1)]
        assert counts(patched) == (len(prefixes), len(set(prefixes)))

    check()


@pytest.mark.parametrize("way", ["plain", "fused", "checkpointed", "reentrant"])
def test_one_sync_and_fewer_tokens(way):
    (stock, patched), batch = pair(), grouped()
    patch_flash_attn(patched, fused_loss=way == "fused")
    if way in ("checkpointed", "reentrant"):
        patched.gradient_checkpointing_enable(*([{"use_reentrant": way == "reentrant"}] if VERSION >= (4, 35) else []))
        patched.enable_input_require_grads()
    with host_syncs() as syncs:
        loss = patched(**batch.inputs()).loss
    assert (len(syncs), counts(patched), patch_info(patched).why_not_shared) == (1, (48, 22), None)
    assert_near(loss, expected := alone(stock, batch)[1])
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name)


@pytest.mark.parametrize("name", sorted(n for n, family in served_types().items() if not family.recurrent))
@pytest.mark.slow
def test_every_family(name):
    stock, batch = tiny_model(name).eval(), grouped()
    patched = patch_flash_attn(copy.deepcopy(stock))
    output = patched(**batch.inputs(), use_cache=False)
    assert counts(patched) == (48, 22) or hasattr(stock.config, "text_config")  # Those embed their ids themselves.
    whole = patch_flash_attn(stock, share_prefixes=False)(**batch.inputs(), use_cache=False)  # The sweep proves this.
    assert_near(output.logits, whole.logits)
    assert_near(output.loss, whole.loss)


@modern
@torch.no_grad()
def test_hidden_states_kept_logits_and_a_reward_models_scores():
    batch, options = grouped(), {"use_cache": False, "output_hidden_states": True}
    keep = {"logits_to_keep" if VERSION >= (4, 49) else "num_logits_to_keep": 3}
    for cls, more in ((transformers.LlamaForCausalLM, keep), (transformers.LlamaForSequenceClassification, {})):
        shared, whole = (patch_flash_attn(build(cls), share_prefixes=is_on) for is_on in (True, False))
        actual, expected = (model(batch.ids, batch.mask, **options, **more) for model in (shared, whole))
        assert (counts(shared), counts(whole)) == ((48, 22), (48, 48))
        assert_near(actual.logits, expected.logits)
        assert_near(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))


def alike():
    """Four rows without padding: 52 tokens, of which 16 are distinct."""
    return batch_of([[[*PROMPT, last]] for last in range(20, 24)])


@pytest.mark.parametrize(("make", "distinct"), [(grouped, 22), (alike, 16)])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_the_head_runs_once_for_all_the_copies_of_a_token(family, make, distinct):
    (stock, patched), batch = pair(causal_lm(family), **FAMILIES.get(family, {})), make()
    with projected_rows() as rows:
        output, (logits, *_) = patched(**batch.inputs()), patched(batch.ids, batch.mask, return_dict=False)
    assert set(rows) == {distinct}
    assert_near(logits, output.logits)
    assert_as_alone(stock, patched, batch, output)


@pytest.mark.parametrize("make", [grouped, alike])
def test_each_copy_has_logits_and_gradients_of_its_own(make):
    batch, found = make(), []
    for is_on in (True, False):
        output = patch_flash_attn(build(), share_prefixes=is_on)(**batch.inputs())
        output.logits.retain_grad()
        output.loss.backward()
        output.logits.detach()[0] += 1
        found.append(torch.stack((output.logits, output.logits.grad)))
    assert_near(*found)


def test_a_head_with_dropout_runs_on_every_copy():
    model, batch = build(), alike()
    model.lm_head = torch.nn.Sequential(torch.nn.Dropout(0.5), model.lm_head)
    logits = patch_flash_attn(model)(batch.ids).logits
    assert counts(model) == (52, 16)
    assert not torch.allclose(logits[0, :12], logits[1, :12])


@since(4, 53)
def test_the_balancing_loss_counts_every_copy():
    stock, batch = tiny_model("qwen3_moe"), grouped()
    patched = patch_flash_attn(copy.deepcopy(stock))
    actual, expected = (model(**batch.inputs(), output_router_logits=True).aux_loss for model in (patched, stock))
    assert counts(patched) == (48, 22)
    assert_near(actual, expected)
    assert_near(*(gradients(m, x)["model.layers.0.mlp.gate.weight"] for m, x in ((patched, actual), (stock, expected))))


def neftune(model):
    has_moved = importlib.util.find_spec("transformers.integrations.neftune")
    module = importlib.import_module(f"transformers.{'integrations.neftune' if has_moved else 'trainer_utils'}")
    model.model.embed_tokens.neftune_noise_alpha = 5
    model.model.embed_tokens.register_forward_hook(module.neftune_post_forward_hook)


def with_noisy_lookup(model):
    table = model.model.embed_tokens
    table.forward = lambda ids: torch.nn.functional.dropout(table.weight[ids])


def with_dropout_module(model):
    model.model.layers[1].mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.1))


@pytest.mark.parametrize(
    ("name", "changes", "edit", "reason"),
    [
        pytest.param("llama", {"attention_dropout": 0.1}, None, "attention_dropout=0.1", marks=since(4, 36)),
        ("llama", {}, with_dropout_module, "act_fn.1 has p=0.1"),
        ("starcoder2", {"residual_dropout": 0.1}, None, "residual_dropout=0.1"),
        ("phi", {"resid_pdrop": 0.1}, None, "resid_dropout has p=0.1"),
        ("mixtral", {"router_jitter_noise": 0.1}, None, "jitter_noise=0.1"),
        ("llama", {}, lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.RReLU()), "a RReLU"),
        pytest.param("llama", {}, neftune, "neftune", marks=since(4, 35)),
        ("llama", {}, with_noisy_lookup, "the embedding has a Embedding"),
        ("llama", {}, lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Softmin(1)), "Softmin"),
        ("phimoe", {"router_jitter_noise": 0.0}, None, "training=True"),
        ("llama", {}, lambda model: model.model.embed_tokens.register_forward_hook(lambda *_: None), "embedding"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, None, "rotary scaling"),
        pytest.param("gemma3_text", {"use_bidirectional_attention": True}, None, "not causal", marks=since(4, 57)),
        ("qwen3_next", {}, None, "recurrent"),
    ],
)
def test_it_stands_aside_where_copies_would_differ(name, changes, edit, reason):
    if name not in served_types():
        pytest.skip("not served on this transformers")
    model = patch_flash_attn(tiny_model(name, **changes)).train()
    if edit:
        edit(model)
    model(**grouped().inputs(), use_cache=False)
    assert reason in patch_info(model).why_not_shared
    assert patch_info(model).tokens_computed >= 48


@modern
def test_each_row_gets_the_gradient_of_its_own_hidden_states():
    batch, found = grouped(), []
    for is_on in (True, False):
        output = patch_flash_attn(build(), share_prefixes=is_on)(**batch.inputs(), output_hidden_states=True)
        found.append(torch.autograd.grad(output.loss, output.hidden_states[1])[0])
    assert_near(*found)


@since(4, 36)
def test_dropout_that_is_not_active_is_no_obstacle():
    model = patch_flash_attn(build(attention_dropout=0.1)).eval()
    model(**grouped().inputs(), use_cache=False)
    assert counts(model) == (48, 22)


def test_embeddings_and_too_little_in_common():
    model, batch = pair()[1], grouped()
    model(inputs_embeds=model.model.embed_tokens(batch.ids), attention_mask=batch.mask)
    assert (counts(model), patch_info(model).why_not_shared) == ((48, 48), "the input is not plain token ids")
    model(**batch_of([[[1, *PROMPT]], [[1, *reversed(PROMPT)]]]).inputs())
    assert "too few to pay" in patch_info(model).why_not_shared


def test_gradients_repeat_bit_for_bit():
    model, batch, was = pair()[1], grouped(), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = (gradients(model, model(**batch.inputs()).loss) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(was)
    assert counts(model) == (48, 22)
    assert all(torch.equal(first[name], second[name]) for name in first)


@since(4, 53)
@pytest.mark.slow
def test_a_compiled_layer_does_not_recompile_for_what_is_shared():
    (stock, patched), graphs = pair(), []
    torch.compiler.reset()
    for layer in patched.model.layers:
        layer.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True, dynamic=True)
    unshared, other = Batch([[1] * 9, [1] * 4 + [0] * 5]), batch_of([[PROMPT], [PROMPT], [[*PROMPT, 9]]])
    seen = []
    for batch in (unshared, grouped(), other):
        assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
        seen.append((len(graphs), counts(patched)))
    assert seen == [(seen[0][0], each) for each in ((13, 13), (48, 22), (37, 13))]
    torch.compiler.reset()
