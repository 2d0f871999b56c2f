"""GenerationTrainer under TRL's SFTTrainer."""

import pytest
import sacrebleu

from safeops import InputError
from safeops.evaluation import GenerationTrainer
from tests.evaluation.models import alone, build, chat_tokenizer, sentences
from tests.stacks.training import arguments

pytestmark = pytest.mark.slow
trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
TEXTS, ANSWERS = sentences(6), sentences(6, seed=1)
EARLIER = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}]
FORMATS = {
    "messages": (lambda user, answer: {"messages": [*EARLIER, user, answer]}, "w1 w7 w2 w8 w1 {} w2"),
    "chat completion": (lambda user, answer: {"prompt": [user], "completion": [answer]}, "w1 {} w2"),
    "text completion": (lambda user, answer: {"prompt": user["content"], "completion": " " + answer["content"]}, "{}"),
    "text": (lambda user, answer: {"text": f"{user['content']} {answer['content']}"}, None),
}


class Trainer(GenerationTrainer, trl.SFTTrainer):
    pass


def data(form):
    pairs = zip(TEXTS, ANSWERS, strict=True)
    turns = (({"role": "user", "content": text}, {"role": "assistant", "content": answer}) for text, answer in pairs)
    return datasets.Dataset.from_list([FORMATS[form][0](*pair) for pair in turns])


def trainer(kind, folder, form, settings=(), **options):
    config = trl.SFTConfig(**arguments(folder, learning_rate=0.01, max_steps=1, **dict(settings)))
    if kind is Trainer:
        options |= {"compute_metrics": ["chrf"], "generate_kwargs": {"max_new_tokens": 5}}
    rows = {"train_dataset": data(form), "eval_dataset": data(form)}
    return kind(build("llama"), config, processing_class=chat_tokenizer(), **rows, **options)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("messages", {}),
        ("messages", {"packing": True, "eval_packing": False, "max_length": 32}),
        ("chat completion", {"max_length": 11}),
        ("text completion", {}),
    ],
    ids=str,
)
def test_the_last_answer_is_generated_and_the_loss_is_trls_for_all_rows_at_once(form, settings, tmp_path):
    ours, stock = (trainer(kind, tmp_path, form, settings) for kind in (Trainer, trl.SFTTrainer))
    ours.train(), stock.train()
    stock.args.per_device_eval_batch_size = len(TEXTS)
    texts = alone(stock.model.eval(), map(FORMATS[form][1].format, TEXTS), pad=True, max_new_tokens=5)
    expected = {"eval_chrf": sacrebleu.corpus_chrf(texts, [ANSWERS]).score, "eval_loss": stock.evaluate()["eval_loss"]}
    for actual in (ours.evaluate(), ours.evaluate(data(form))):
        assert {name: actual[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("text", {}, "no prompt"),
        ("messages", {"packing": True, "max_length": 64}, "eval_packing=False"),
        ("chat completion", {"max_length": 6}, "dropped"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_before_training(form, settings, message, tmp_path):
    ours = trainer(Trainer, tmp_path, form, settings)
    with pytest.raises(InputError, match=message):
        ours.train()
    assert ours.state.global_step == 0
