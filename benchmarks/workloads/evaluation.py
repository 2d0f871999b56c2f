"""Greedy translation of NTREX news sentences with t5-small, which must give identical strings."""

import functools
import tempfile

import pytest
import torch
import transformers

from benchmarks.workloads.setting import CUDA, SMOKE, data_file
from safeops.evaluation import evaluate

NAME, PREFIX, LIMIT = "google-t5/t5-small", "translate English to German: ", 4 if SMOKE else 256


def setting(rows):
    """The model, its tokenizer, and that many sentence pairs; past the file's 1,997, it starts again."""
    sides = (data_file(f"ntrex/newstest2019.{side}").read_text(encoding="utf-8").splitlines() for side in ("en", "de"))
    english, german = ((2 * lines)[: 2 if SMOKE else rows] for lines in sides)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
    return model, transformers.AutoTokenizer.from_pretrained(NAME), [PREFIX + text for text in english], german


def ours(rows=128):
    model, tokenizer, inputs, _ = setting(rows)
    return lambda: evaluate(model, tokenizer, inputs, max_new_tokens=LIMIT, progress=False).predictions


def trainer(rows=128, generates=True):
    """With `generates`, Seq2SeqTrainer. Without, the plain Trainer that keeps logits for compute_metrics."""
    model, tokenizer, inputs, references = setting(rows)
    data = [tokenizer(text, text_target=reference) for text, reference in zip(inputs, references, strict=True)]
    arguments = transformers.Seq2SeqTrainingArguments(
        tempfile.gettempdir(),
        predict_with_generate=generates,
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=False,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    if not generates:
        return lambda: transformers.Trainer(model, arguments, collator, compute_metrics=lambda _: {}).evaluate(data)
    runner = transformers.Seq2SeqTrainer(model, arguments, collator, processing_class=tokenizer)
    return lambda: tokenizer.batch_decode(
        runner.predict(data, max_new_tokens=LIMIT).predictions.clip(min=0), skip_special_tokens=True
    )


def loop():
    model, tokenizer, inputs, _ = setting(128)

    def step():
        batches = (tokenizer(inputs[n : n + 32], padding=True, return_tensors="pt") for n in range(0, len(inputs), 32))
        outputs = (model.generate(**batch, max_new_tokens=LIMIT) for batch in batches)
        return [text for ids in outputs for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    return step


def ctranslate2():
    library = pytest.importorskip("ctranslate2")
    _, tokenizer, inputs, _ = setting(128)
    with tempfile.TemporaryDirectory() as folder:
        library.converters.TransformersConverter(NAME).convert(folder, force=True)
        translator = library.Translator(folder, compute_type="float32", intra_threads=torch.get_num_threads())

    def step():
        tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(inputs)["input_ids"]]
        results = translator.translate_batch(tokens, beam_size=1, max_decoding_length=LIMIT, max_batch_size=64)
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return step


# These need the Hub, which the GPU run does without.
WORKLOADS = (
    {}
    if CUDA
    else {
        "eval-t5-128": {"safeops": ours, "Seq2SeqTrainer": trainer, "batch-32 loop": loop, "CTranslate2": ctranslate2}
    }
)
GROWTH = {f"safeops-{rows}": functools.partial(ours, rows) for rows in (32, 200, 2000)}
GROWTH |= {f"Trainer-{rows}": functools.partial(trainer, rows, generates=False) for rows in (32, 64, 128, 200)}
