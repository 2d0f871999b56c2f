import inspect
import sys

import numpy as np
import pytest
import sacrebleu
import torch
import transformers

from safeops import InputError, UnsupportedError
from safeops._core.calls import transformers_version
from safeops.evaluation import GenerationTrainer, score
from tests.evaluation.models import SMALL, TOKENS, alone, build, sentences, tokenizer
from tests.support import DEVICE

pytest.importorskip("accelerate")
TEXTS, REFERENCES, WORDS = sentences(9), sentences(9, seed=1), tokenizer(pad=True)


def rows(family):
    data = []
    for text, reference in zip(TEXTS, REFERENCES, strict=True):
        ids, labels = WORDS(text)["input_ids"], [*WORDS(reference)["input_ids"], 1]
        if family == "gpt2":
            ids, labels = ids + labels, [-100] * len(ids) + labels
        data.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels, "raw": reference + " !"})
    return data


def trainer(family, folder, compute_metrics, arguments=None, **options):
    model = build(family)
    arguments = transformers.TrainingArguments(str(folder), report_to=[], disable_tqdm=True, **arguments or {})
    collator = transformers.DataCollatorForSeq2Seq(WORDS, model, pad_to_multiple_of=8)
    options = {
        "train_dataset": rows(family),
        "eval_dataset": rows(family),
        "generate_kwargs": {"max_new_tokens": 6},
        **options,
    }
    return GenerationTrainer(model, arguments, collator, compute_metrics=compute_metrics, **options)


def assert_evaluates_as_one_row_at_a_time(family, folder, **arguments):
    seen = {}

    def compute_metrics(prediction):
        ids, labels = prediction
        seen.update(
            texts=WORDS.batch_decode(ids, skip_special_tokens=True),
            labels=[row[row != -100].tolist() for row in labels],
        )
        return {"length": np.count_nonzero(ids != 0, 1).mean(), "longest": np.argmax(ids == 0, 1).max()}

    metrics, model, data = trainer(family, folder, compute_metrics, arguments).evaluate(), build(family), rows(family)
    answers = [[label for label in row["labels"] if label != -100] for row in data]
    assert seen == {"texts": alone(model, TEXTS, pad=True, max_new_tokens=6), "labels": answers}
    losses = [
        model(**{k: torch.tensor([row[k]], device=DEVICE) for k in ("input_ids", "labels")}).loss.item() for row in data
    ]
    assert metrics["eval_loss"] == pytest.approx(np.average(losses, weights=list(map(len, answers))), rel=1e-5)
    assert {"eval_length", "eval_num_hit_limit", "eval_runtime"} <= metrics.keys()


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_compute_metrics_gets_generated_ids_in_data_order(family, tmp_path):
    assert_evaluates_as_one_row_at_a_time(family, tmp_path, per_device_eval_batch_size=2)


@pytest.mark.parametrize("column", [None, "raw"])
def test_named_metrics_on_several_data_sets(tmp_path, column):
    data = pytest.importorskip("datasets").Dataset.from_list(rows("t5"))
    runner = trainer("t5", tmp_path, ["chrf"], eval_dataset={"a": data, "b": data.select([0])}, reference_column=column)
    references = [row["raw"] for row in data] if column else REFERENCES
    expected = sacrebleu.corpus_chrf(alone(build(), TEXTS, pad=True, max_new_tokens=3), [references]).score
    assert runner.evaluate(max_new_tokens=3)["eval_a_chrf"] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_predict_without_labels(family, tmp_path):
    out = trainer(family, tmp_path, "bleu").predict([{"input_ids": WORDS(text)["input_ids"]} for text in TEXTS])
    assert WORDS.batch_decode(out.predictions, skip_special_tokens=True) == alone(
        build(family), TEXTS, True, max_new_tokens=6
    )
    assert out.label_ids is None


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_evaluation_during_training_loads_the_best_model(family, tmp_path):
    strategy = "eval_strategy" if hasattr(transformers.TrainingArguments, "eval_strategy") else "evaluation_strategy"
    arguments = {strategy: "epoch", "save_strategy": "epoch", "learning_rate": 0.05}
    runner = trainer(
        family, tmp_path, ["chrf"], arguments | {"load_best_model_at_end": True, "metric_for_best_model": "chrf"}
    )
    runner.train()
    scores = [entry["eval_chrf"] for entry in runner.state.log_history if "eval_chrf" in entry]
    assert len(set(scores)) == 3
    assert runner.evaluate()["eval_chrf"] == max(scores)


@pytest.mark.parametrize(
    "on_logits",
    [
        lambda p: np.argmax(p.predictions, axis=-1),
        lambda p: p.predictions[0].argmax(-1),
        lambda p: np.argmax(np.exp(p.predictions / 9), -1),
        lambda p: torch.tensor(p.predictions).float().softmax(-1).argmax(-1),
        lambda p: np.argmax(np.asarray(p[0]), -1),
        lambda p: torch.argmax(torch.tensor(p.predictions), dim=-1),
        lambda p: torch.from_numpy(p.predictions).max(-1),
        lambda p: p.predictions[:, :-1].argmax(-1),
        lambda p: p.predictions[:, :-1, :],
        lambda p: p.predictions[p.predictions > 0].argmax(-1),
        lambda p: np.argsort(p.predictions, -1)[..., -3:],
        lambda p: {"accuracy": np.array(p.predictions)[:, 1:].argmax(-1).mean()},
        lambda p: torch.tensor(p.predictions)[:, :-1, :],
        lambda p: torch.from_numpy(p.predictions[:2, 1:]).topk(2),
        lambda p: torch.as_tensor(p.predictions).flatten().topk(1),
        lambda p: {"found": (torch.from_numpy(np.array(p.predictions)).argmax(-1) == 29).sum()},
    ],
)
def test_a_function_written_for_logits(on_logits, tmp_path):
    with pytest.raises(InputError, match=r'compute_metrics=\["bleu", "chrf"\]'):
        trainer("t5", tmp_path, on_logits).evaluate()


def test_a_legitimate_argmax(tmp_path):
    def on_masks(prediction):
        assert sys.getprofile() is profiler
        ids = prediction.predictions
        ends = np.argmax(ids == 0, 1) + torch.tensor(ids).eq(0).int().argmax(1).numpy()
        return {
            "ends": np.array(ends).sum(),
            "longest": np.count_nonzero(ids, 1).argmax(),
            "kinds": len(np.unique(ids)),
        }

    def on_ids(prediction):
        return {"where": prediction.predictions.argmax()}

    profiler = sys.getprofile()
    assert trainer("t5", tmp_path, on_masks).evaluate()["eval_kinds"] > 1
    assert "eval_where" in trainer("t5", tmp_path, on_ids, allow_argmax=True).evaluate()


def seq2seq(kind, folder, model=None, data=None, arguments=None, **options):
    arguments = {"report_to": [], "disable_tqdm": True, "predict_with_generate": True, **(arguments or {})}
    model = model or build("t5", pad_token_id=0)
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), per_device_eval_batch_size=9, **arguments)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Under DataParallel the stock loop doubles a smoothed loss.
    collator = transformers.DataCollatorForSeq2Seq(WORDS, model)
    return kind(model, arguments, collator, eval_dataset=data or rows("t5"), **options)


@pytest.mark.parametrize("how", ["None", "keywords", "object", "folder", "file"])
def test_generation_arguments_mean_what_they_mean_to_seq2seq_trainer(how, tmp_path):
    if how in ("object", "folder", "file") and transformers_version() < (4, 34):
        pytest.skip("this Seq2SeqTrainer puts 20 in place of the config's max_length")
    config = transformers.GenerationConfig(max_length=7, decoder_start_token_id=0, eos_token_id=1, pad_token_id=0)
    config.save_pretrained(tmp_path)
    configs = {"object": config, "folder": str(tmp_path), "file": str(tmp_path / "generation_config.json")}
    arguments = (
        {"generation_config": configs[how]}
        if how in configs
        else {"generation_max_length": 5, "generation_num_beams": 3}
    )
    call = {"None": {"max_length": None, "num_beams": None}, "keywords": {"max_length": 6, "num_beams": 1}}.get(how, {})
    texts = []
    for kind in (transformers.Seq2SeqTrainer, GenerationTrainer):
        model = build("t5", pad_token_id=0)
        model.generation_config.no_repeat_ngram_size = 1
        out = seq2seq(kind, tmp_path, model, arguments=arguments, compute_metrics=lambda _: {}).predict(
            rows("t5"), **call
        )
        texts.append(WORDS.batch_decode(out.predictions, skip_special_tokens=True))
    assert texts[0] == texts[1]


@pytest.mark.parametrize("how", ["compute_loss", "compute_loss_func", "smoothing", "forward"])
def test_eval_loss_is_the_trainers_own(how, tmp_path):
    if how == "compute_loss_func" and how not in inspect.signature(transformers.Trainer).parameters:
        pytest.skip("this Trainer has no compute_loss_func")

    class Penalised(transformers.T5ForConditionalGeneration):
        def forward(self, input_ids=None, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
            out = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            if labels is not None:
                out["loss"] = out.loss + 7
            return out

    def evaluated(base, **options):
        class Scaled(base):
            def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
                loss, outputs = super().compute_loss(model, inputs, True, **kwargs)
                return (100 * loss, outputs) if return_outputs else 100 * loss

        model = build("t5", pad_token_id=0)
        if how == "forward":
            model.__class__ = Penalised
        options |= {how: lambda out, labels, **_: out.logits.abs().mean()} if how == "compute_loss_func" else {}
        arguments = {"label_smoothing_factor": 0.3 * (how == "smoothing"), "generation_max_length": 3}
        return seq2seq(
            Scaled if how == "compute_loss" else base, tmp_path, model, None, arguments, **options
        ).evaluate()

    actual, plain = (
        evaluated(GenerationTrainer, compute_metrics=["perplexity"]),
        seq2seq(GenerationTrainer, tmp_path).evaluate(),
    )
    assert (
        actual["eval_loss"]
        == pytest.approx(evaluated(transformers.Trainer)["eval_loss"], rel=1e-4)
        != plain["eval_loss"]
    )
    assert np.log(actual["eval_perplexity"]) == pytest.approx(plain["eval_loss"], rel=1e-4)


def test_an_unknown_token_in_the_labels_is_a_word_that_nothing_matches(tmp_path):
    words, seen = tokenizer(pad=True), []
    words.add_special_tokens({"unk_token": "<unk>"})
    runner = trainer("t5", tmp_path, {"seen": lambda texts, references: seen.extend(references) or 0})
    runner.data_collator.tokenizer = words
    runner.evaluate([{"input_ids": [4], "labels": [4, 2, 5, 1, 0]}])
    scores = score(["w1 w2", "w1 <unk> w2", "w1 unk w2"], seen * 3, metrics="wer,rouge1").scores
    assert (len(seen[0].split()), scores["wer"]) == (3, pytest.approx(1 / 3))
    assert scores["rouge1"] <= 0.8


def test_stop_strings_and_postprocess(tmp_path):
    whole = alone(build("gpt2"), TEXTS, True, max_new_tokens=6)
    stop, seen = " " + max(whole, key=len).split()[2], []
    options = {"generate_kwargs": {"max_new_tokens": 6, "stop_strings": [stop + " "]}, "postprocess": str.upper}
    out = trainer("gpt2", tmp_path, {"seen": lambda texts, _: seen.extend(texts) or 0}, **options).predict(rows("gpt2"))
    texts = WORDS.batch_decode(out.predictions, skip_special_tokens=True)
    assert [text.upper() for text in texts] == seen
    assert all(stop + " " not in text and own.startswith(text) for text, own in zip(texts, whole, strict=True))
    assert texts != whole


def test_rows_that_cannot_be_evaluated_are_refused_before_the_first_step(tmp_path):
    runner = trainer("gpt2", tmp_path, ["bleu"], eval_dataset={"a": [{"input_ids": [4, 5], "labels": [4, 5]}]})
    with pytest.raises(InputError, match="Label the prompt -100"):
        runner.train()
    assert runner.state.global_step == 0


def test_what_is_refused_before_training(tmp_path):
    for options in ({"preprocess_logits_for_metrics": lambda x, y: x}, {"generate_kwargs": {"beams": 2}}):
        with pytest.raises(InputError):
            trainer("t5", tmp_path, None, **options)
    with pytest.raises(InputError, match="no metric"):
        trainer("t5", tmp_path, ["blue"])


def test_a_decoder_only_row_needs_a_prompt_to_generate_but_not_for_its_loss(tmp_path):
    data = [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}]
    assert trainer("gpt2", tmp_path, None).evaluate(data)["eval_loss"] > 0
    with pytest.raises(InputError, match="Label the prompt -100"):
        trainer("gpt2", tmp_path, ["bleu"]).evaluate(data)
    with pytest.raises(InputError, match="several labelled spans"):
        trainer("gpt2", tmp_path, ["bleu"]).evaluate([{"input_ids": [4, 5, 6, 7], "labels": [-100, 5, -100, 7]}])


def plain_trainer(folder, data, **options):
    arguments = transformers.TrainingArguments(str(folder), report_to=[], disable_tqdm=True)
    return GenerationTrainer(build("gpt2"), arguments, eval_dataset=data, **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([{"input_ids": [3]}], {"compute_metrics": ["chrf"]}, "need a tokenizer"),
        ([{"input_ids": [3]}], {"reference_column": "raw"}, "no column 'raw'"),
        ([{"input_ids": [3, 4], "labels": [4]}], {}, "2 input_ids but 1 labels"),
        ([{"input_ids": [3, 4], "labels": [-100, 4]}, {"input_ids": [3]}], {}, "all or none"),
    ],
)
def test_data_that_cannot_be_scored(tmp_path, data, options, message):
    with pytest.raises(InputError, match=message):
        plain_trainer(tmp_path, data, **options).evaluate()


def test_fsdp1_is_refused_before_training(tmp_path, monkeypatch):
    prepare = transformers.Trainer.__init__

    def as_under_fsdp1(self, *args, **kwargs):
        prepare(self, *args, **kwargs)
        self.is_fsdp_enabled = True

    monkeypatch.setattr(transformers.Trainer, "__init__", as_under_fsdp1)
    with pytest.raises(UnsupportedError, match="FSDP1"):
        plain_trainer(tmp_path, [])


def test_a_stock_model_with_another_loss_gives_the_trainers_figure(tmp_path):
    """BART's decoder does not shift its labels."""
    model = transformers.BartForCausalLM(build("bart").config)
    arguments = transformers.TrainingArguments(
        str(tmp_path), report_to=[], disable_tqdm=True, prediction_loss_only=True
    )
    ours, stock = (
        cls(model, arguments, transformers.DataCollatorForSeq2Seq(WORDS), eval_dataset=rows("gpt2")).evaluate()
        for cls in (GenerationTrainer, transformers.Trainer)
    )
    assert ours["eval_loss"] == pytest.approx(stock["eval_loss"])


class Found:
    """For logits, with its argmax behind a conversion and a method."""

    def __init__(self, references=None):
        self.references = references

    def likeliest(self, logits):
        return np.asarray(logits).argmax(-1)

    def __call__(self, output):
        texts = [WORDS.decode(row) for row in self.likeliest(output.predictions)]
        answers = self.references or [WORDS.decode(row[row != -100]) for row in output.label_ids]
        return {"found": np.mean([len({*a.split()} & {*b.split()}) for a, b in zip(texts, answers, strict=True)])}


def confidence(output):
    odds = np.exp(np.array(output.predictions, float))
    return {"first": (odds / odds.sum(-1, keepdims=True))[..., 3].mean()}


def on_real_rows(function):
    def metric(output):
        assert output.label_ids.shape[1] > 5
        return {"value": function(output.predictions)}

    return metric


FOR_LOGITS = {
    "method": Found(),
    "held references": Found(REFERENCES),
    "softmax": confidence,
    "one result": lambda output: {"rare": (np.asarray(output.predictions).argmax(-1) == 29).mean()},
    "one result for ids": lambda output: {"top": np.argsort(np.asarray(output.predictions))[..., -1].max()},
    "fails, argmax": on_real_rows(lambda logits: np.asarray(logits).argmax(-1).mean()),
    "fails, floats": on_real_rows(lambda logits: np.asarray(logits, np.float32).argmax(-1).mean()),
    "fails, exp": on_real_rows(lambda logits: np.exp(np.asarray(logits)).sum(-1).mean()),
}


@pytest.mark.parametrize("function", FOR_LOGITS.values(), ids=FOR_LOGITS)
def test_a_function_for_logits_is_found_by_calling_it_before_any_work(function, tmp_path):
    runner = trainer("gpt2", tmp_path, function)
    runner.model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))
    for method in (runner.evaluate, runner.train):
        with pytest.raises(InputError, match="written for logits"):
            method()


@pytest.mark.parametrize(
    "on_ids",
    [
        lambda ids: np.asarray(ids == 1).argmax(1).mean(),
        lambda ids: np.count_nonzero(np.array(ids), 1).mean(),
        lambda ids: len(np.unique(ids)),
        lambda ids: (np.asarray(ids) > 28).sum(),
        lambda ids: np.asarray(ids).max(),
        lambda ids: (ids.argmax(-1) if ids.ndim == 3 else ids).mean(),
    ],
)
def test_a_function_for_ids_that_also_runs_on_logits(on_ids, tmp_path):
    runner = trainer("gpt2", tmp_path, lambda output: {"value": on_ids(output.predictions)})
    out = runner.predict(rows("gpt2"))
    assert out.metrics["test_value"] == on_ids(out.predictions)


def test_a_function_for_ids_that_fails_on_made_up_rows(tmp_path):
    def words(ids):
        ids = np.asarray(ids)
        return len(" ".join(WORDS.batch_decode(np.where(ids >= 0, ids, 0), skip_special_tokens=True)).split())

    out = trainer("gpt2", tmp_path, on_real_rows(words)).predict(rows("gpt2"))
    assert out.metrics["test_value"] == words(out.predictions) > 0


@pytest.mark.parametrize("allow_argmax", [False, True])
def test_the_made_up_input_comes_once_or_not_at_all(allow_argmax, tmp_path):
    sizes = []
    runner = trainer(
        "t5", tmp_path, lambda output: sizes.append(len(output.label_ids)) or {}, allow_argmax=allow_argmax
    )
    runner.evaluate(), runner.evaluate()
    assert sizes == [2, 2] * (not allow_argmax) + [9, 9]


def test_predictions_and_labels_are_as_wide_as_under_seq2seq_trainer(tmp_path):
    name = "processing_class" if transformers_version() >= (4, 46) else "tokenizer"
    options = {"arguments": {"generation_max_length": 12}, "compute_metrics": lambda _: {}, name: WORDS}
    ours, stock = (
        seq2seq(kind, tmp_path, **options).predict(rows("t5"))
        for kind in (GenerationTrainer, transformers.Seq2SeqTrainer)
    )
    assert ours.predictions.shape == ours.label_ids.shape == stock.predictions.shape == stock.label_ids.shape
    out = trainer("gpt2", tmp_path, None).predict(rows("gpt2"))
    assert out.predictions.shape == out.label_ids.shape


@pytest.mark.parametrize("has_prompt", [False, True])
def test_perplexity_alone_generates_nothing(has_prompt, tmp_path):
    data = rows("gpt2") if has_prompt else [row | {"labels": row["input_ids"]} for row in rows("gpt2")]
    runner, widths = trainer("gpt2", tmp_path, ["perplexity"], {"max_steps": 1}, eval_dataset=data), []
    runner.train()
    with torch.no_grad():
        batch = runner.data_collator([{name: row[name] for name in row.keys() - {"raw"}} for row in data])
        expected = runner.model.eval()(**batch.to(DEVICE)).loss.exp().item()
    runner.model.transformer.wte.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
    assert runner.evaluate()["eval_perplexity"] == pytest.approx(expected, rel=1e-4)
    assert min(widths) > 1
    assert len(runner.predict(rows("gpt2")).predictions) == 9


def test_normalize(tmp_path):
    runner = trainer("t5", tmp_path, "exact_match", normalize=lambda text: "same")
    assert runner.evaluate()["eval_exact_match"] == 1
    with pytest.raises(InputError, match="normalize is for named metrics"):
        trainer("t5", tmp_path, None, normalize="lower")


def eval_loss(base, how, model, size, folder, **arguments):
    class Overridden(base):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            if how in ("none", "super"):
                return super().compute_loss(model, inputs, return_outputs, **kwargs)
            labels = inputs.pop("labels")[:, 1:]
            outputs = model(**inputs)
            losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none").sum(1)
            counts = (labels != -100).sum(1)
            loss = (losses / counts).mean() if how == "mean of rows" else losses.sum() / counts.sum()
            if how == "in-batch":
                loss = loss + outputs.logits[:, 0].var(0, correction=0).mean()
            if how == "last row" and WORDS.decode(labels[-1][labels[-1] > 1]) == REFERENCES[-1]:
                loss = loss + 1
            return (loss, outputs) if return_outputs else loss

    arguments |= {"report_to": [], "disable_tqdm": True, "prediction_loss_only": True}
    arguments = transformers.TrainingArguments(str(folder), per_device_eval_batch_size=size, **arguments)
    arguments._n_gpu = min(arguments.n_gpu, 1)
    runner = (base if how == "none" else Overridden)(model, arguments, transformers.DataCollatorForSeq2Seq(WORDS))
    return runner.evaluate(rows("gpt2"))["eval_loss"]


def mixtral():
    if transformers_version() < (4, 38):
        pytest.skip("needs a balancing loss that leaves padding out")
    sizes = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**TOKENS, **SMALL, **sizes, output_router_logits=True)
    )


@pytest.mark.parametrize(
    ("how", "has_experts", "smoothing"),
    [("none", True, 0), ("super", True, 0), ("super", False, 0), ("super", False, 0.2), ("by hand", False, 0)],
)
def test_the_models_own_loss_does_not_follow_the_batch_size(how, has_experts, smoothing, tmp_path):
    model = mixtral() if has_experts else build("llama")
    whole = eval_loss(transformers.Trainer, how, model, 9, tmp_path, label_smoothing_factor=smoothing)
    for size in (1, 4):
        found = eval_loss(GenerationTrainer, how, model, size, tmp_path, label_smoothing_factor=smoothing)
        assert found == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("how", ["mean of rows", "in-batch", "last row"])
@pytest.mark.parametrize("size", [1, 4])
def test_any_other_loss_keeps_the_trainers_value(how, size, tmp_path):
    ours, stock = (
        eval_loss(base, how, build("llama"), size, tmp_path) for base in (GenerationTrainer, transformers.Trainer)
    )
    assert ours == stock
