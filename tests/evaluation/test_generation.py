import gc
import sys

import numpy as np
import pytest
import torch
import transformers

from safeops import InputError, InsufficientMemoryError
from safeops._core.calls import transformers_version
from safeops.evaluation import evaluate
from safeops.evaluation.decode._sampling import Sampler
from tests.evaluation.models import FAMILIES, alone, build, sentences, tokenizer, watch_batches
from tests.support import DEVICE, data_file, run_python
from tools import simcuda

TEXTS = sentences()
OPTIONS = [
    {"max_new_tokens": 12},
    {"max_length": 12},
    {"max_new_tokens": 12, "eos_token_id": [1, 5, 9, 20]},
    {"max_new_tokens": 8, "num_beams": 3, "length_penalty": 2.0},
    {"max_length": 11, "num_beams": 2, "early_stopping": True},
    {"max_new_tokens": 8, "min_length": 9},
    {"max_new_tokens": 8, "no_repeat_ngram_size": 1},
    {"max_new_tokens": 8, "repetition_penalty": 2.0},
    {"max_new_tokens": 8, "encoder_no_repeat_ngram_size": 1},
    {"max_new_tokens": 8, "prefix_allowed_tokens_fn": lambda row, ids: [3 + row + len(ids), 1]},
]


def run(model, texts=TEXTS, references=None, **options):
    return evaluate(model, tokenizer(), texts, references, progress=False, **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_as_generate_row_by_row_whatever_the_batching(family, options):
    if "encoder_no_repeat_ngram_size" in options and family not in ("t5", "bart") and transformers_version() < (4, 53):
        pytest.skip("this transformers has it for encoder-decoders only")
    model = build(family)
    expected = alone(model, TEXTS, **options)
    for budget in (None, 60):
        assert run(model, token_budget=budget, **options).predictions == expected


def test_options_in_the_models_own_config_and_in_a_given_one():
    model = build("gpt2")
    plain = run(model, max_new_tokens=9).predictions
    expected = alone(model, TEXTS, max_new_tokens=9, no_repeat_ngram_size=1)
    config = transformers.GenerationConfig(max_new_tokens=9, no_repeat_ngram_size=1, eos_token_id=1)
    assert run(model, generation_config=config).predictions == expected != plain
    model.generation_config = config
    assert run(model).predictions == expected


def test_finished_rows_leave_the_batch():
    model, sizes = build("gpt2"), []
    model.register_forward_pre_hook(lambda _, args, kwargs: sizes.append(len(kwargs["input_ids"])), with_kwargs=True)
    run(model, max_new_tokens=25, eos_token_id=list(range(1, 9)))
    assert sizes[0] == len(TEXTS)
    assert sizes[-1] < len(TEXTS) / 3


def test_sampling_is_seeded_for_each_row_and_leaves_the_global_generator():
    model, options = build("gpt2"), {"do_sample": True, "temperature": 3.0, "max_new_tokens": 8}
    state, first = torch.get_rng_state(), run(model, TEXTS[:1] * 4, **options).predictions
    assert torch.equal(torch.get_rng_state(), state)
    assert len(set(first)) == 4
    assert run(model, TEXTS[:1] * 2, token_budget=1, **options).predictions == first[:2]
    assert run(model, TEXTS[:1] * 4, seed=1, **options).predictions != first


def test_the_default_limit_is_generous_and_rows_that_reach_it_are_flagged():
    model = build()
    model.generation_config.max_length = 20
    result = run(model, ["w1", "w2 " * 150], suppress_tokens=[0, 1])
    assert [len(text.split()) for text in result.predictions] == [256, 320]
    assert (result.hit_limit, result.num_hit_limit) == ([True, True], 2)
    model.generation_config.max_length = 7
    assert len(run(model, ["w1"], suppress_tokens=[0, 1]).predictions[0].split()) == 6


def test_each_row_may_fill_its_own_context():
    model, texts = build("gpt2"), ["w1", "w2 " * 30, "w3 " * 39]
    model.generation_config.eos_token_id = None
    result = run(model, texts)
    assert result.predictions == [alone(model, [text], max_length=40)[0] for text in texts]
    assert result.num_hit_limit == 3
    assert run(build("gpt2"), max_new_tokens=30, eos_token_id=list(range(30))).num_hit_limit == 0


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_an_input_that_is_too_long(family):
    model, long = build(family), " ".join(sentences(30))
    with pytest.raises(InputError, match=r"Row 1 has \d+ tokens[\s\S]*truncation"):
        run(model, ["w1", long])
    result = run(model, [long], truncation=True, max_new_tokens=4)
    kept = long.split()[-36:] if family == "gpt2" else long.split()[:40]
    assert (result.predictions, result.num_truncated) == (alone(model, [" ".join(kept)], max_new_tokens=4), 1)


def test_an_encoder_and_a_decoder_with_limits_of_their_own():
    sides = (
        transformers.BertConfig(vocab_size=30, hidden_size=12, num_hidden_layers=1, max_position_embeddings=n)
        for n in (20, 9)
    )
    model = transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides))
    options = {"decoder_start_token_id": 2, "suppress_tokens": [0, 1], "truncation": True}
    result = run(model.to(DEVICE), ["w1 " * 30], **options)
    assert (len(result.predictions[0].split()), result.num_truncated) == (8, 1)


def test_a_table_is_not_taken_for_its_column_names():
    with pytest.raises(InputError, match="one of its columns"):
        run(build(), pytest.importorskip("pandas").DataFrame({"text": TEXTS}))


def test_iterators_columns_and_a_prefix():
    model = build()
    expected = alone(model, ["w9 " + text for text in TEXTS], max_new_tokens=4)
    column = pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS})["text"]
    for inputs in (iter(TEXTS), np.array(TEXTS), column):
        result = run(model, inputs, prefix="w9 ", max_new_tokens=4)
        assert (result.predictions, result.scores) == (expected, {})


def test_model_and_tokenizer_are_left_as_found(capsys):
    model, words = build("gpt2").train(), tokenizer()
    model.transformer.h[0].eval()
    words.backend_tokenizer.enable_truncation(3)

    def state():
        return (
            [m.training for m in model.modules()],
            words.backend_tokenizer.to_str(),
            words.pad_token,
            words.truncation_side,
        )

    before = state()
    assert evaluate(model, words, TEXTS, max_new_tokens=5).predictions == alone(build("gpt2"), TEXTS, max_new_tokens=5)
    assert state() == before
    assert "14/14" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": "w1"}, "Pass a list"),
        ({"texts": []}, "empty"),
        ({"texts": ["w1", None]}, "Row 1 of inputs is NoneType"),
        ({"texts": ["w1", ""]}, "Row 1 has no prompt"),
        ({"texts": ["w" * 1_000_001]}, "limit is 1,000,000"),
        ({"texts": ["\ud800"]}, "surrogate"),
        ({"texts": [[{"role": "user", "content": "w1"}]]}, "chat template"),
        ({"references": ["w1"]}, "14 inputs but 1 references"),
        ({"references": [[]] * 14}, "Row 0 of references"),
        ({"metrics": ["bleu"]}, "without references"),
        ({"references": TEXTS, "metrics": ["blue"]}, "no metric 'blue'"),
        ({"max_new_token": 4}, "spelling"),
        ({"max_length": 3}, "no room"),
        ({"num_beams": 2, "num_return_sequences": 2}, "one prediction"),
        ({"token_budget": 0}, "token_budget"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        run(build("gpt2"), **arguments)


@pytest.mark.parametrize(
    "error",
    [torch.cuda.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
def test_out_of_memory_splits_the_batch_and_the_budget_grows_back(error):
    model, texts, failures = build(), sentences(120), []

    def crowded(ids, mask):
        if len(ids) > 2 and len(sizes) < 3:
            failures.append(len(ids))
            raise error

    sizes = watch_batches(model, crowded)
    assert run(model, texts, max_new_tokens=3).predictions == run(build(), texts, max_new_tokens=3).predictions
    assert failures[0] == 120
    assert sizes[0] <= 2
    assert max(sizes) > 5


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_gpu_that_runs_out_of_memory_gives_the_same_text_and_keeps_nothing(options):
    model, texts, options = build(), sentences(40), {"max_new_tokens": 3, **options}
    gc.collect()
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    expected = run(model, texts, **options).predictions
    sizes = watch_batches(model)
    with simcuda.memory_limit(held + (torch.cuda.max_memory_allocated() - held) // 5):
        assert run(model, texts, **options).predictions == expected
    assert sizes[0] == 40 > 4 * sizes[-1]
    assert torch.cuda.memory_allocated() == held


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_a_model_on_a_gpu_that_is_not_the_current_one(family, options):
    options = {"references": TEXTS, "metrics": "loss,chrf", "max_new_tokens": 4, **options}
    assert run(build(family).to("cuda:1"), **options) == run(build(family), **options)


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_the_host_waits_no_more_often_for_more_rows(family):
    model, syncs = build(family), []
    model.generation_config.eos_token_id = None
    for count in (4, 40):
        with simcuda.counting() as counts:
            run(model, sentences(count), max_new_tokens=5)
        syncs.append(counts.syncs)
    assert syncs[0] == syncs[1]


def test_one_row_that_cannot_fit_is_named_and_the_rest_are_kept():
    model, texts = build(), [*TEXTS[:5], "w1 " * 20, *TEXTS[5:]]

    def crowded(ids, mask):
        if ids.shape[1] >= 20:
            raise MemoryError

    watch_batches(model, crowded)
    with pytest.raises(InsufficientMemoryError, match="Row 5 ") as caught:
        run(model, texts, max_new_tokens=3)
    assert list(caught.value.predictions.values()) == alone(build(), TEXTS, max_new_tokens=3)


def test_other_errors_are_not_swallowed():
    model = build().train()
    watch_batches(model, lambda ids, mask: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        run(model)
    assert model.training


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit that is enforced")
@pytest.mark.slow
def test_under_a_real_address_space_limit():
    assert "survived" in run_python(
        "-m", "tests.evaluation.limited_worker", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"
    )


@pytest.mark.hub
@pytest.mark.parametrize(("name", "kind"), [("google-t5/t5-small", "Seq2SeqLM"), ("distilbert/distilgpt2", "CausalLM")])
def test_real_models_on_news(name, kind):
    news = data_file("ntrex/newstest2019.en", "github.com/MicrosoftTranslator/NTREX").read_text(encoding="utf-8")
    texts = ["translate English to German: " + line for line in news.splitlines()[:5]]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).to(DEVICE)
    words, expected = transformers.AutoTokenizer.from_pretrained(name), []
    for text in texts:
        encoded = words(text, return_tensors="pt").to(DEVICE)
        out = model.generate(**encoded, max_new_tokens=20)[0]
        expected.append(
            words.decode(out[encoded.input_ids.shape[1] * (kind == "CausalLM") :], skip_special_tokens=True)
        )
    assert evaluate(model, words, texts, max_new_tokens=20).predictions == expected


def test_slow_rows_start_again_with_the_next_batch_and_end_as_if_alone(monkeypatch):
    model, texts = build("t5"), sentences(90)
    options = {"do_sample": True, "temperature": 1e4, "eos_token_id": list(range(1, 9)), "max_new_tokens": 20}
    expected, sizes = run(model, texts, **options).predictions, watch_batches(model)
    monkeypatch.setattr(Sampler, "_is_time_to_read", lambda *_: True)  # On a GPU these rows would end between reads.
    assert run(model, texts, token_budget=700, **options).predictions == expected
    assert sum(sizes) > len(texts)
