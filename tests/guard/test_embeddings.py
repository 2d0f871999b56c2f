"""Token and position tables."""

import copy
import pickle

import pytest
import torch
import transformers

from safeops import InputError, PositionError, SafeOpsError
from safeops.guard import guard_indices
from tests.guard.models import BERT, GPT, IDS, MASK, TINY
from tests.support import DEVICE, tensor
from tools import simcuda


@pytest.fixture(params=TINY)
def model(request):
    return TINY[request.param]().to(DEVICE).eval()


def needs_position_ids(model):
    if "OPT" in type(model).__name__ and transformers.__version__ < "4.46":
        pytest.skip("this OPT takes no position ids")


def test_valid_input_gives_the_same_bits(model):
    def run():
        results = [model(IDS, attention_mask=MASK).logits]
        if model.can_generate():
            results.append(model.generate(IDS, attention_mask=MASK, max_new_tokens=8, pad_token_id=0))
        return results

    expected = run()
    with guard_indices(model):
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_bad_ids_are_refused_and_the_next_call_works(model):
    expected = model(IDS).logits
    guard_indices(model)
    with pytest.raises(InputError, match=r"50 at row 0, column 1.*(wte|embed_tokens|word_embeddings) has 50 rows"):
        model(tensor([[5, 50]]))
    with pytest.raises(PositionError, match=r"12 at .*below 12, the length of .*(wpe|position)|14 at .*below 14"):
        model(IDS.repeat(1, 4))
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize("bad", [-1, 12])
def test_a_bad_position_counts_only_on_a_real_token(model, bad):
    needs_position_ids(model)
    ids = (MASK.cumsum(1) - 1).clamp(min=0)
    expected = model(IDS, attention_mask=MASK, position_ids=ids).logits
    ids[MASK == 0] = bad
    guard_indices(model)
    assert torch.equal(model(IDS, attention_mask=MASK, position_ids=ids).logits[MASK == 1], expected[MASK == 1])
    with pytest.raises(PositionError, match=f"{bad} at row 1, column 0"):
        model(IDS, position_ids=ids)


def test_clamping(model):
    needs_position_ids(model)
    expected = model(IDS, position_ids=tensor([[0, 1, 2, 11]])).logits
    with guard_indices(model, on_invalid_position="clamp"), pytest.warns(RuntimeWarning, match="Clamped 2"):
        assert torch.equal(model(IDS, position_ids=tensor([[-1, 1, 2, 99]])).logits, expected)


@pytest.mark.parametrize("name", ["GPT2", "GPTJ", "OPT"])
def test_generating_past_the_table(name):
    model = TINY[name]().to(DEVICE).eval()
    with guard_indices(model), pytest.raises(PositionError):
        model.generate(IDS, attention_mask=MASK, min_new_tokens=20, max_new_tokens=20, pad_token_id=0)


def test_opt_takes_minus_one_silently_and_keeps_it_under_padding():
    model, ids = TINY["OPT"]().to(DEVICE).eval(), MASK.cumsum(1) - 1
    needs_position_ids(model)
    assert model(IDS, position_ids=ids).logits.isfinite().all()
    expected = model(IDS, attention_mask=MASK, position_ids=ids).logits
    with guard_indices(model):
        assert torch.equal(model(IDS, attention_mask=MASK, position_ids=ids).logits, expected)


def test_a_vision_towers_table_does_not_limit_the_text():
    sizes = {**BERT, "intermediate_size": 32}
    config = transformers.CLIPConfig(text_config=sizes, vision_config={**sizes, "image_size": 4, "patch_size": 2})
    model, inputs = (
        transformers.CLIPModel(config).to(DEVICE).eval(),
        (IDS.repeat(1, 3), torch.ones(2, 3, 4, 4).to(DEVICE)),
    )
    expected = model(*inputs).logits_per_text
    with guard_indices(model):
        assert torch.equal(model(*inputs).logits_per_text, expected)


@pytest.mark.parametrize("name", ["CTRL", "XGLM"])
def test_tables_that_are_plain_tensors(name):
    sizes = {**GPT, "dff": 8} if name == "CTRL" else {**BERT, "ffn_dim": 8}
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes)).to(DEVICE).eval()
    expected = model(IDS)[0]
    with guard_indices(model):
        assert torch.equal(model(IDS)[0], expected)
        with pytest.raises(PositionError, match="99 at"):
            model(IDS, position_ids=tensor([[0, 1, 2, 99]]))


def test_a_guarded_model_can_be_copied():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2))
    with guard_indices(model):
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for twin in twins:
        with pytest.raises(InputError, match="3 at index 0"):
            twin(torch.tensor([3]))


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_guarded_table_can_be_quantised(in_place):
    def quantised(model):
        options = {torch.nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
        return torch.ao.quantization.quantize_dynamic(model, options, inplace=in_place)

    model, ids = TINY["GPT2"]().transformer.eval(), IDS.cpu()
    expected = quantised(copy.deepcopy(model))(ids)[0]
    with guard_indices(model):
        small = quantised(model)
        assert torch.equal(small(ids)[0], expected)
        assert torch.equal(small.wte(indices=ids), small.wte(ids))
        with pytest.raises(InputError, match="wte has 50 rows"):
            small(ids + 50)
    with pytest.raises((RuntimeError, IndexError)) as caught:
        small(ids + 50)
    assert isinstance(caught.value, InputError) != in_place  # A copy has a guard of its own.


def test_a_faulty_copy_between_devices(two_devices):
    model = TINY["GPT2"]().to(DEVICE)
    guard_indices(model)
    two_devices.faulty = True
    with pytest.raises(SafeOpsError, match="from cpu:0 to cpu:1"):
        model(IDS)
    two_devices.faulty, two_devices.copies = False, 0
    model(IDS)
    model(IDS)
    assert two_devices.copies == 2


@pytest.mark.simulated
def test_a_faulty_link_between_the_gpus_that_hold_a_model():
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4, device="cuda:0"), torch.nn.Linear(4, 4, device="cuda:1"))
    model[1].register_forward_pre_hook(lambda _, args: args[0].to("cuda:1"))
    guard_indices(model)
    with simcuda.faulty_link(), pytest.raises(SafeOpsError, match="from cuda:0 to cuda:1"):
        model(IDS)
    with simcuda.counting() as counts:
        model(IDS)
        model(IDS)
    assert counts.events["peer copy"] == 2 + 2  # The test each way, once, and each call's activations.


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "kind", "table"),
    [
        ("distilbert/distilgpt2", "CausalLM", "transformer.wte"),
        ("google-t5/t5-small", "Seq2SeqLM", "embed_tokens|shared"),
    ],
)
def test_real_models(name, kind, table):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["translate English to German: The river is rising.", "Hello"]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate():
        out = model.generate(
            **tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE),
            max_new_tokens=5,
            output_scores=True,
            return_dict_in_generate=True,
        )
        return out.sequences, out.scores

    expected = generate()
    with guard_indices(model):
        torch.testing.assert_close(generate(), expected, rtol=0, atol=0)
        tokenizer.add_tokens([f"<new{n}>" for n in range(64)])  # T5's table has spare rows.
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        with pytest.raises(InputError, match=rf"({table})[\s\S]*resize_token_embeddings"):
            generate()
        if kind == "CausalLM":
            with pytest.raises(PositionError, match=r"below 1024, the length of transformer\.wpe"):
                model(tensor([[1] * 1025]))
