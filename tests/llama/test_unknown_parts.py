"""What the patch does not recognise, it honours or refuses: hooks, modules, attention functions and caches."""

import pytest
import torch
import transformers
from torch import nn

from safeops import UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, RIGHT, Batch, alone, assert_as_alone, build, causal_lm, modern, pair
from tests.support import DEVICE, assert_near, host_syncs
from tests.versions import VERSION, since


def steer(module, args, output):
    hidden = (output[0] if isinstance(output, tuple) else output).clone()
    hidden[:, -1] += 3
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return steer(self, x, self.inner(x))


def steer_input(module, args):
    return (steer(module, args, args[0]),)


EDITS = {
    "layer": lambda model: model.model.layers[0].register_forward_hook(steer),
    "projection": lambda model: model.model.layers[1].mlp.up_proj.register_forward_pre_hook(steer_input),
    "norm": lambda model: model.model.norm.register_forward_hook(steer),
    "module": lambda model: setattr(model.model.layers[0], "mlp", Steered(model.model.layers[0].mlp)),
    "head": lambda model: model.lm_head.register_forward_pre_hook(steer_input),
    "head module": lambda model: setattr(model, "lm_head", Steered(model.lm_head)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("fused_loss", [False, True])
def test_an_edit_of_the_last_column_reaches_every_row(edit, fused_loss):
    (stock, patched), batch = pair(), Batch(LEFT)
    patch_flash_attn(patched, fused_loss=fused_loss)
    for model in (stock, patched):
        EDITS[edit](model)
    logits, loss = alone(stock, batch)
    assert_near(patched(**batch.inputs()).loss, loss)
    info = patch_info(patched)
    assert info.fused_loss == (fused_loss and "head" not in edit)
    assert (info.path == "whole_stack") == ("head" in edit)
    assert "head" in edit or "steer" in info.reason.lower()
    assert_near(patched(batch.ids, batch.mask).logits, logits)


def test_a_hook_on_the_base_model_sees_its_padded_output():
    (stock, patched), batch, shapes = pair(), Batch(LEFT), []
    patched.model.register_forward_hook(lambda module, args, output: shapes.append(output[0].shape))
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
    assert (shapes, patch_info(patched).path) == ([(2, 6, 32)], "whole_stack")


@pytest.mark.parametrize("kind", ["backward", "every module"])
def test_other_kinds_of_hook_count_too(kind):
    patched, shapes = pair()[1], set()
    if kind == "backward":
        handle = patched.model.norm.register_full_backward_hook(lambda module, _, grads: shapes.add(grads[0].shape))
    else:
        handle = nn.modules.module.register_module_forward_hook(
            lambda module, args, output: shapes.add(output.shape) if module is patched.model.norm else None
        )
    with handle:
        patched(**Batch(LEFT).inputs()).loss.backward()
    assert shapes == {(2, 6, 32)}
    patched(**Batch(LEFT).inputs())
    assert patch_info(patched).path == "whole_stack"


@pytest.mark.parametrize(
    ("family", "changes"), [("Llama", {}), pytest.param("Mistral", {"sliding_window": 2}, marks=since(4, 53))]
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_documents_and_the_loss_rule_hold_under_a_hook(family, changes, checkpointing):
    (stock, patched), batch = pair(causal_lm(family), **changes), Batch(PACKED)
    patched.model.layers[0].register_forward_pre_hook(lambda *unused: None)
    patched.model.layers[1].mlp.register_forward_hook(lambda *unused: None)
    if checkpointing:
        patched.gradient_checkpointing_enable()
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))
    assert patch_info(patched).path == "per_layer"


def test_a_hook_that_cannot_see_the_mask_costs_no_sync():
    patched, inputs = pair()[1], Batch(LEFT).inputs()
    patched.model.layers[0].register_forward_hook(steer)
    with host_syncs() as syncs:
        patched(**inputs)
    assert len(syncs) == 1


def test_one_of_torchs_own_modules_that_mixes_tokens():
    (stock, patched), batch = pair(), Batch([[1] * 4] * 2)
    mixer = nn.TransformerEncoderLayer(32, 2, 8, dropout=0.0, batch_first=True, device=DEVICE)
    for model in (stock, patched):
        model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, mixer)
    assert_near(patched(batch.ids).logits, stock(batch.ids).logits)


@modern
@pytest.mark.parametrize("how", ["hook before", "hook after", "class", "rotate_half"])
def test_someone_elses_change_to_the_rotation(how, monkeypatch):
    stock, model, batch, modeling = build(), build(), Batch(RIGHT), transformers.models.llama.modeling_llama
    patch_flash_attn(model) if how != "hook before" else None
    if "hook" in how:
        for rotary in (stock.model.rotary_emb, model.model.rotary_emb):
            rotary.register_forward_hook(lambda module, args, angles: (angles[0], angles[1].flip(-1)))
    elif how == "class":
        forward = modeling.LlamaRotaryEmbedding.forward
        monkeypatch.setattr(modeling.LlamaRotaryEmbedding, "forward", lambda *a, **k: forward(*a, **k)[::-1])
    else:
        monkeypatch.setattr(modeling, "rotate_half", lambda x: x.flip(-1))
    assert_near(patch_flash_attn(model)(batch.ids, batch.mask).logits, alone(stock, batch)[0])


@modern
def test_a_replaced_eager_attention_is_refused(monkeypatch):
    patched = pair()[1]
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", lambda *args: None)
    with pytest.raises(UnsupportedError, match="outside transformers"):
        patched(**Batch(LEFT).inputs())


def test_recording_hidden_states_costs_no_unpadding():
    patched = pair()[1]
    for _ in range(2):  # transformers adds its hooks in the first call.
        patched(**Batch(LEFT).inputs(), output_hidden_states=True)
        assert patch_info(patched).path == "whole_stack"


def prune(columns):
    """As FastV and its like do before a layer."""

    def hook(module, args, kwargs):
        mask = kwargs["attention_mask"][:, :, columns][..., columns]
        angles = tuple(x[:, columns] for x in kwargs["position_embeddings"])
        cut = {
            "attention_mask": mask,
            "position_embeddings": angles,
            "position_ids": kwargs["position_ids"][:, columns],
        }
        return (args[0][:, columns], *args[1:]), kwargs | cut

    return hook


@modern
@pytest.mark.parametrize("grid", [RIGHT, [[1, 1, 1, 2, 2, 2]] * 2], ids=["padded", "packed"])
def test_a_hook_that_prunes_tokens(grid):
    (stock, patched), batch, columns = pair(), Batch(grid), [0, 2, 3, 5]
    for model in (stock, patched):
        model.model.layers[1].register_forward_pre_hook(prune(columns), with_kwargs=True)
    sees = batch.causal_4d() & (batch.segments[:, None, :, None] == batch.segments[:, None, None])
    mask = torch.zeros(sees.shape, device=DEVICE).masked_fill(~sees, -1e30)
    expected = stock(batch.ids, mask, batch.positions, use_cache=False).logits
    kept = batch.real[:, columns]
    assert_near(patched(batch.ids, batch.segments, use_cache=False).logits[kept], expected[kept])


@modern
def test_a_hook_that_edits_the_mask():
    (stock, patched), batch = pair(), Batch(RIGHT)

    def knock_out(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[:, :, 2:, 1] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    for model in (stock, patched):
        model.model.layers[1].self_attn.register_forward_pre_hook(knock_out, with_kwargs=True)
    actual, expected = (model(batch.ids, batch.mask).logits[batch.real] for model in (patched, stock))
    assert_near(actual, expected)


@modern
def test_an_attention_function_installed_after_patching_is_refused(monkeypatch):
    patched, functions = pair(attn_implementation="sdpa")[1], transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    with monkeypatch.context() as context:
        context.setitem(getattr(functions, "_global_mapping", functions), "sdpa", lambda *args, **kwargs: None)
        with pytest.raises(UnsupportedError, match="sequence parallelism"):
            patched(**Batch(LEFT).inputs())
    assert_near(patched(**Batch(LEFT).inputs()).loss, alone(build(), Batch(LEFT))[1])


@pytest.mark.cpu_only
@pytest.mark.skipif(not hasattr(transformers, "ContinuousBatchingConfig"), reason="needs a later transformers")
def test_continuous_batching_gives_stocks_tokens():
    def generate(model):
        results = model.eval().generate_batch(
            [[5, 6, 7, 8], [9, 10], [11, 12, 13]],
            generation_config=transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64),
            progress_bar=False,
        )
        return [result.generated_tokens for result in results.values()]

    stock, patched = pair()
    expected = generate(stock)
    assert (generate(patched), list(map(len, expected))) == (expected, [3, 3, 3])
    assert patch_info(patched).path == "stock"
    assert_as_alone(stock.train(), patched.train(), Batch(LEFT), patched(**Batch(LEFT).inputs()))


@pytest.mark.skipif(VERSION < (5, 3), reason="the config's is_causal came later")
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_bidirectional_window_is_as_wide_as_stocks(use_cache):
    (stock, patched), batch = pair(causal_lm("Mistral"), is_causal=False, sliding_window=2), Batch(LEFT)
    assert_near(patched(batch.ids, batch.mask, use_cache=use_cache).logits, alone(stock, batch)[0])
