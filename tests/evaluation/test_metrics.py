import math

import pytest
import sacrebleu
import torch

from safeops import InputError, evaluation
from safeops.evaluation import _metrics, evaluate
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


def test_words_in_any_script():
    assert _metrics.words("Gro\u0308ße: नदी है, 河水abc。") == ["größe", "नदी", "है", "河", "水", "abc"]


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
