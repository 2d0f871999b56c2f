"""Normalisers, each row's score, the loss alone, and comparing two runs."""

import json
import math
import pickle
import random

import pytest
import sacrebleu
import torch
from sacrebleu.significance import PairedTest

from safeops import InputError
from safeops.evaluation import EvaluationResult, Scores, compare, evaluate, score
from tests.evaluation.models import build, sentences, tokenizer
from tests.support import DEVICE

REFERENCES = [" ".join(sentences(3, seed=n)) for n in range(40)]


def garbled(share, seed):
    rng = random.Random(seed)
    return [" ".join("x" if rng.random() < share else word for word in text.split()) for text in REFERENCES]


def run(texts, references=None, **options):
    return evaluate(build("llama"), tokenizer(), texts, references, max_new_tokens=4, progress=False, **options)


@pytest.mark.parametrize(
    ("normalize", "prediction", "reference"),
    [
        (str.upper, "The Rhine", "the rhine"),
        ("lower", "The rhine", "the Rhine"),
        ("squad", "The  Rhine!", "a rhine"),
        ("whisper_basic", "[music] Der Rhein, ja", "der rhein (leise) ja"),
        ("whisper_english", "It's twenty-one dollars.", "it is $21"),
    ],
)
def test_a_normaliser_changes_both_sides(normalize, prediction, reference):
    metrics = {"wer": "wer", "same": lambda texts, references: texts[0].strip() == references[0][1].strip()}
    result = score([prediction], [["no", reference]], metrics=metrics, normalize=normalize)
    assert result.scores == {"wer": 0, "same": 1} != score([prediction], [["no", reference]], metrics=metrics).scores
    assert "|normalize:" in result.signatures["wer"]


def test_normalize_follows_postprocess_and_leaves_the_loss_and_the_predictions():
    plain = run(sentences(3), sentences(3, seed=1), metrics="loss")
    options = {"postprocess": lambda text: "W", "normalize": lambda text: text.lower()[:1]}
    result = run(sentences(3), sentences(3, seed=1), metrics="exact_match,loss", **options)
    assert (result.scores, result.predictions) == ({"exact_match": 1, **plain.scores}, plain.predictions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": "upper"}, "whisper_english"),
        ({"normalize": len}, "normalize returned"),
        ({"normalize": "lower", "metrics": "loss"}, "metrics of text"),
        ({"postprocess": str.lower, "metrics": "loss"}, "postprocess is for metrics of text"),
        ({"bootstrap": 10, "metrics": []}, "bootstrap is for scores"),
        ({"loss_only": True, "metrics": "loss,chrf"}, "no text to score"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        run(["w1"], ["w2"], **options)


def test_f1_is_squads():
    texts = ["The cat, the hat", "a", "", "Bonn bonn Köln", "no-one's here"]
    answers = [["cat cat", "A hat!"], ["the"], ["x"], ["bonn"], ["noones there"]]
    expected = [2 / 3, 1, 0, 1 / 2, 1 / 2]
    result = score(texts, answers, metrics="f1")
    assert (result.row_scores["f1"], result.scores["f1"]) == (pytest.approx(expected), pytest.approx(sum(expected) / 5))


def test_a_rows_score_is_its_score_alone():
    texts, references = [*garbled(0.3, 0)[:4], "w1 w2"], [*REFERENCES[:4], "w1 w2"]
    rows = score(texts, references, metrics=["bleu", "chrf", "ter", "wer", "rouge1", lambda a, b: 0]).row_scores
    pairs = list(zip(texts, references, strict=True))
    assert rows.pop("bleu") == pytest.approx([sacrebleu.sentence_bleu(a, [b]).score for a, b in pairs])
    assert rows == {
        name: [score([a], [b], metrics=name).scores[name] for a, b in pairs]
        for name in ("chrf", "ter", "wer", "rouge1")
    }


def test_the_folder_has_each_rows_scores_from_the_last_call(tmp_path):
    for metrics in ("loss,chrf", "wer"):
        result = run(sentences(3), REFERENCES[:3], metrics=metrics, output_dir=tmp_path)
        lines = [json.loads(line) for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
        assert lines == [
            {"index": n, "input": text, "prediction": result.predictions[n], "reference": REFERENCES[n]}
            | {"scores": {name: result.row_scores[name][n] for name in metrics.split(",")}}
            for n, text in enumerate(sentences(3))
        ]
    with pytest.raises(InputError, match=r"holds run\.json from another run"):
        score(["a"], ["a"], output_dir=tmp_path)


def test_perplexity_alone_generates_nothing_where_there_is_no_prompt(tmp_path):
    model, texts, widths = build("llama"), REFERENCES[:4], []
    ids = [torch.tensor([tokenizer()(text)["input_ids"]], device=DEVICE) for text in texts]
    losses = [model(row, labels=row).loss.item() for row in ids]
    mean = sum(loss * (row.numel() - 1) for loss, row in zip(losses, ids, strict=True)) / sum(
        r.numel() - 1 for r in ids
    )
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
    for inputs, folder in ((texts, tmp_path), (texts, tmp_path), ([{"input_ids": r, "labels": r} for r in ids], None)):
        result = evaluate(model, tokenizer(), inputs, metrics="loss,perplexity", output_dir=folder)
        assert result.scores == pytest.approx({"loss": mean, "perplexity": math.exp(mean)}, rel=1e-4)
        assert (result.row_scores["loss"], result.predictions) == (pytest.approx(losses, rel=1e-4), [])
    assert len(widths) == 2 + 2 * 2  # Each use of the folder tries the hook on the row and on one token.
    for text, message in (("w1", "none to predict"), ("w1 " * 41, "at most 40")):
        with pytest.raises(InputError, match=message):
            run([text], metrics="perplexity")
    assert run(["w1 " * 41], metrics="loss", truncation=True).scores == run(["w1 " * 40], metrics="loss").scores


def test_loss_only_spares_the_generation_and_shares_its_folder(tmp_path):
    options = {"references": REFERENCES[:3], "metrics": "loss", "output_dir": tmp_path}
    result = run(sentences(3), loss_only=True, **options)
    assert (result.predictions, (tmp_path / "predictions.jsonl").exists()) == ([], False)
    assert (
        run(sentences(3), **options).scores == result.scores == run(sentences(3), REFERENCES[:3], metrics="loss").scores
    )


@pytest.mark.parametrize("metric", [sacrebleu.BLEU(), sacrebleu.CHRF(word_order=2), sacrebleu.TER()], ids=type)
def test_the_p_value_is_sacrebleus(metric, tmp_path, monkeypatch):
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    a, b = garbled(0.2, 0), garbled(0.24, 1)
    test = PairedTest([("b", b), ("a", a)], {"m": metric}, [REFERENCES], test_type="bs", n_samples=1000)
    theirs, ours = list(test()[1].values())[1]
    first, second = score(a, REFERENCES, metrics=metric), score(b, REFERENCES, metrics=metric, output_dir=tmp_path)
    result = compare(first, second)
    assert 0.005 < result.p_value == pytest.approx(ours.p_value, abs=0.0011)
    assert result.interval[0] < result.difference == pytest.approx(ours.score - theirs.score)
    assert result.difference < result.interval[1]
    assert compare(first, tmp_path) == result != compare(first, second, seed=1)


def test_a_run_does_not_differ_from_itself_and_a_clear_gap_does():
    good, bad = (score(garbled(share, 0), REFERENCES, metrics="chrf,wer") for share in (0.1, 0.6))
    same, gap = compare(good, good), compare(good, bad, metric="wer")
    assert (same.metric, same.difference, same.interval, same.p_value) == ("chrf", 0, (0, 0), 1)
    assert (gap.difference, gap.p_value) == (good.scores["wer"] - bad.scores["wer"], 1 / 1001)
    assert gap.interval[1] < 0


def test_runs_that_cannot_be_compared(tmp_path):
    texts, references = sentences(3), REFERENCES[:3]
    first = run(texts, references)
    for other, message in [
        (run(texts[:2], references[:2]), "different rows: 3 and 2"),
        (run(texts, references[::-1]), "row 0 has other references"),
        (run(texts[::-1], references), "row 0 has other inputs"),
        (run(texts, references, normalize="lower"), "Score both in the same way"),
        (run(texts, references, metrics="wer"), "a has bleu, chrf, and b has wer"),
        (tmp_path, "no statistics of a finished run"),
        (first.scores, "b is a dict"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(first, other)
    assert compare(first, run(texts[::-1], references), same_inputs=False).a == first.scores["bleu"]
    assert compare(first, run(texts, references, prefix="w1 ")).a == first.scores["bleu"]


@pytest.mark.parametrize(("cls", "module"), [(EvaluationResult, "_evaluate"), (Scores, "_metrics")])
def test_a_result_that_an_earlier_release_pickled(cls, module):
    old = object.__new__(cls)
    vars(old)["scores"] = {"bleu": 1.0}
    data = pickle.dumps(old, 0).replace(cls.__module__.encode(), f"safeops.evaluation.{module}".encode())
    result = pickle.loads(data)
    assert (type(result), result.scores, result.row_scores) == (cls, {"bleu": 1.0}, {})
