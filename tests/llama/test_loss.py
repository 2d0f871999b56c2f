"""No token is predicted from padding or from another document."""

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaForCausalLM, LlamaForSequenceClassification

from safeops.llama import patch_flash_attn, unpatch
from tests.llama.models import LEFT, PACKED, PATHS, RIGHT, Batch, alone, assert_as_alone, build, modern, pair
from tests.support import assert_near, tensor
from tests.versions import since

paths = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)


@paths
def test_stock_predicts_from_left_padding_and_the_patch_does_not(options):
    (stock, patched), batch = pair(), Batch(LEFT)
    true = alone(stock, batch)[1]
    theirs = stock(**batch.inputs())
    from_padding = F.cross_entropy(theirs.logits[1, 2], batch.ids[1, 3])
    assert_near(theirs.loss, (7 * true + from_padding) / 8)
    assert_near(patched(**batch.inputs(), **options).loss, true)
    assert_near(patched(batch.ids, batch.mask, labels=batch.ids, **options).loss, true)


@paths
def test_a_label_on_the_first_pad_teaches_stopping(options):
    (stock, patched), batch = pair(), Batch(RIGHT)
    without = patched(**batch.inputs(), **options).loss
    batch.labels[1, 3] = 0
    assert_near(patched(**batch.inputs(), **options).loss, stock(**batch.inputs()).loss)
    assert abs(without - stock(**batch.inputs()).loss) > 1e-3


@paths
def test_nothing_is_predicted_from_a_hole(options):
    (stock, patched), batch = pair(), Batch([[1, 1, 0, 0, 1, 1]])
    logits = stock(batch.ids, batch.mask).logits[0]
    expected = F.cross_entropy(logits[[0, 1, 4]], batch.ids[0, [1, 2, 5]])
    assert_near(patched(batch.ids, batch.mask, labels=batch.ids, **options).loss, expected)


@paths
@pytest.mark.parametrize("items", [20, tensor(20)])
@modern
def test_shift_labels_and_num_items_in_batch(options, items):
    (stock, patched), batch = pair(), Batch(PACKED)
    shifted = F.pad(batch.labels[:, 1:], (0, 1), value=-100)
    extra = {"labels": batch.ids, "shift_labels": shifted, "num_items_in_batch": items}
    assert_near(patched(batch.ids, batch.segments, **extra, **options).loss, alone(stock, batch)[1] * 6 / 20)


@pytest.mark.parametrize("items", [0, tensor(0)])
@modern
def test_a_step_with_no_targets(items):
    assert pair()[1](**Batch([[0, 0]]).inputs(), num_items_in_batch=items).loss == 0


@paths
@pytest.mark.parametrize("keep", [1, 4, tensor([0, 2, 3])])
@since(4, 49)
def test_logits_to_keep(options, keep):
    (stock, patched), batch = pair(), Batch([*LEFT, RIGHT[1]])
    columns = slice(-keep, None) if isinstance(keep, int) else keep
    logits = alone(stock, batch)[0][:, columns]
    targets = F.pad(batch.labels[:, 1:], (0, 1), value=-100)[:, columns]
    out = patched(**batch.inputs(), shift_labels=targets, logits_to_keep=keep, **options)
    counted = batch.real[:, columns] & (targets != -100)
    assert_near(out.logits, logits)
    assert_near(
        out.loss,
        F.cross_entropy(logits[counted], targets[counted], reduction="sum") / counted.sum().clamp(min=1),
    )


def test_the_rule_holds_when_forward_is_called_directly():
    (stock, patched), batch = pair(), Batch(PACKED)
    assert_as_alone(stock, patched, batch, patched.forward(batch.ids, batch.segments, labels=batch.labels))


def test_the_rule_holds_with_a_head_replaced_after_patching():
    (stock, patched), batch = pair(), Batch(PACKED)
    for model in (stock, patched):
        model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


class Rebuilds(LlamaForCausalLM):
    def forward(self, input_ids, segments, labels):
        embeds = self.model.embed_tokens(input_ids)
        return super().forward(inputs_embeds=embeds, attention_mask=segments, labels=labels)


def test_the_rule_holds_for_a_subclass_that_rebuilds_the_batch():
    batch, patched = Batch(PACKED), patch_flash_attn(build(Rebuilds))
    assert_as_alone(build(), patched, batch, patched(batch.ids, batch.segments, batch.labels))


class TwoLosses(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, scale):
        logits = self.lm_head(self.model(input_ids, attention_mask)[0])
        logits = logits * scale if scale else logits
        return [self.loss_function(logits, labels, vocab_size=61) for _ in range(2)]


@pytest.mark.parametrize("scale", [None, 1])
@modern
def test_the_rule_holds_for_each_of_several_losses(scale):
    for loss in patch_flash_attn(build(TwoLosses))(**Batch(LEFT).inputs(), scale=scale):
        assert_near(loss, alone(build(), Batch(LEFT))[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_edited_in_place_give_their_own_loss(mode):
    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(lambda _, args, out: out.div_(4))
    with mode():
        assert_near(*(model(**Batch(RIGHT).inputs()).loss for model in models))


def test_a_second_derivative():
    results = []
    for model in pair():
        weight = model.model.layers[-1].mlp.up_proj.weight
        (grad,) = torch.autograd.grad(model(**Batch(RIGHT).inputs()).loss, weight, create_graph=True)
        results += torch.autograd.grad(grad.square().sum(), weight)
    assert_near(results[1], results[0])


@modern
def test_a_users_loss_function_gets_padded_logits_and_the_rules_labels():
    model, batch, seen = build(), Batch(PACKED), {}

    def own(logits, labels, vocab_size):
        seen.update(shape=logits.shape, labels=labels)
        return logits.sum()

    model.loss_function = own
    patch_flash_attn(model)(batch.ids, batch.segments, labels=batch.labels)
    assert seen["shape"] == (2, 6, 61)
    assert (seen["labels"][:, 1:] != -100).int().tolist() == [[1, 0, 1, 1, 0], [1, 1, 0, 0, 1]]
    unpatch(model)
    assert model.loss_function is own


def test_the_head_alone_is_not_confused_with_an_earlier_batch():
    patched, batch = pair()[1], Batch(RIGHT)
    hidden = patched.model(batch.ids, batch.mask)[0]
    other = torch.ones_like(hidden)
    assert_near(patched.lm_head(other), F.linear(other, patched.lm_head.weight))
    hidden += 1
    assert_near(patched.lm_head(hidden), F.linear(hidden, patched.lm_head.weight))


@pytest.mark.parametrize("grid", [LEFT, RIGHT])
def test_a_classifier_pools_the_last_real_token_even_without_ids(grid):
    (stock, patched), batch = pair(LlamaForSequenceClassification), Batch(grid)
    expected = torch.cat([stock(batch.ids[row, columns][None]).logits for row, columns in batch.documents])
    assert_near(patched(batch.ids, batch.mask).logits, expected)
    assert_near(
        patched(inputs_embeds=patched.model.embed_tokens(batch.ids), attention_mask=batch.mask).logits,
        expected,
    )
