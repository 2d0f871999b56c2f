import functools
import math
import random

import pytest
import sacrebleu
import torch

from safeops import InputError, evaluation
from safeops.evaluation import evaluate
from safeops.evaluation.metrics import _rouge, _words
from tests.evaluation.models import build, sentences, tokenizer
from tests.support import DEVICE

PREDICTIONS = ["The river rose by 2.5 m, then fell.", "", "a cat sat on the mat today", " It's raining", "the the the"]
FIRST = ["The river rose 2.5 m and then fell.", "Nothing here", "the cat sat on the mat", "It's raining", "the end"]
SECOND = ["A river rose by 2.5 m, then it fell.", None, "a cat sat on a mat today", None, None]
SEVERAL = [[text for text in pair if text] for pair in zip(FIRST, SECOND, strict=True)]


def score(metrics, predictions=PREDICTIONS, references=FIRST, **options):
    return evaluation.score(predictions, references, metrics=metrics, **options)


@pytest.mark.parametrize(
    ("name", "metric"), [("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF), ("ter", sacrebleu.TER)]
)
@pytest.mark.parametrize(("references", "streams"), [(FIRST, [FIRST]), (SEVERAL, [FIRST, SECOND])])
def test_as_sacrebleu_on_the_whole_corpus(name, metric, references, streams):
    theirs, ours = metric(), score(name, references=references)
    assert ours.scores[name] == pytest.approx(theirs.corpus_score(PREDICTIONS, streams).score, rel=1e-12)
    assert ours.signatures[name] == str(theirs.get_signature())


def test_a_configured_sacrebleu_metric():
    expected = sacrebleu.corpus_bleu(PREDICTIONS, [FIRST], tokenize="char").score
    assert score([sacrebleu.BLEU(tokenize="char")]).scores == {"bleu": pytest.approx(expected)}


def test_as_jiwer_and_exact_match():
    jiwer = pytest.importorskip("jiwer")
    expected = {"wer": jiwer.wer(FIRST, PREDICTIONS), "cer": jiwer.cer(FIRST, PREDICTIONS), "exact_match": 0.2}
    assert score("wer, CER,exact_match").scores == pytest.approx(expected)
    assert score("wer", ["a b"], [["x y z", "a c"]]).scores == {"wer": 0.5}


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL"])
def test_as_rouge_score_and_right_for_other_scripts(name):
    if name == "rougeL":
        pytest.importorskip("rapidfuzz")
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer([name])
    expected = sum(
        scorer.score_multi(refs, text)[name].fmeasure for refs, text in zip(SEVERAL, PREDICTIONS, strict=True)
    )
    assert score(name, references=SEVERAL).scores[name] == pytest.approx(expected / 5)
    texts = ["река течёт быстро", "नदी तेज़ बहती है", "河水上涨了"]
    assert scorer.score(texts[0], texts[0])[name].fmeasure == 0
    assert score(name, texts, texts).scores[name] == 1


@pytest.mark.parametrize("name", _rouge.NAMES)
def test_every_rouge_on_summaries_of_several_lines(name):
    for package in _rouge.packages(name):
        pytest.importorskip(package)
    kind, rng = name.removesuffix("_stem"), random.Random(0)
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer([kind], use_stemmer=kind != name)
    pieces = ["run", "runs", "Running", "was", "wa", "rivers", "river.", "dying", "die", "\n"]
    for _ in range(100):
        text, reference = (" ".join(rng.choices(pieces, k=rng.randrange(90))) for _ in range(2))
        assert score(name, [text], [reference]).scores[name] == pytest.approx(scorer.score(reference, text)[kind][2])


def test_a_line_too_long_for_rouge_lsum():
    with pytest.raises(InputError, match="limit for rougeLsum"):
        score("rougeLsum", ["a"], ["a " * 50_001])


CHINESE = ["河水在夜里上涨了两米", "我们用 PyTorch Lightning 训练这个模型"]


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (CHINESE, "zh"),
        ([*CHINESE, FIRST[0], "2019", "1 2 3"], "zh"),
        (["川の水位は夜のうちに上がった", "東京都知事選挙の結果"], "char"),
        (["แม่น้ำสูงขึ้นสองเมตรในเวลากลางคืน"], "char"),
        (["ཆུ་བོ་མཚན་མོར་རྒྱས་སོང་"], "char"),
        (["강물이 밤사이 이 미터 불어났다"], "13a"),
        ([*FIRST[:2], CHINESE[0] * 9], "13a"),
        (["The Yangtze (长江) rose by two metres"], "13a"),
    ],
)
def test_bleu_splits_text_as_most_references_need(references, expected):
    predictions = [text[:-2] for text in references]
    result = score("bleu", predictions, references)
    assert result.scores["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(predictions, [references], tokenize=expected).score
    )
    assert result.scores["bleu"] > 30
    assert f"tok:{expected}|" in result.signatures["bleu"]


def test_ter_counts_chinese_characters():
    result = score("ter", ["河水在夜里上涨了三米"], CHINESE[:1])
    assert (result.scores["ter"], "asian:yes" in result.signatures["ter"]) == (10, True)


def test_a_function_that_asks_for_inputs_and_indices():
    sources, seen = [{"id": row} for row in range(5)], []

    def metric(predictions, references, indices, *, inputs):
        seen.append(tuple(indices))
        for column, whole in ((predictions, PREDICTIONS), (references, FIRST), (inputs, sources)):
            assert column == [whole[row] for row in indices]
        return {f"row {row}": row for row in indices}

    assert score([metric], inputs=iter(sources), bootstrap=9).intervals["row 3"] == (3, 3)
    assert (seen[0], len(set(seen))) == ((0, 1, 2, 3, 4), 10)
    with pytest.raises(InputError, match="asks for inputs"):
        score([metric])


def test_a_function_that_only_has_a_parameter_of_that_name():
    metrics = {
        "first": lambda inputs, indices: len(inputs),
        "bound": functools.partial(lambda p, r, inputs: inputs, inputs=7),
        "open": lambda p, r, **more: len(more),
    }
    assert score(metrics, inputs=FIRST).scores == {"first": 5, "bound": 7, "open": 0}
    assert score({"optional": lambda p, r, inputs=None: inputs is None}).scores == {"optional": 1}


def test_evaluate_hands_a_function_its_inputs():
    def same(predictions, references, inputs):
        return inputs == references

    assert evaluate(build(), tokenizer(), sentences(), sentences(), metrics=[same], max_new_tokens=1).scores["same"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictions": "one text"}, "predictions is a str"),
        ({"predictions": [], "references": []}, "empty"),
        ({"predictions": [*PREDICTIONS[:4], math.nan]}, "Row 4 of predictions"),
        ({"references": [FIRST]}, "5 predictions but 1 references"),
        ({"inputs": FIRST[:2]}, "5 predictions but 2 inputs"),
        ({"metrics": "loss"}, "need a model"),
        ({"metrics": [lambda prediction: 0]}, "cannot be called"),
    ],
)
def test_what_score_refuses(arguments, message):
    with pytest.raises(InputError, match=message):
        score(**{"metrics": None} | arguments)


def test_words_in_any_script():
    assert _words.words("Gro\u0308ße: नदी है, 河水abc。") == ["größe", "नदी", "है", "河", "水", "abc"]


def test_callables():
    def longer(predictions, references):
        return sum(map(len, predictions)) / sum(map(len, references))

    assert score([longer, lambda p, r: {"rows": len(p)}], ["abcd"], ["ab"]).scores == {"longer": 2, "rows": 1}
    for metrics in ([lambda p, r: "good"], [lambda p, r: 0, lambda p, r: 1], ["ter", lambda p, r: {"ter": 0}]):
        with pytest.raises(InputError):
            score(metrics)


def test_a_bootstrap_interval_is_that_of_a_proportion():
    arguments = ("exact_match", ["a", "b"] * 200, ["a"] * 400)
    result = score(*arguments, bootstrap=2000)
    assert result.intervals["exact_match"] == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)
    assert score(*arguments, bootstrap=2000) == result


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
def test_loss_is_token_weighted_whatever_the_batching(family):
    model, words, texts, references = build(family), tokenizer(), sentences(), sentences(seed=1)
    total = count = 0
    for text, reference in zip(texts, references, strict=True):
        ids, labels = words(text)["input_ids"], words(reference)["input_ids"]
        if family == "gpt2":
            ids, labels = [*ids, *labels, 1], [*[-100] * len(ids), *labels, 1]
        targets = sum(label != -100 for label in labels)
        loss = model(torch.tensor([ids], device=DEVICE), labels=torch.tensor([labels], device=DEVICE)).loss.item()
        total, count = total + loss * targets, count + targets
    for budget in (None, 20, 1):
        result = evaluate(
            model, words, texts, references, metrics="loss,perplexity", token_budget=budget, max_new_tokens=1
        )
        assert result.scores["loss"] == pytest.approx(total / count, rel=1e-5)
        assert result.scores["perplexity"] == math.exp(result.scores["loss"])
