"""Generation on NTREX news sentences: translation with t5-small, and chats and few-shot prompts for a small LLaMA."""

import functools
import itertools
import tempfile

import torch
import transformers

from benchmarks.workloads.setting import DEVICE, QUICK, SMOKE, NotRun, Workload, data_file, peer
from safeops.evaluation import evaluate

NAME, PREFIX, LIMIT = "google-t5/t5-small", "translate English to German: ", 4 if SMOKE else 256


# The quick run needs no data set.
WHEN = ("On Monday", "After the storm had passed", "Late last year", "Long before the new bridge was opened")
WHAT = ("the river rose", "the council met again", "two schools were closed for a week", "prices fell")
WHY = (".", ", although nobody in the town had expected it.")


def sentences(rows):
    """That many in English and in German; past the file's 1,997, it starts again."""
    if QUICK:
        sides = [[f"{when}, {what}{why}" for when, what, why in itertools.product(WHEN, WHAT, WHY)]] * 2
    else:
        files = (data_file(f"ntrex/newstest2019.{side}") for side in ("en", "de"))
        sides = [file.read_text(encoding="utf-8").splitlines() for file in files]
    return [(2 * lines)[: 2 if SMOKE else rows] for lines in sides]


def setting(rows):
    english, german = sentences(rows)
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME).to(DEVICE)
    except OSError as error:
        raise NotRun(f"{NAME} cannot be downloaded") from error
    return model, transformers.AutoTokenizer.from_pretrained(NAME), [PREFIX + text for text in english], german


def ours(rows, beams=1):
    model, tokenizer, inputs, _ = setting(rows)
    return lambda: evaluate(model, tokenizer, inputs, num_beams=beams, max_new_tokens=LIMIT, progress=False).predictions


def trainer(rows, generates=True):
    """With `generates`, Seq2SeqTrainer. Without, the plain Trainer that keeps logits for compute_metrics."""
    peer("accelerate")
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
    # Without labels it skips its loss pass, as the other sides do.
    data, collator = [tokenizer(text) for text in inputs], transformers.DataCollatorWithPadding(tokenizer)
    runner = transformers.Seq2SeqTrainer(model, arguments, collator, processing_class=tokenizer)
    return lambda: tokenizer.batch_decode(
        runner.predict(data, max_new_tokens=LIMIT).predictions.clip(min=0), skip_special_tokens=True
    )


def in_batches(model, tokenizer, inputs, order, **options):
    """generate() on 32 rows at a time, taken in that order."""
    texts = {}
    for rows in (order[n : n + 32] for n in range(0, len(order), 32)):
        batch = tokenizer([inputs[row] for row in rows], padding=True, return_tensors="pt").to(DEVICE)
        ids = model.generate(**batch, **options)[
            :, 0 if model.config.is_encoder_decoder else batch.input_ids.shape[1] :
        ]
        texts |= zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    return [texts[row] for row in range(len(inputs))]


def by_length(tokenizer, inputs):
    lengths = [len(ids) for ids in tokenizer(inputs)["input_ids"]]
    return sorted(range(len(inputs)), key=lengths.__getitem__)


def loop(rows):
    model, tokenizer, inputs, _ = setting(rows)
    return lambda: in_batches(model, tokenizer, inputs, range(len(inputs)), max_new_tokens=LIMIT)


def sorted_loop(rows, beams=1):
    model, tokenizer, inputs, _ = setting(rows)
    return lambda: in_batches(
        model, tokenizer, inputs, by_length(tokenizer, inputs), num_beams=beams, max_new_tokens=LIMIT
    )


def ctranslate2(rows, beams=1):
    library = peer("ctranslate2")
    _, tokenizer, inputs, _ = setting(rows)
    with tempfile.TemporaryDirectory() as folder:
        library.converters.TransformersConverter(NAME).convert(folder, force=True)
        translator = library.Translator(
            folder, DEVICE.type, compute_type="float32", intra_threads=torch.get_num_threads()
        )

    def step():
        tokens = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(inputs)["input_ids"]]
        results = translator.translate_batch(tokens, beam_size=beams, max_decoding_length=LIMIT, max_batch_size=64)
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return step


def translation(rows, sweep=None):
    sides = {"safeops": ours, "Seq2SeqTrainer": trainer, "batch-32 loop": loop}
    sides |= {"sorted generate()": sorted_loop, "CTranslate2": ctranslate2}
    if sweep:
        del sides["Seq2SeqTrainer"]
    return Workload({side: functools.partial(build, rows) for side, build in sides.items()}, sweep)


def beam_search(rows):
    """CTranslate2 ends its search by another rule, so a few of its rows differ."""
    sides = {"safeops": ours, "sorted generate()": sorted_loop}
    return {
        "eval-t5-beams": Workload({side: functools.partial(build, rows, 4) for side, build in sides.items()}),
        "eval-t5-beams-peer": Workload(
            {
                side: functools.partial(counted, build, rows, 4)
                for side, build in {"safeops": ours, "CTranslate2": ctranslate2}.items()
            }
        ),
    }


CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 4 if SMOKE else 48}


def chat_setting(rows):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHAT).to(DEVICE, torch.float32)
    except OSError as error:
        raise NotRun(f"{CHAT} cannot be downloaded") from error
    chats = [[{"role": "user", "content": f"Say this in other words: {text}"}] for text in sentences(rows)[0]]
    return model, transformers.AutoTokenizer.from_pretrained(CHAT, padding_side="left"), chats


def ours_sampling(rows, options):
    model, tokenizer, chats = chat_setting(rows)
    return lambda: evaluate(model, tokenizer, chats, progress=False, **options).predictions


def loop_sampling(rows, options):
    model, tokenizer, chats = chat_setting(rows)

    def step():
        texts = []
        for n in range(0, len(chats), 32):
            batch = tokenizer.apply_chat_template(
                chats[n : n + 32], add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
            ).to(DEVICE)
            ids = model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :]
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts

    return step


def counted(build, *arguments):
    """For sides that can agree only on how many answers there are, as when they draw different random numbers."""
    step = build(*arguments)
    return lambda: [str(len(step()))]


def chat(rows):
    sides = {"safeops": ours_sampling, "batch-32 loop": loop_sampling}
    greedy = SAMPLING | {"do_sample": False, "top_p": None}
    return {
        "eval-chat-sampling": Workload(
            {side: functools.partial(counted, build, rows, SAMPLING) for side, build in sides.items()}
        ),
        "eval-chat-greedy": Workload({side: functools.partial(build, rows, greedy) for side, build in sides.items()}),
    }


ANSWER = {"max_new_tokens": 2 if SMOKE else 16}


def few_shot_setting(rows):
    """Five translated examples before each sentence."""
    model, tokenizer, _ = chat_setting(1)
    english, german = sentences(rows + 5)
    count = 1 if SMOKE else 5
    shots = "".join(f"English: {a}\nGerman: {b}\n\n" for a, b in zip(english[-count:], german[-count:], strict=True))
    return model, tokenizer, [f"{shots}English: {text}\nGerman:" for text in english[:rows]]


def ours_few_shot(rows):
    model, tokenizer, inputs = few_shot_setting(rows)
    return lambda: evaluate(model, tokenizer, inputs, chat=False, progress=False, **ANSWER).predictions


def loop_few_shot(rows):
    model, tokenizer, inputs = few_shot_setting(rows)
    return lambda: in_batches(model, tokenizer, inputs, by_length(tokenizer, inputs), **ANSWER)


def ours_speech(rows):
    """Thirty seconds of noise a row, made when it is read."""
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(DEVICE)
    sounds = ({"input_features": torch.randn(80, 3000)} for _ in range(rows))
    return lambda: evaluate(model, processor, sounds, language="en", max_new_tokens=4, progress=False).predictions


WORKLOADS = {"eval-t5": translation(32 if QUICK else 128)}
if not QUICK:
    WORKLOADS |= chat(64) | beam_search(64)
    WORKLOADS["eval-few-shot"] = Workload(
        {"safeops": functools.partial(ours_few_shot, 32), "sorted generate()": functools.partial(loop_few_shot, 32)}
    )
    WORKLOADS |= {f"sweep-rows-{rows}": translation(rows, sweep=("rows", rows)) for rows in (1, 8, 32)}
GROWTH = {f"safeops-{rows}": functools.partial(ours, rows) for rows in (32, 200, 2000)}
GROWTH |= {f"safeops, Whisper-{rows}": functools.partial(ours_speech, rows) for rows in (32, 200, 1000)}
GROWTH |= {f"Trainer-{rows}": functools.partial(trainer, rows, generates=False) for rows in (32, 64, 128, 200)}
