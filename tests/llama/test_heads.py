"""Heads with a loss of their own, and heads that give one result for each row."""

import copy
import functools
import inspect
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from safeops import InputError, UnsupportedError
from safeops.llama import patch_flash_attn, unpatch
from tests.llama.models import LEFT, PACKED, RIGHT, Batch, alone, assert_as_alone, build, gradients, modern, pair
from tests.support import assert_near, randn, tensor


def own_loss(self, input_ids=None, attention_mask=None, labels=None, pixel_values=None):
    """As Liger's forward and many vision-language heads are written."""
    logits = self.lm_head(self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0])
    return CausalLMOutputWithPast(loss=F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits=logits)


class OwnLoss(LlamaForCausalLM):
    forward = own_loss


class ShiftsFirst(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return own_loss(self, input_ids, attention_mask, labels.clone())


class OwnNames(LlamaForCausalLM):
    def forward(self, tokens, segments, labels):
        return own_loss(self, tokens, segments, labels)


@pytest.mark.parametrize("grid", [LEFT, PACKED])
@pytest.mark.parametrize("how", ["subclass", "images", "shifts first", "own names", "instance", "class", "class first"])
def test_a_head_with_its_own_loss_gets_the_rules_labels(how, grid, monkeypatch):
    stock, batch = build(), Batch(grid)
    expected, labels = alone(stock, batch)[1], batch.labels.clone()
    if how == "class first":
        monkeypatch.setattr(LlamaForCausalLM, "forward", own_loss)
    classes = {"subclass": OwnLoss, "images": OwnLoss, "shifts first": ShiftsFirst, "own names": OwnNames}
    patched = patch_flash_attn(build(classes.get(how, LlamaForCausalLM)))
    if how == "instance":
        patched.forward = types.MethodType(own_loss, patched)
    elif how == "class":
        monkeypatch.setattr(LlamaForCausalLM, "forward", own_loss)
    images = {"pixel_values": randn(2, 3, 4, 4)} if how == "images" else {}
    loss = patched(batch.ids, batch.segments, labels=batch.labels, **images).loss
    assert_near(loss, expected)
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name)
    assert torch.equal(batch.labels, labels)


@pytest.mark.parametrize("grid", [LEFT, PACKED])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["method", "partial", "wrapper"])
def test_a_forward_on_the_instance_gets_the_rules_labels_when_called_directly(kind, when, grid):
    model, batch = build(), Batch(grid)
    if when == "after":
        patch_flash_attn(model)
    forward = types.MethodType(own_loss, model) if kind == "method" else functools.partial(own_loss, model)
    model.forward = forward
    if kind == "wrapper":
        model.forward = forward = functools.wraps(model.forward)(
            lambda *args, **kwargs: own_loss(model, *args, **kwargs)
        )
    patch_flash_attn(model)
    assert list(inspect.signature(model.forward).parameters) == [
        "input_ids",
        "attention_mask",
        "labels",
        "pixel_values",
    ]
    for each in (model, *([] if kind == "wrapper" else [copy.deepcopy(model)])):
        assert_near(each.forward(batch.ids, batch.segments, batch.labels).loss, alone(build(), batch)[1])
    unpatch(model)
    assert model.forward == forward


def test_a_forward_put_on_the_class_later_and_called_directly_is_refused_where_the_rule_matters(monkeypatch):
    patched, left, right = pair()[1], Batch(LEFT), Batch(RIGHT)
    expected = [alone(build(), batch)[1] for batch in (left, right)]
    monkeypatch.setattr(LlamaForCausalLM, "forward", own_loss)
    assert_near(patched.forward(**right.inputs()).loss, expected[1])
    with pytest.raises(UnsupportedError, match=r"patch_flash_attn\(model\) again"):
        patched.forward(**left.inputs())
    assert_near(patch_flash_attn(patched).forward(**left.inputs()).loss, expected[0])


class OwnConvention(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels, loss):
        return loss(self.lm_head(self.model(input_ids, attention_mask)[0]), labels)


def test_labels_in_a_convention_of_the_heads_own_are_left_alone():
    batch = Batch(LEFT)
    tags = (batch.ids % 2).masked_fill(~batch.real, -100)
    assert torch.equal(pair(OwnConvention)[1](batch.ids, batch.mask, tags, lambda logits, given: given), tags)


@pytest.mark.parametrize("cls", [OwnLoss, OwnNames])
@pytest.mark.parametrize(("grid", "column"), [(LEFT, 1), (RIGHT, 4)])
def test_labels_inside_the_padding_do_not_reach_a_loss_of_the_heads_own(cls, grid, column):
    batch = Batch(grid)
    with pytest.raises(InputError, match=rf"row 1, column {column}, which is inside[\s\S]*correct_labels=False"):
        pair(cls)[1](batch.ids, batch.mask, labels=batch.ids)


def test_a_head_that_skips_the_pad_id_by_itself_says_so():
    patched, batch = patch_flash_attn(build(OwnConvention), correct_labels=False), Batch(RIGHT)
    loss = patched(
        batch.ids, batch.mask, batch.ids, lambda x, y: F.cross_entropy(x[:, :-1].mT, y[:, 1:], ignore_index=0)
    )
    assert_near(loss, alone(build(), batch)[1])


class PadsOnTheRight(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        order = attention_mask.argsort(dim=1, descending=True, stable=True)
        embeds = self.model.embed_tokens(input_ids.gather(1, order))
        logits = self.lm_head(self.model(inputs_embeds=embeds, attention_mask=attention_mask.gather(1, order))[0])
        return F.cross_entropy(logits[:, :-1].mT, labels.gather(1, order)[:, 1:])


def test_a_head_that_moves_its_rows_keeps_their_labels():
    batch = Batch(LEFT)
    assert_near(pair(PadsOnTheRight)[1](**batch.inputs()), alone(build(), batch)[1])


class TakesParentsLogits(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def test_a_subclass_that_takes_its_loss_from_its_parents_logits():
    batch = Batch(PACKED)
    assert_near(pair(TakesParentsLogits)[1](batch.ids, batch.segments, batch.labels), alone(build(), batch)[1])


@modern
def test_the_loss_function_after_a_direct_call_of_the_base_model():
    patched = pair()[1]
    for batch in (Batch(LEFT), Batch(PACKED)):
        logits = patched.lm_head(patched.model(batch.ids, batch.segments)[0])
        for _ in range(2):
            assert_near(patched.loss_function(logits, batch.labels, 61), alone(build(), batch)[1])
    batch = Batch(RIGHT)  # A call of the head ends that wait.
    assert_near(
        patched.loss_function(patched(batch.ids, batch.mask).logits, batch.labels, 61), alone(build(), batch)[1]
    )


@modern
@pytest.mark.parametrize("grid", [LEFT, PACKED])
@pytest.mark.parametrize("kind", ["set before", "set after", "around ours"])
def test_a_loss_function_of_ones_own_follows_the_rule_whenever_it_is_set(grid, kind):
    def own(logits, labels, vocab_size):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    model, batch = build(), Batch(grid)
    if kind == "set before":
        model.loss_function = own
    ours = patch_flash_attn(model).loss_function
    if kind != "set before":
        model.loss_function = own if kind == "set after" else lambda **arguments: ours(**arguments)
    expected = alone(build(), batch)[1]
    assert_near(model(batch.ids, batch.segments, labels=batch.labels).loss, expected)
    logits = model.lm_head(model.model(batch.ids, batch.segments)[0])
    assert_near(model.loss_function(logits, batch.labels, 61), expected)


@modern
@pytest.mark.parametrize("grid", [LEFT, PACKED])
def test_a_loss_function_of_ones_own_keeps_labels_that_are_shifted_already(grid):
    patched, batch = pair()[1], Batch(grid)
    shifted = torch.full_like(batch.ids, -100)
    for row, columns in batch.documents:
        shifted[row, columns[:-1]] = batch.ids[row, columns[1:]]
    patched.loss_function = lambda logits, labels, vocab_size=None: F.cross_entropy(logits.mT, labels)
    expected = alone(build(), batch)[1]
    assert_near(patched(batch.ids, batch.segments, labels=shifted).loss, expected)
    patched.loss_function = lambda logits, labels: F.cross_entropy(logits.mT, labels)
    assert_near(patched.loss_function(patched.lm_head(patched.model(batch.ids, batch.segments)[0]), shifted), expected)


@modern
@pytest.mark.parametrize("scores", [[0.5, -2.0], [3, -1], [[3], [-1]]], ids=str)
@pytest.mark.parametrize("is_set_first", [False, True])
def test_labels_that_are_not_tokens_reach_a_loss_function_of_ones_own_as_they_are(scores, is_set_first):
    model, batch, scores = build() if is_set_first else pair()[1], Batch(LEFT), tensor(scores)
    model.loss_function = lambda logits, labels, vocab_size: (logits.sum((1, 2)) * labels.flatten()).sum()
    out = (patch_flash_attn(model) if is_set_first else model)(batch.ids, batch.mask, labels=scores)
    assert_near(out.loss, (alone(build(), batch)[0].sum((1, 2)) * scores.flatten()).sum())


def test_a_head_that_is_given_another_patched_base_model():
    (stock, patched), batch = pair(), Batch(LEFT)
    patched.model = pair()[1].model
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))


class ImageFirst(LlamaForCausalLM):
    """Puts an image before each row's text, whose first token is then a target."""

    def forward(self, input_ids, attention_mask, labels, images):
        at = F.one_hot(attention_mask.argmax(1), input_ids.shape[1] + 1).bool()
        embeds = torch.where(at[..., None], images, F.pad(self.model.embed_tokens(input_ids), (0, 0, 1, 0)))
        mask, labels = F.pad(attention_mask, (1, 0)) + at, F.pad(labels, (1, 0), value=-100)
        return super().forward(inputs_embeds=embeds, attention_mask=mask, labels=labels)


def test_text_that_follows_an_image_keeps_its_first_target():
    (stock, patched), batch, images = pair(ImageFirst), Batch(LEFT), randn(2, 1, 32)
    total = 0
    for row, columns in batch.documents:
        ids = batch.ids[row, columns][None]
        total = total + stock(ids, torch.ones_like(ids), ids, images[row][None]).loss * len(columns)
    assert_near(patched(batch.ids, batch.mask, batch.labels, images).loss, total / 9)


class TwoBatches(LlamaForCausalLM):
    def forward(self, batches, in_turn):
        logits = (self.lm_head(self.model(batch.ids, batch.segments)[0]) for batch in batches)
        pairs = zip(logits if in_turn else list(logits), batches, strict=True)
        return [self.loss_function(x, batch.labels, vocab_size=61) for x, batch in pairs]


@modern
def test_a_head_that_runs_two_batches():
    patched, batches = patch_flash_attn(build(TwoBatches)), [Batch(LEFT), Batch(PACKED)]
    for loss, batch in zip(patched(batches, in_turn=True), batches, strict=True):
        assert_near(loss, alone(build(), batch)[1])
    with pytest.raises(UnsupportedError, match="several batches"):
        patched(batches, in_turn=False)
    right_padded = [Batch(RIGHT), Batch(RIGHT[::-1])]  # Either batch's padding leaves these labels as they are.
    for loss, batch in zip(patched(right_padded, in_turn=False), right_padded, strict=True):
        assert_near(loss, alone(build(), batch)[1])


def question_answering():
    if not hasattr(transformers, "LlamaForQuestionAnswering"):
        pytest.skip("this transformers has no such head")
    return transformers.LlamaForQuestionAnswering


@pytest.mark.parametrize("grid", [LEFT, RIGHT])
@pytest.mark.parametrize("return_dict", [False, True])
def test_question_answering_takes_its_softmax_over_real_tokens(grid, return_dict):
    (stock, patched), batch = pair(question_answering()), Batch(grid)
    starts, ends, first = tensor([1, 0]), tensor([4, 2]), batch.mask.argmax(1)
    spans = {"start_positions": starts + first, "end_positions": ends + first}
    loss, start_logits, *_ = patched(batch.ids, batch.mask, **spans, return_dict=return_dict)[:3]
    expected = 0
    for row, columns in batch.documents:
        out = stock(batch.ids[row, columns][None], start_positions=starts[[row]], end_positions=ends[[row]])
        assert_near(start_logits[row].softmax(0)[columns], out.start_logits[0].softmax(0))
        expected = expected + out.loss / 2
    assert_near(loss, expected)
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name, scale=1e-2)


def test_an_answer_past_the_end_of_its_row_is_ignored_as_for_that_row_alone():
    (stock, patched), batch = pair(question_answering()), Batch(RIGHT)
    spans = {"start_positions": tensor([1, 4]), "end_positions": tensor([2, 5])}
    expected = stock(batch.ids[:1], **{name: x[:1] for name, x in spans.items()}).loss
    assert_near(patched(batch.ids, batch.mask, **spans).loss, expected)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
def test_packed_documents_are_refused_where_a_row_has_one_result(head):
    cls = question_answering() if "Question" in head else transformers.LlamaForSequenceClassification
    batch = Batch(PACKED)
    with pytest.raises(UnsupportedError, match="a row of its own"):
        pair(cls)[1](batch.ids, batch.segments)


@pytest.mark.parametrize("fused_loss", [False, True])
def test_an_interrupted_call_leaves_nothing_behind(fused_loss):
    stock, patched, batch = build(), patch_flash_attn(build(), fused_loss=fused_loss), Batch(PACKED)

    def interrupt(*unused):
        raise KeyboardInterrupt

    with patched.model.norm.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        patched(**Batch(LEFT).inputs())
    assert patched.model(batch.ids[:1, :3])[0].shape == (1, 3, 32)
    assert_near(patched.forward(batch.ids, batch.segments, labels=batch.labels).loss, alone(stock, batch)[1])
    assert_as_alone(stock, patched.eval(), batch, patched(batch.ids, batch.segments, labels=batch.labels))
