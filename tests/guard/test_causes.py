"""The causes that people report, in real models, and the advice for each."""

import contextlib
import math
import re
import sys
import traceback
import types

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


def causes(text):
    """The advice, which follows the facts."""
    lines = text.partition("\nThis is ")[2].splitlines()[1:]
    return lines[1:] if lines[1:] else lines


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


@pytest.mark.parametrize("name", ["label_embedding", "timestep_pos_emb", "token_type", "wpe", "position_embedding"])
@pytest.mark.parametrize(
    ("ids", "first"),
    [
        ([1, 6], "one row short"),
        ([0, 1, 2, 3, 4, 5, 6, 7], "only 6 of them fit"),
        ([3, 193609], "without gaps"),
        ([3, 2**40], "raw ids or hashes"),
        ([3, -1], "a missing or unknown value"),
    ],
    ids=["null class", "time steps", "movie ids", "hashes", "unknown category"],
)
def test_advice_for_a_table_follows_its_ids_and_no_name(guard, name, ids, first):
    model = nn.Sequential()
    model.add_module(name, nn.Embedding(6, 2))
    model.config = types.SimpleNamespace(vocab_size=6, num_labels=6)
    text = refusal(guard, model, lambda: model(tensor(ids)))
    assert first in causes(text)[0]
    assert f"in Sequential.{name}," in text
    assert not re.search("tokeni[sz]er|truncation|resize", text)


def test_a_policy_is_not_told_about_text(guard):
    sizes = {"state_dim": 2, "act_dim": 2, "hidden_size": 8, "max_ep_len": 4, "n_layer": 1, "n_head": 1}
    model, x = transformers.DecisionTransformerModel(transformers.DecisionTransformerConfig(**sizes)), randn(1, 5, 2)
    steps = torch.arange(5, device=DEVICE)[None]
    text = refusal(guard, model, lambda: model(x, x, None, x[..., :1], steps, torch.ones_like(steps)))
    assert "only 4 of them fit" in causes(text)[0]
    assert not re.search("tokeni[sz]er|truncation", text)


@pytest.mark.parametrize(
    ("classes", "labels", "first", "never"),
    [
        (2, [0, 255], "Divide it by 255", "more classes"),
        (2, [0, 63, 191, 255], "mask > 127", "ignore|more classes"),
        (21, [0, 7, 255], "255 marks entries to ignore", "Divide|more classes"),
        (21, [0, 255], "255 marks entries to ignore", "more classes"),
        (150, [1, 150, 255], "count from 1", "grey"),
        (3, [0, 38, 75] * 10, "ids or colours with gaps", "ignore|Subtract"),
        (80, [0, 17, 80], "background", "Subtract"),
        (10, [1, 4, 10], "count from 1", "ignore"),
        (10, [3, 97], "at least 98", "Subtract|ignore"),
        (2, [-1, 1], "Map them to 0 and 1", "more classes"),
    ],
    ids=["binary", "resized", "void", "only void", "from 1, void", "colours", "no object", "from 1", "more", "signs"],
)
@pytest.mark.parametrize("operation", [F.cross_entropy, lambda x, y: F.one_hot(y, x.shape[1])], ids=["loss", "one_hot"])
def test_advice_for_labels_follows_their_values(guard, operation, classes, labels, first, never):
    model = Own(operation)
    advice = causes(refusal(guard, model, lambda: model(randn(len(labels), classes), tensor(labels))))
    assert first in advice[0]
    assert not re.search(never, " ".join(advice))
    assert all("drop" in cause for cause in advice if "to ignore" in cause)


def test_ignoring_255_is_said_to_lose_the_foreground(guard):
    model = Own(F.cross_entropy)
    text = refusal(guard, model, lambda: model(randn(1, 2, 1, 2), tensor([[[0, 255]]])))
    assert re.search(r"ignore_index=255.*foreground would be lost", causes(text)[1])


def test_a_speech_models_alphabet_without_the_blank(guard):
    model = nn.CTCLoss()
    text = refusal(guard, model, lambda: model(randn(9, 1, 26), tensor([[1, 26, -100]]), (9,), (2,)))
    assert "Out of range: 1 of 3 values. The distinct values are 1 and 26." in text
    assert "the blank" in causes(text)[0]
    assert "Subtract" not in text  # The first letter would become the blank.


@pytest.mark.parametrize(
    ("labels", "facts"),
    [
        ([3, -100, 1, 3], "2 of 4 values. The distinct values are 1 and 3."),
        ([*range(-1, 9)], "7 of 10 values. Those are -1, 3, 4, 5, 6, 7 and 8."),
        ([*range(30)], "27 of 30 values. Those run from 3 to 29."),
    ],
)
def test_it_counts_the_bad_values_and_lists_a_few(guard, labels, facts):
    model = nn.CrossEntropyLoss()
    assert f"\nOut of range: {facts}\n" in refusal(guard, model, lambda: model(randn(len(labels), 3), tensor(labels)))


def test_the_repeats_of_an_expanded_index_are_counted(guard):
    model = Own(lambda x: x.gather(0, tensor([[0], [2]]).expand(2, 3)))
    assert "3 of 6 values" in refusal(guard, model, lambda: model(randn(2, 3)))


def test_a_line_in_a_library_comes_with_the_users_own(guard):
    model = TINY["GPT2"]()
    text = refusal(guard, model, lambda: model(IDS.repeat(1, 4)))
    assert re.search(rf"modeling_gpt2\.py:\d+, called from {re.escape(__file__)}:\d+\.", text)
    assert "Out of range: 4 of 16 values. Those are 12, 13, 14 and 15." in text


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
    assert "token_type_embeddings" in text
    assert not re.search("tokeni[sz]er|resize", text)


def test_a_table_that_is_no_vocabulary(guard):
    model = nn.Sequential(nn.Embedding(3, 2))
    assert "at least 8 rows (num_embeddings)" in refusal(guard, model, lambda: model(tensor([7])))


@pytest.mark.parametrize(("label", "advice"), [(3, "at least 4 (the last layer's width"), (2, "at least 3")])
def test_a_class_label_out_of_range(guard, label, advice):
    model = bert("SequenceClassification")
    text = refusal(guard, model, lambda: model(IDS, labels=tensor([0, label])))
    assert f"target has {label} at index 1, but there are 2 classes" in text
    assert "in BertForSequenceClassification," in text
    assert advice in text


@pytest.mark.parametrize(("label", "advice"), [(-1, "replace it with -100"), (50, "at least 51")])
def test_a_token_label_out_of_range(guard, label, advice):
    model = bert("MaskedLM")
    text = refusal(guard, model, lambda: model(IDS, labels=torch.full_like(IDS, label)))
    assert advice in text
    assert "tokenizer" not in text


def test_soft_targets_are_not_told_to_become_integers():
    x, weight = randn(2, 4), randn(3, 4)
    with pytest.raises(InputError, match=r"integers\. A cast would destroy soft targets"):
        linear_cross_entropy(x, weight, randn(2, 3).softmax(1))
    with pytest.raises(InputError, match=r"dtype=torch\.long"):
        linear_cross_entropy(x, weight, tensor([0.0, 2.0]))


def test_a_detectors_raw_category_ids(guard):
    model = Own(lambda scores, labels: scores[:, labels])
    text = refusal(guard, model, lambda: model(randn(4, 3), tensor([1, 17])))
    assert re.search(r"classes, actions.*has only 3", causes(text)[0])


def test_an_image_models_input_embedding_has_no_tokenizer(guard):
    if not hasattr(transformers.PreTrainedModel, "input_modalities"):
        pytest.skip("this release does not declare what a model reads")
    model = transformers.ImageGPTModel(transformers.ImageGPTConfig(n_embd=8, n_layer=1, n_head=1, vocab_size=17))
    assert "tokenizer" not in refusal(guard, model, lambda: model(tensor([[1, 40]])))


def test_the_models_own_gather(guard):
    model = nn.Sequential(Own(lambda x: x.gather(1, tensor([[0], [-100]]))))
    text = refusal(guard, model, lambda: model(randn(2, 3)))
    assert "in Sequential.0," in text
    assert "Replace it with 0" in text


def test_an_edge_to_a_missing_node(guard):
    model = Own(lambda x, edge_index: torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]]))
    assert "a subgraph" in refusal(guard, model, lambda: model(randn(3, 2), tensor([[0, 1], [1, 3]])))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_an_edge_to_a_missing_node_in_pyg(guard):
    model = pytest.importorskip("torch_geometric.nn").GCNConv(2, 2)
    assert "a subgraph" in refusal(guard, model, lambda: model(randn(3, 2), tensor([[0, 1], [1, 3]])))


@pytest.mark.parametrize(
    ("predictions", "targets", "first"),
    [
        ([math.nan], [1.0], "diverged"),
        ([2.5], [1.0], "with_logits"),
        ([1.0000001], [1.0], "clamp"),
        ([1.0000001, 7.0], [1.0, 1.0], "with_logits"),
        ([0.5], [0.0, 255.0], "Divide it by 255"),
        ([0.5], [0.0, 1.0, 255.0], "255 marks entries to ignore"),
        ([0.5], [-1.0, 1.0], "Map them to 0 and 1"),
        ([0.5], [-1.0, 0.0, 1.0], "-1 marks entries to ignore"),
        ([0.5], [-0.42, 2.82], "normalised"),
        ([0.5], [0.0, 2.0, 3.0], "cross_entropy"),
        ([0.5], [0.0, math.nan], "missing targets"),
    ],
)
def test_binary_cross_entropy(guard, predictions, targets, first):
    model, inputs = nn.BCELoss(), (tensor(predictions).expand(len(targets)), tensor(targets))
    assert first in causes(refusal(guard, model, lambda: model(*inputs)))[0]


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
    assert "positions" in refusal(guard, model, lambda: model(randn(4, 8), tensor([[100, 101]])))


def test_unpadding_with_a_larger_mask(guard):
    def unpad_input(hidden, mask):
        return hidden.flatten(0, 1)[mask.flatten().nonzero().flatten()]

    model = Own(unpad_input)
    assert "a mask of another shape" in refusal(guard, model, lambda: model(randn(2, 3, 8), randn(2, 1, 3, 3)))


@pytest.mark.skipif(transformers.__version__ < "4.56", reason="an older static cache is built differently")
def test_an_overfilled_static_cache(guard):
    model = llama()
    cache = transformers.StaticCache(config=model.config, max_cache_len=6)
    text = refusal(guard, model, lambda: [model(IDS, past_key_values=cache) for _ in range(2)])
    assert "layers.0.self_attn" in text
    assert re.search(r"only 2 of them fit.*cache longer", causes(text)[0])


@pytest.mark.skipif(transformers.__version__ < "4.56", reason="an older cache is a tuple")
def test_a_missing_beam_is_no_full_cache():
    model = llama()
    cache = transformers.DynamicCache()
    cache.update(randn(2, 1, 3, 4), randn(2, 1, 3, 4), 0)
    assert "one past the end" in refusal(lambda _: guard_indices(), model, lambda: cache.reorder_cache(tensor([2])))


def test_more_image_tokens_than_features(guard):
    model = Own(lambda embeds, ids, image_features: embeds.masked_scatter((ids == 3)[..., None], image_features))
    assert "placeholders" in refusal(guard, model, lambda: model(randn(2, 4, 8), IDS, randn(1, 8)))


def test_garbage(guard):
    model = Own(lambda x: x[tensor([-(2**63)])])
    cast, garbage = causes(refusal(guard, model, lambda: model(randn(2))))
    assert "NaN or infinity was cast" in cast
    assert "uninitialised" in garbage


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
