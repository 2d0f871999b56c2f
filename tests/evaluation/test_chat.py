import pytest
import torch

from safeops import InputError, UnsupportedError
from safeops._core.calls import transformers_version
from safeops._hf import generation
from safeops.evaluation import evaluate
from tests.evaluation.models import alone, build, chat_tokenizer, sentences
from tests.support import DEVICE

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


def marked(template, special=True, family="llama"):
    """A tokenizer whose w20 to w22 are added tokens, and a model that has no end token."""
    words, model = chat_tokenizer(), build(family)
    words.add_tokens(["w20", "w21", "w22"], special_tokens=special)
    words.chat_template = (
        "{% for m in messages %}" + template + "{% endfor %}{% if add_generation_prompt %}w22{% endif %}"
    )
    return model, words


ROLE = "{{ 'w21' if m.role == 'user' else 'w22' }} {{ m.content }} "


def test_plain_text_for_a_chat_model_needs_a_decision():
    with pytest.raises(InputError, match=r"Row 1 is plain text[\s\S]*chat=True.*chat=False"):
        run(["w1 w4 w2", "w5"])
    assert run(TEXTS, chat=False).predictions == expected("{text}")
    assert run([f"w1 {text} w2" for text in TEXTS]).predictions == expected("w1 {text} w2")
    model, words = marked(ROLE + "w20 ")
    assert evaluate(model, words, ["w21 w4 w20  w22 w5"], max_new_tokens=1).predictions  # With a start of the answer.
    for options in ({"chat": False, "system": "w8"}, {"chat": "no"}):
        with pytest.raises(InputError, match="chat"):
            run(TEXTS, **options)


@pytest.mark.parametrize(("template", "end"), [(ROLE + "w20 ", 23), (ROLE, 24)], ids=["closed", "until the next turn"])
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("beams", [1, 2])
def test_generation_stops_at_the_end_of_the_turn(template, end, special, beams):
    (model, words), options = marked(template, special), {"max_new_tokens": 9, "num_beams": beams}
    options["sequence_bias"] = {(end,): 3.0}

    def reference(eos):
        chats_ = (words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats(False))
        prompts = [torch.tensor([words(text)["input_ids"]], device=DEVICE) for text in chats_]
        rows = [model.generate(ids, eos_token_id=eos, **options)[0, ids.shape[1] :].tolist() for ids in prompts]
        return words.batch_decode([[n for n in row if n not in eos] for row in rows], skip_special_tokens=True)

    assert evaluate(model, words, TEXTS, chat=True, **options).predictions == reference([1, end]) != reference([1])
    assert evaluate(model, words, TEXTS, chat=True, eos_token_id=1, **options).predictions == reference([1])


def test_rows_that_ran_past_their_turn_are_not_mixed_with_others(tmp_path):
    (model, words), options = marked(ROLE + "w20 "), {"chat": True, "max_new_tokens": 3, "output_dir": tmp_path}
    before = evaluate(model, words, TEXTS, eos_token_id=1, **options)  # It records what earlier releases did.
    with pytest.raises(InputError, match=r"not stopped at the chat template's end[\s\S]*eos_token_id=1"):
        evaluate(model, words, TEXTS, **options)
    assert evaluate(model, words, TEXTS, eos_token_id=1, **options) == before


def test_a_reference_may_be_a_conversational_completion():
    completions = [[ASSISTANT | {"content": answer}] for answer in ANSWERS]
    assert run(chats(False), completions) == run(chats(False), ANSWERS)
    with pytest.raises(InputError, match="Row 0 of references holds messages that are not one assistant turn"):
        run(chats(False), [[USER]] * 5)
