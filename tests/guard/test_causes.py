"""The causes that people report, in real models, and the advice for each."""

import contextlib
import math
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from safeops import InputError, PositionError
from safeops.guard import guard_indices
from safeops.loss import linear_cross_entropy
from tests.guard.models import BERT, IDS, TINY, llama
from tests.support import DEVICE, randn, tensor
from tools import simcuda


@pytest.fixture(params=["model", "block"])
def guard(request):
    return lambda model: guard_indices(model if request.param == "model" else None)


def refusal(guard, model, call):
    with guard(model.to(DEVICE)), pytest.raises(InputError) as caught:
        call()
    return str(caught.value)


def bert(head):
    return getattr(transformers, f"BertFor{head}")(transformers.BertConfig(**BERT, intermediate_size=32))


class Own(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_a_token_past_the_vocabulary(guard):
    model = TINY["GPT2"]()
    text = refusal(guard, model, lambda: model(tensor([[5, 50]])))
    assert "50 at row 0, column 1" in text
    assert "in GPT2LMHeadModel.transformer.wte" in text
    assert "resize_token_embeddings" in text


@pytest.mark.parametrize("name", ["GPT2", "OPT", "Roberta"])
def test_an_input_longer_than_the_positions(guard, name):
    model = TINY[name]()
    assert "truncation=True" in refusal(guard, model, lambda: model(IDS.repeat(1, 3 if name == "Roberta" else 4)))


@pytest.mark.parametrize(("name", "longest"), [("GPT2", 12), ("OPT", 12), ("Roberta", 10)])
def test_the_advised_length_is_the_longest_that_works(guard, name, longest):
    model, ids = TINY[name](), torch.full((1, longest + 1), 5, device=DEVICE)
    assert f"max_length of at most {longest} " in refusal(guard, model, lambda: model(ids))
    model(ids[:, 1:])


@pytest.mark.parametrize("name", ["pos_emb", "position_embedding_table", "positional_encoding"])
def test_a_position_table_of_ones_own(guard, name):
    model = nn.Sequential()
    model.add_module(name, nn.Embedding(4, 2))
    assert "longer than the 4 positions" in refusal(guard, model, lambda: model(torch.arange(5, device=DEVICE)))


def test_one_output_for_two_classes(guard):
    model = nn.CrossEntropyLoss()
    assert "BCEWithLogitsLoss" in refusal(guard, model, lambda: model(randn(2, 1), tensor([0, 1])))


def test_an_empty_tensor(guard):
    model = Own(lambda x: x.gather(1, tensor([[0]])))
    assert "is empty" in refusal(guard, model, lambda: model(randn(1, 0)))


def test_bert_is_told_to_truncate_and_not_to_rotate():
    model = TINY["Bert"]().to(DEVICE)
    with guard_indices(model), pytest.raises(PositionError, match="truncation=True") as caught:
        model(IDS.repeat(1, 4), attention_mask=torch.ones_like(IDS).repeat(1, 4))
    assert "Rotary" not in str(caught.value)


def test_a_segment_that_the_model_lacks(guard):
    model = TINY["Bert"]()
    text = refusal(guard, model, lambda: model(IDS, token_type_ids=torch.full_like(IDS, 2)))
    assert "type_vocab_size" in text
    assert "resize" not in text


def test_a_table_that_is_no_vocabulary(guard):
    model = nn.Sequential(nn.Embedding(3, 2))
    assert "at least 8 rows (num_embeddings)" in refusal(guard, model, lambda: model(tensor([7])))


@pytest.mark.parametrize(("label", "advice"), [(3, "at least 4 (num_labels)"), (2, "count from 1")])
def test_a_class_label_out_of_range(guard, label, advice):
    model = bert("SequenceClassification")
    text = refusal(guard, model, lambda: model(IDS, labels=tensor([0, label])))
    assert f"target has {label} at index 1, but there are 2 classes" in text
    assert "in BertForSequenceClassification," in text
    assert advice in text


@pytest.mark.parametrize(("label", "advice"), [(-1, "replace it with -100"), (50, "resize_token_embeddings")])
def test_a_token_label_out_of_range(guard, label, advice):
    model = bert("MaskedLM")
    assert advice in refusal(guard, model, lambda: model(IDS, labels=torch.full_like(IDS, label)))


def test_soft_targets_are_not_told_to_become_integers():
    x, weight = randn(2, 4), randn(3, 4)
    with pytest.raises(InputError, match=r"integers\. A cast would destroy soft targets"):
        linear_cross_entropy(x, weight, randn(2, 3).softmax(1))
    with pytest.raises(InputError, match=r"dtype=torch\.long"):
        linear_cross_entropy(x, weight, tensor([0.0, 2.0]))


def test_the_255_of_a_segmentation_mask(guard):
    model = Own(F.cross_entropy)
    assert "ignore_index=255" in refusal(guard, model, lambda: model(randn(1, 3, 1, 2), tensor([[[0, 255]]])))


def test_the_models_own_gather(guard):
    model = nn.Sequential(Own(lambda x: x.gather(1, tensor([[0], [-100]]))))
    text = refusal(guard, model, lambda: model(randn(2, 3)))
    assert "in Sequential.0," in text
    assert "replace it with 0" in text


def test_an_edge_to_a_missing_node(guard):
    model = Own(lambda x, edge_index: torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]]))
    assert "An edge likely" in refusal(guard, model, lambda: model(randn(3, 2), tensor([[0, 1], [1, 3]])))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_an_edge_to_a_missing_node_in_pyg(guard):
    model = pytest.importorskip("torch_geometric.nn").GCNConv(2, 2)
    assert "An edge likely" in refusal(guard, model, lambda: model(randn(3, 2), tensor([[0, 1], [1, 3]])))


@pytest.mark.parametrize(
    ("prediction", "target", "advice"),
    [(math.nan, 1.0, "diverged"), (2.5, 1.0, "with_logits"), (1.0000001, 1.0, "clamp"), (0.5, 255.0, "Divide a mask")],
)
def test_binary_cross_entropy(guard, prediction, target, advice):
    model = nn.BCELoss()
    assert advice in refusal(guard, model, lambda: model(tensor([prediction]), tensor([target])))


def test_sampling_from_nan(guard):
    model = llama()
    model.model.norm.weight.data[0] = math.nan
    text = refusal(guard, model, lambda: model.generate(IDS, do_sample=True, max_new_tokens=2))
    assert "In multinomial, the probability tensor has nan at row 0, column 0" in text
    assert "float16" in text


def test_a_rotary_table(guard):
    def apply_rotary_pos_emb(cos, position_ids):
        return cos[position_ids]

    model = Own(apply_rotary_pos_emb)
    assert "RotaryEmbedding" in refusal(guard, model, lambda: model(randn(4, 8), tensor([[3, 4]])))


def test_unpadding_with_a_larger_mask(guard):
    def unpad_input(hidden, mask):
        return hidden.flatten(0, 1)[mask.flatten().nonzero().flatten()]

    model = Own(unpad_input)
    assert "2-D mask" in refusal(guard, model, lambda: model(randn(2, 3, 8), randn(2, 1, 3, 3)))


@pytest.mark.skipif(transformers.__version__ < "4.56", reason="an older static cache is built differently")
def test_an_overfilled_static_cache(guard):
    model = llama()
    cache = transformers.StaticCache(config=model.config, max_cache_len=6)
    text = refusal(guard, model, lambda: [model(IDS, past_key_values=cache) for _ in range(2)])
    assert "layers.0.self_attn" in text
    assert "The cache is likely full: it holds 6 tokens" in text


@pytest.mark.skipif(transformers.__version__ < "4.56", reason="an older cache is a tuple")
def test_a_missing_beam_is_no_full_cache():
    model = llama()
    cache = transformers.DynamicCache()
    cache.update(randn(2, 1, 3, 4), randn(2, 1, 3, 4), 0)
    assert "one past the end" in refusal(lambda _: guard_indices(), model, lambda: cache.reorder_cache(tensor([2])))


def test_more_image_tokens_than_features(guard):
    model = Own(lambda embeds, ids, image_features: embeds.masked_scatter((ids == 3)[..., None], image_features))
    assert "more image" in refusal(guard, model, lambda: model(randn(2, 4, 8), IDS, randn(1, 8)))


def test_garbage(guard):
    model = Own(lambda x: x[tensor([-(2**63)])])
    assert "uninitialised" in refusal(guard, model, lambda: model(randn(2)))


@pytest.mark.simulated
def test_a_model_split_over_a_faulty_link():
    model = nn.Sequential(nn.Linear(1, 1, device="cuda:0"), nn.Embedding(4, 2, device="cuda:1"))
    model.forward = lambda ids: model[1](ids.to("cuda:1"))
    with guard_indices(), simcuda.faulty_link(), pytest.raises(InputError, match="PCIe ACS"):
        model(tensor([4]))


def test_a_split_model_has_its_copies_tested_when_a_value_is_bad(two_devices):
    model, two_devices.faulty = nn.Embedding(4, 2), True
    assert "PCIe ACS" in refusal(lambda _: guard_indices(), model, lambda: model(tensor([4])))


@pytest.mark.parametrize("grad", [contextlib.nullcontext, torch.no_grad])
def test_the_error_points_at_the_users_line_and_the_next_call_works(grad):
    x = randn(3, grad=True)
    with guard_indices(), grad():
        with pytest.raises(InputError) as caught:
            x[tensor([3])]
        assert x[tensor([2])] == x[2]
    first, *others = traceback.extract_tb(caught.tb)
    assert f"at {__file__}:{first.lineno}." in str(caught.value)
    assert others == [] or sys.version_info < (3, 11)
