"""Slots in our loop: beams, rows that join a batch late, shared prefixes, and the noise of a GPU."""

import json

import numpy as np
import pytest
import torch
import transformers

from safeops import UnsupportedError
from safeops._core.calls import transformers_version
from safeops.evaluation import evaluate
from safeops.evaluation.decode import _beams, _noise, _prefixes
from safeops.llama import patch_flash_attn
from tests.evaluation.models import SMALL, TOKENS, alone, build, sentences, tokenizer
from tests.support import DEVICE
from tools import simcuda

TEXTS = sentences(8)
has_beams = pytest.mark.skipif(transformers_version() < (4, 50), reason="older beam search runs in generate()")
rows_join = pytest.mark.skipif(transformers_version() < (5, 0), reason="needs a cache that is known beforehand")


def run(model, texts=TEXTS, **options):
    return evaluate(model, tokenizer(), texts, progress=False, **options)


def calls(model):
    """The shape of the ids in each call of the model."""
    shapes = []

    def hook(_, args, kwargs):
        shapes.append(tuple(kwargs.get("decoder_input_ids", kwargs.get("input_ids")).shape))

    model.register_forward_pre_hook(hook, with_kwargs=True)
    return shapes


@has_beams
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": [1, 5, 9, 20], "length_penalty": 0.6},
        {"eos_token_id": [1, 5, 9, 20], "early_stopping": True, "length_penalty": 2.0},
        {"eos_token_id": [1, 5, 9, 20], "early_stopping": "never", "min_new_tokens": 3},
        {"eos_token_id": [5, 9], "length_penalty": -1.0, "repetition_penalty": 1.4, "renormalize_logits": True},
        {"no_repeat_ngram_size": 2, "forced_bos_token_id": 4, "forced_eos_token_id": 1, "min_length": 5},
    ],
    ids="+".join,
)
def test_beams_are_those_of_generate_for_each_row_alone(family, options):
    model, options = build(family), {"num_beams": 3, "max_new_tokens": 7, **options}
    expected, shapes = alone(model, TEXTS, **options), calls(model)
    assert run(model, **options).predictions == expected
    assert [rows for rows, _ in shapes[:2]] == [8, 24]  # A prompt is read once, and then forks.
    assert run(model, token_budget=150, **options).predictions == expected


@has_beams
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_stop_string_ends_a_beam_as_an_end_token_does(family):
    model, options = build(family), {"num_beams": 2, "max_new_tokens": 6}
    model.generation_config.eos_token_id = None
    expected = [text.partition("w24")[0] for text in alone(model, TEXTS, eos_token_id=27, **options)]
    assert run(model, stop_strings=["w24"], **options).predictions == expected


def test_the_best_tokens_of_a_large_vocabulary():
    scores = torch.randn(5, 4001)
    scores[1, -1], scores[2, 64:70], scores[3, 7] = 9, torch.arange(9, 15), torch.nan
    best, ids = _beams._top(scores, 8)
    torch.testing.assert_close(best, scores.topk(8).values, equal_nan=True)
    assert torch.equal(ids, scores.topk(8).indices)


@rows_join
@pytest.mark.parametrize("family", ["llama", "gpt2", "patched"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"min_new_tokens": 2, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}],
    ids=str,
)
def test_a_waiting_row_takes_the_place_of_a_finished_one(family, options):
    model, texts = build(family.replace("patched", "llama")), sentences(20)
    options = {"eos_token_id": [1, 5, 9, 20], "max_new_tokens": 20, **options}
    expected, shapes = alone(model, texts, **options), calls(model)
    model = patch_flash_attn(model) if family == "patched" else model
    assert run(model, texts, token_budget=140 * options.get("num_beams", 1), **options).predictions == expected
    prefills = [rows for rows, length in shapes if length > 1]
    assert sum(prefills) <= len(texts)
    assert min(prefills[1:-1]) < 5  # Five rows fit, so these joined others.


@rows_join
def test_late_rows_stay_within_a_table_of_positions():
    model, texts = build("gpt2"), [" ".join([text.split()[0]] * 9) for text in sentences(16)]
    options = {"eos_token_id": 9, "max_new_tokens": 31}
    assert run(model, texts, token_budget=160, **options).predictions == alone(model, texts, **options)


@pytest.mark.parametrize("scheme", _noise.SCHEMES)
def test_a_row_samples_the_same_whenever_it_joins(scheme, monkeypatch):
    monkeypatch.setattr(_noise, "default", lambda device: scheme)
    model, texts = build("llama"), TEXTS[:1] * 12
    options = {"do_sample": True, "temperature": 3.0, "eos_token_id": [1, 5, 9, 20], "max_new_tokens": 12}
    expected = run(model, texts, **options).predictions
    assert len(set(expected)) > 8
    assert run(model, texts, token_budget=80, **options).predictions == expected
    assert run(model, texts, seed=1, **options).predictions != expected


@rows_join
@pytest.mark.parametrize("family", ["llama", "gpt2", "patched"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "repetition_penalty": 1.3}], ids=str)
def test_a_shared_prefix_is_computed_once(family, options, monkeypatch):
    find = _prefixes.find
    monkeypatch.setattr(_prefixes, "find", lambda rows, device: find(rows, torch.device("cpu")))  # These are short.
    model = build(
        family.replace("patched", "llama"), **{"n_positions" if family == "gpt2" else "max_position_embeddings": 200}
    )
    shots = ["w1 " * 9 + " ".join(sentences(25, seed=seed)) for seed in (1, 2)]
    texts = [*(f"{shot} {text}" for text in TEXTS[:5] for shot in shots), shots[0], "w3 w4"]
    options = {"max_new_tokens": 4, **options}
    expected, shapes = alone(model, texts, **options), calls(model)
    model = patch_flash_attn(model) if family == "patched" else model
    for budget in (None, 500):
        shapes.clear()
        assert run(model, texts, token_budget=budget, **options).predictions == expected
        assert sum(rows * length for rows, length in shapes if length > 1) < len(" ".join(texts).split()) / 3


def sees_whole_prompt(attention, args, kwargs):
    mask = kwargs["attention_mask"]
    return args, kwargs | {"attention_mask": None if mask is None else mask[:, :, -1:]}


@rows_join
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_prefix_in_a_decoder_that_keeps_an_empty_cache_for_cross_attention(looks_ahead):
    config = transformers.MegatronBertConfig(**TOKENS, **SMALL, intermediate_size=8, is_decoder=True)
    model, texts = transformers.MegatronBertForCausalLM(config).to(DEVICE).eval(), ["w1 " * 60 + t for t in TEXTS]
    if looks_ahead:  # As it does by itself on transformers 5.17.
        layer = model.bert.encoder.layer[0].attention.self
        layer.register_forward_pre_hook(sees_whole_prompt, with_kwargs=True)
    assert run(model, texts, max_new_tokens=3).predictions == alone(model, texts, max_new_tokens=3)


def hashed(seeds, width, device=DEVICE):
    streams = [_noise.stream(_noise.HASHES, seed, device) for seed in seeds]
    return [_noise.draw(_noise.HASHES, streams, width, device).cpu() for _ in range(2)]


def test_hashed_noise_samples_each_token_at_its_odds_and_independently():
    odds = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05])
    first, second = ((odds / noise).argmax(1) for noise in hashed(range(20_000), 5))
    pairs = torch.bincount(5 * first + second, minlength=25) / 20_000
    torch.testing.assert_close(pairs, torch.outer(odds, odds).flatten(), atol=0.008, rtol=0)
    wide = hashed([0], 200_000)[0][0].double()
    assert (wide.mean().item(), wide.var().item()) == pytest.approx((1, 1), abs=0.02)
    assert abs(np.corrcoef(wide[1:], wide[:-1])[0, 1]) < 0.01


def test_hashed_noise_never_changes():
    """Stored folders depend on it."""
    assert hashed([7], 3)[1][0].tolist() == pytest.approx([0.5974882, 0.2337153, 0.7676418], rel=1e-5)


@pytest.mark.parametrize("began", [*_noise.SCHEMES, None])
def test_a_folder_goes_on_with_the_noise_that_it_began_with(began, tmp_path, monkeypatch):
    model, options = build("llama"), {"do_sample": True, "temperature": 3.0, "max_new_tokens": 5}
    monkeypatch.setattr(_noise, "default", lambda device: began or _noise.GENERATORS)
    expected = run(model, output_dir=tmp_path, **options).predictions
    log, record = tmp_path / "predictions.jsonl", json.loads((tmp_path / "run.json").read_text())
    log.write_text("".join(log.read_text().splitlines(True)[:3]))
    if began is None:  # As before the scheme was recorded.
        del record["noise"]
        (tmp_path / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr(_noise, "default", lambda device: _noise.SCHEMES[began != _noise.HASHES])
    assert run(model, output_dir=tmp_path, **options).predictions == expected != run(model, **options).predictions
    (tmp_path / "run.json").write_text(json.dumps(record | {"noise": "later"}))
    with pytest.raises(UnsupportedError, match="Upgrade safeops"):
        run(model, output_dir=tmp_path, **options)


@pytest.mark.simulated
def test_a_gpu_samples_in_as_many_launches_for_more_rows():
    model, launches = build("llama"), []
    for rows in (4, 60):
        with simcuda.counting() as counts:
            run(model, ["w1 w2"] * rows, do_sample=True, min_new_tokens=5, max_new_tokens=5)
        launches.append(counts.launches)
    assert launches[0] == launches[1]


@rows_join
@pytest.mark.simulated
@pytest.mark.slow
def test_uneven_answers_keep_a_gpus_batch_half_full():
    model = build("llama", num_hidden_layers=1, max_position_embeddings=300)
    shapes, options = calls(model), {"do_sample": True, "temperature": 100.0, "max_new_tokens": 200}
    texts = run(model, ["w1"] * 200, token_budget=16 * 201, **options).predictions
    assert sum(len(text.split()) for text in texts) / len(shapes) > 8


@pytest.mark.simulated
def test_the_loss_fills_an_empty_gpu_and_spares_a_full_one():
    model = transformers.LlamaForCausalLM(build("llama").config).to(DEVICE)
    model.config.vocab_size = 2**24  # By which its logits are sized.
    rows, options = [{"input_ids": [4] * 8, "labels": [-100] * 4 + [4] * 4}] * 24, {"max_new_tokens": 1}
    shapes, sizes = calls(model), []
    for gibibytes in (80, 4):
        with simcuda.memory_limit(gibibytes * 2**30):
            run(model, rows, metrics="loss", **options)
        sizes.append(shapes[-1][0])
    assert sizes == [24, 2]


@pytest.mark.hub
@pytest.mark.cpu_only
@rows_join
@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("google-t5/t5-small", "Seq2SeqLM", "translate English to German: "),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "Q: Where is Rome? A: Italy.\n" * 9 + "Q: "),
    ],
    ids=["t5", "few-shot"],
)
def test_beams_of_real_models(name, kind, prefix):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).float()
    words, options = transformers.AutoTokenizer.from_pretrained(name), {"num_beams": 3, "max_new_tokens": 6}
    texts, expected = [f"Where is {place}?" for place in ("Bonn", "the Eiffel Tower", "Kyoto", "Lake Titicaca")], []
    for text in texts:
        ids = words(prefix + text, return_tensors="pt")
        out = model.generate(**ids, **options)[0, ids.input_ids.shape[1] * (kind == "CausalLM") :]
        expected.append(words.decode(out, skip_special_tokens=True))
    assert evaluate(model, words, texts, prefix=prefix, chat=False, **options).predictions == expected
