import pytest

from safeops import InputError, UnsupportedError
from safeops._core.calls import transformers_version
from safeops._hf import generation
from safeops.evaluation import evaluate
from tests.evaluation.models import alone, build, chat_tokenizer, sentences

pytestmark = pytest.mark.skipif(
    transformers_version() < (4, 45), reason="needs chat templates that can continue a turn"
)
TEXTS, ANSWERS = sentences(5), sentences(5, seed=1)
USER, ASSISTANT = {"role": "user", "content": "w4"}, {"role": "assistant", "content": "w5"}


def run(rows, references=None, **options):
    return evaluate(build("llama"), chat_tokenizer(), rows, references, max_new_tokens=4, progress=False, **options)


def expected(form):
    prompts = [form.format(text=text, answer=answer) for text, answer in zip(TEXTS, ANSWERS, strict=True)]
    return alone(build("llama"), prompts, pad=True, max_new_tokens=4)


def chats(answered):
    pairs = zip(TEXTS, ANSWERS, strict=True)
    return [[USER | {"content": text}, *[ASSISTANT | {"content": answer}] * answered] for text, answer in pairs]


def test_messages_and_wrapped_text_go_through_the_template():
    assert run(chats(False)).predictions == run(TEXTS, chat=True).predictions == expected("w1 {text} w2")
    assert run(TEXTS, chat=True, prefix="w9 ").predictions == expected("w1 w9 {text} w2")
    assert run(TEXTS, chat_template_kwargs={"extra": "w7"}).predictions == expected("w1 {text} w2 w7")
    for rows in (TEXTS, chats(False)):
        assert run(rows, system="w8").predictions == expected("w0 w8 w1 {text} w2")


def test_a_final_assistant_turn_is_the_reference_and_stays_out_of_the_prompt():
    result = run(chats(True), metrics="chrf,loss")
    assert result == run(chats(False), ANSWERS, metrics="chrf,loss")
    assert result.predictions == expected("w1 {text} w2")
    assert run([[USER, ASSISTANT | {"content": [{"type": "text", "text": "w5"}]}]]) == run([[USER]], ["w5"])


def test_it_is_continued_on_request():
    assert run(chats(True), ANSWERS, continue_final_message=True).predictions == expected("w1 {text} w2 {answer}")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[USER], [USER, ASSISTANT]], {"references": ["w1"] * 2}, "Row 1 ends with an assistant turn"),
        ([[USER], [USER, ASSISTANT]], {}, "Row 1 holds its answer.*row 0 does not"),
        ([[ASSISTANT]], {}, "Row 0 has only an assistant turn"),
        ([[USER, ASSISTANT | {"tool_calls": [{}]}]], {}, "not plain text"),
        ([[USER]], {"continue_final_message": True}, "Row 0 does not end with an assistant turn"),
        (["w1"], {"continue_final_message": True}, "Row 0 is no chat"),
        ([[USER], [USER | {"role": "tool"}]], {}, "rejects row 1: no such role"),
        ([[USER | {"role": "system"}, USER]], {"system": "w1"}, "Row 0 has a system message"),
        ([[USER]], {"prefix": "w1"}, "no place for prefix"),
        ([[USER | {"content": [{"type": "image"}]}]], {}, "type image, which a tokenizer would drop"),
        ([{"input_ids": [4]}], {"chat": True}, "cannot be applied"),
    ],
)
def test_what_is_refused(rows, options, message):
    with pytest.raises(InputError, match=message):
        run(rows, **options)


@pytest.mark.parametrize("option", [{"continue_final_message": True}, {"chat_template_kwargs": {"extra": "w7"}}])
def test_an_option_that_an_old_transformers_would_ignore(option, monkeypatch):
    monkeypatch.setattr(generation, "_VERSION", (4, 37))
    with pytest.raises(UnsupportedError, match=f"would ignore {next(iter(option))}"):
        run(chats(True), **option)


def test_postprocess_changes_what_is_scored_and_empty_predictions_are_counted():
    plain = run(TEXTS).predictions
    result = run(TEXTS, [text.upper() for text in plain], metrics="exact_match", postprocess=str.upper)
    assert (result.scores, result.predictions) == ({"exact_match": 1.0}, plain)
    assert run(TEXTS, stop_strings="w").summary()["num_empty"] == len(TEXTS) > result.num_empty
    with pytest.raises(InputError, match="returned None for row 0"):
        run(TEXTS, ANSWERS, postprocess=lambda text: None)


def test_a_metric_that_raises_loses_no_predictions():
    with pytest.raises(ZeroDivisionError) as caught:
        run(TEXTS, ANSWERS, metrics=[lambda predictions, references: 1 / 0])
    assert caught.value.predictions == dict(enumerate(run(TEXTS).predictions))
