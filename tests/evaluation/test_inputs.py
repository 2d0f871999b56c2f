"""Rows that are more than token ids. The oracle is the model on each row alone."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers

from safeops import InputError, evaluation
from safeops._core.calls import transformers_version
from safeops.evaluation import evaluate
from safeops.llama import patch_flash_attn
from tests.evaluation.models import SMALL, TOKENS, build, sentences, tokenizer
from tests.support import DEVICE

WORDS, REFERENCES = tokenizer(pad=True), sentences(5, seed=1)
IDS = [WORDS(text)["input_ids"] for text in sentences(5)]
ANSWERS = [[*WORDS(text)["input_ids"], 1] for text in REFERENCES]
VISION = {**SMALL, "intermediate_size": 16, "image_size": 8, "patch_size": 4}


def noise(row, *shape):
    return 3 * np.random.default_rng(row).standard_normal(shape, dtype=np.float32)


def whisper():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_mel_bins": 4, "max_source_positions": 10}
    tokens = {**TOKENS, "pad_token_id": 1, "decoder_start_token_id": 2, "begin_suppress_tokens": None}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**sizes, **heads, **tokens, init_std=0.5)
    )
    return model, [{"input_features": noise(row, 4, 20)} for row in range(5)]


def captioner():
    sides = transformers.ViTConfig(**VISION), transformers.GPT2Config(**TOKENS, **SMALL)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        *sides, decoder_start_token_id=2, pad_token_id=0
    )
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=2, eos_token_id=1)
    return model, [{"pixel_values": noise(row, 3, 8, 8)} for row in range(5)]


def llava():
    if transformers_version() < (4, 47):
        pytest.skip("needs a LLaVA that takes one placeholder for each patch")
    text = transformers.LlamaConfig(**TOKENS | {"vocab_size": 31}, **SMALL, intermediate_size=32)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION), text_config=text, image_token_index=30
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [30]
    return model, [{"input_ids": [3, *[30] * 4, *ids], "pixel_values": noise(n, 3, 8, 8)} for n, ids in enumerate(IDS)]


CASES = {
    "speech": whisper,
    "image": captioner,
    "llava": llava,
    "token types": lambda: (build("gpt2"), [{"input_ids": ids, "token_type_ids": ids[::-1]} for ids in IDS]),
    "left padding": lambda: (
        build("llama"),
        [{"input_ids": [0, *ids], "attention_mask": [0] + [1] * len(ids)} for ids in IDS],
    ),
    "holes": lambda: (
        build("t5"),
        [{"input_ids": [4, 5, 6, *ids], "attention_mask": [1, 0, 0] + [1] * len(ids)} for ids in IDS],
    ),
    "embeddings": lambda: (build("t5"), [{"inputs_embeds": noise(row, 2 + row // 2, 32)} for row in range(5)]),
}


def case(name):
    torch.manual_seed(0)
    model, rows = CASES[name]()
    return model.to(DEVICE).eval(), rows


def batch(row):
    return {name: torch.tensor(np.array(value), device=DEVICE)[None] for name, value in row.items()}


def generated(model, rows, **options):
    texts = []
    for row in rows:
        out = model.generate(**batch(row), **options)[0].tolist()
        has_start = out[0] == model.generation_config.decoder_start_token_id  # Whisper may leave it out.
        start = int(has_start) if model.config.is_encoder_decoder else len(row["input_ids"])
        texts.append(WORDS.decode(out[start:], skip_special_tokens=True))
    return texts


def labelled(model, rows):
    if model.config.is_encoder_decoder:
        return [row | {"labels": answer} for row, answer in zip(rows, ANSWERS, strict=True)]
    extended = []
    for row, answer in zip(rows, ANSWERS, strict=True):
        more = {
            name: row[name] + row[name][-1:] * len(answer) for name in row.keys() & {"token_type_ids", "attention_mask"}
        }
        ids = row["input_ids"]
        extended.append(row | more | {"input_ids": ids + answer, "labels": [-100] * len(ids) + answer})
    return extended


def loss(model, rows):
    """By hand, since some releases of VisionEncoderDecoderModel shift their labels twice."""
    total = count = 0
    for row in map(batch, rows):
        logits, labels = model(**row).logits[0], row["labels"][0]
        logits, labels = (logits, labels) if model.config.is_encoder_decoder else (logits[:-1], labels[1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += (labels != -100).sum().item()
    return pytest.approx(total / count, rel=1e-4)


def run(model, rows, references=None, **options):
    return evaluate(model, WORDS, rows, references, progress=False, **{"max_new_tokens": 4} | options)


def trainer(model, folder, **options):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(str(folder), report_to=[], disable_tqdm=True)
    return evaluation.GenerationTrainer(
        model, arguments, transformers.default_data_collator, generate_kwargs={"max_new_tokens": 4}, **options
    )


@pytest.mark.parametrize("name", CASES)
def test_every_input_reaches_the_model(name, tmp_path):
    model, rows = case(name)
    expected, with_labels = generated(model, rows, max_new_tokens=4), labelled(model, rows)
    assert len(set(expected)) > 1
    result = run(model, rows, REFERENCES, metrics="chrf")
    assert result.predictions == expected
    beams = {"max_new_tokens": 4, "num_beams": 2, "length_penalty": 0.0}
    if (name, transformers_version()[:2]) != ("image", (4, 53)):  # Where generate() itself fails.
        assert run(model, map(batch, rows), **beams).predictions == generated(model, rows, **beams)
    assert run(model, with_labels, metrics="chrf,loss").scores == result.scores | {"loss": loss(model, with_labels)}
    out = trainer(model, tmp_path).predict(with_labels)
    assert WORDS.batch_decode(out.predictions, skip_special_tokens=True) == expected
    assert out.metrics["test_loss"] == loss(model, with_labels)


def test_eval_loss_does_not_follow_a_model_that_shifts_its_labels_twice(tmp_path):
    def shift_again(_, args, kwargs, output):
        if "labels" in kwargs:
            output["loss"] = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, kwargs["labels"][:, 1:]) + more

    model, rows = case("holes")
    rows, more = labelled(model, rows), 0
    expected = loss(model, rows)
    model.register_forward_hook(shift_again, with_kwargs=True)
    assert trainer(model, tmp_path).evaluate(rows)["eval_loss"] == expected
    more = 1000  # Now it is a loss of the model's own.
    assert trainer(model, tmp_path).evaluate(rows[:1])["eval_loss"] > more


@pytest.mark.parametrize("name", ["llava", "token types"])
def test_a_reference_is_added_to_a_mapping_for_its_loss(name):
    model, rows = case(name)
    assert run(model, rows, REFERENCES, metrics="loss").scores["loss"] == loss(model, labelled(model, rows))


def test_a_decoder_only_model_continues_embeddings():
    model = build("llama")
    rows = [{"inputs_embeds": model.get_input_embeddings().weight[ids]} for ids in IDS]
    assert run(model, rows).predictions == run(model, sentences(5)).predictions


@pytest.mark.skipif(transformers_version() < (4, 50), reason="needs processors that load a chat's images")
def test_a_chat_with_images_goes_through_the_processor():
    image_module = pytest.importorskip("PIL.Image")
    (model, _), words = case("llava"), tokenizer(pad=True)
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    words.model_input_names = ["input_ids", "attention_mask"]  # As LLaVA's own, with no token types.
    template = (
        "{% for m in messages %}w1 {% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }} "
        "{% endfor %}{% endfor %}w2"
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(images, words, 4, "full", template)
    pictures = [image_module.fromarray((40 * noise(row, 8, 8, 3)).astype(np.uint8)) for row in range(3)]
    parts = ([{"type": "image", "image": own}, {"type": "text", "text": "w5"}] for own in pictures)
    chats = [[{"role": "user", "content": own}] for own in parts]
    rows = [processor(images=own, text="w1 <image> w5 w2") for own in pictures]
    expected = generated(model, [{name: own[0] for name, own in row.items()} for row in rows], max_new_tokens=4)
    for inputs in (chats, rows):
        assert evaluate(model, processor, inputs, max_new_tokens=4, progress=False).predictions == expected
    assert len(set(expected)) > 1
    with pytest.raises(InputError, match=r"[Rr]ow 0"):
        evaluate(model, processor, [[{"role": "user", "content": [{"type": "image"}]}]])


@pytest.mark.parametrize("name", ["speech", "image", "llava"])
def test_media_share_a_batch_and_come_in_the_models_dtype(name):
    (model, rows), sizes = case(name), []
    model.double().get_output_embeddings().register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    run(model, rows)
    assert sizes[0] == 5


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_decoder_prompts(options, tmp_path):
    model = build("t5", pad_token_id=0)
    prompts = [[0, 7], [8], [0, 9, 4, 5], [0, 5], [6, 7]]
    rows = [{"input_ids": ids, "decoder_input_ids": own} for ids, own in zip(IDS, prompts, strict=True)]
    expected = generated(model, rows, max_new_tokens=4, **options)
    assert run(model, rows, **options).predictions == expected
    out = trainer(model, tmp_path).predict(labelled(model, rows), **options)
    assert WORDS.batch_decode(out.predictions, skip_special_tokens=True) == expected
    forced = [
        {"input_ids": ids, "decoder_input_ids": [0, *lead, *answer[:-1]], "labels": [-100] * len(lead) + answer}
        for ids, answer, lead in zip(IDS, ANSWERS, (own[own[0] == 0 :] for own in prompts), strict=True)
    ]
    assert out.metrics["test_loss"] == loss(model, forced)


def test_a_collators_decoder_ids_reach_the_loss_and_not_the_prompt(tmp_path):
    model = build("t5")
    rows = labelled(model, [{"input_ids": ids} for ids in IDS])
    forced = [row | {"decoder_input_ids": [5, *row["labels"][:-1]]} for row in rows]
    out = trainer(model, tmp_path).predict(forced)
    assert WORDS.batch_decode(out.predictions, skip_special_tokens=True) == run(model, rows).predictions
    assert out.metrics["test_loss"] == loss(model, forced)


def test_a_decoder_prompt_as_long_as_the_labels_is_not_dropped():
    model, row = build("t5", pad_token_id=0), {"input_ids": IDS[0], "decoder_input_ids": [0, 7], "labels": [9, 1]}
    for ambiguous in (row, row | {"decoder_input_ids": [7], "labels": [9]}):
        with pytest.raises(InputError, match="begin the labels with that prompt"):
            run(model, [ambiguous])
    expected = generated(model, [{"input_ids": IDS[0], "decoder_input_ids": [0, 7]}], max_new_tokens=4)
    assert run(model, [row | {"labels": [7, 9, 1]}]).predictions == expected
    unshifted = row | {"decoder_input_ids": row["labels"]}
    for forced in (unshifted, row | {"decoder_input_ids": [0], "labels": [9]}):
        assert run(model, [forced]).predictions == run(model, [{"input_ids": IDS[0]}]).predictions


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens", "mask"])
def test_packed_rows_give_each_documents_own_loss(patched, marks, tmp_path):
    if (transformers_version() < (4, 54) and not patched) or (
        marks == "cu_seq_lens" and transformers_version() < (4, 53)
    ):
        pytest.skip("this transformers lets packed documents see each other")
    model, documents = build("llama"), [[3, *ids] for ids in IDS[:3]]
    expected = loss(model, [{"input_ids": ids, "labels": ids} for ids in documents])
    ids, positions = np.concatenate(documents), np.concatenate([np.arange(len(own)) for own in documents])
    row = batch({"input_ids": ids, "position_ids": positions, "labels": np.where(positions == 0, -100, ids)})
    if marks == "cu_seq_lens":
        ends = torch.tensor(np.append(np.flatnonzero(positions == 0), len(ids)), dtype=torch.int32)
        row |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 8, "max_length_k": 8}
    elif marks == "mask":
        numbers = torch.tensor(np.cumsum(positions == 0))
        row["attention_mask"] = torch.where((numbers == numbers[:, None]).tril(), 0, torch.finfo().min)[None, None]
    runner = trainer(patch_flash_attn(model) if patched else model, tmp_path)
    runner.data_collator = lambda rows: {name: own.cpu() if torch.is_tensor(own) else own for name, own in row.items()}
    assert runner.evaluate([{"input_ids": ids}] * 2)["eval_loss"] == expected
    with pytest.raises(InputError, match="Row 0 packs several documents"):
        runner.predict([{"input_ids": ids}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"input_ids": [4], "pixel_values": noise(0, 3, 2, 2)},
            "Row 1 has pixel_values, which LlamaForCausalLM does not",
        ),
        ({"text": "w1"}, r"Row 1 has no array for input_ids; its keys are \['text'\]"),
        ({"input_ids": [[4], [5]]}, r"shape \(2, 1\)"),
        ({"input_ids": [4.5]}, "sequence of integers"),
        ({"input_ids": []}, "no prompt tokens"),
        ({"input_ids": [4, 5], "attention_mask": [0, 0]}, "no prompt tokens"),
        ({"input_ids": [2**32 + 4]}, "Row 1.*vocabulary"),
        ({"input_ids": [4, 5], "attention_mask": [1]}, "2 input_ids but 1 attention_mask"),
        ({"input_ids": [4, 5], "attention_mask": np.ones((1, 2, 2))}, "cannot be extended"),
        ({"input_ids": [4, 5], "attention_mask": [1, 2]}, "packs several documents"),
        ({"input_ids": [4, 5], "position_ids": [-1, 0]}, "negative position_ids"),
        ({"input_ids": [4, 5], "labels": [-100, 5]}, "Row 1 holds its answer"),
    ],
)
def test_what_is_refused_by_name(row, message):
    with pytest.raises(InputError, match=message):
        run(build("llama"), [{"input_ids": [4]}, row])


@pytest.mark.parametrize("is_stream", [False, True])
def test_images_are_not_kept(is_stream, tmp_path):
    (model, _), made, most = case("image"), [], []

    class Images:
        def __len__(self):
            return 24

        def __getitem__(self, row):
            image = noise(row, 3, 8, 8)
            made.append(weakref.ref(image))  # The tensor's storage holds it.
            return {"pixel_values": torch.from_numpy(image), "labels": [4, 1]}

    model.encoder.register_forward_pre_hook(lambda *_: most.append(sum(own() is not None for own in made)))
    gc.collect()
    result = run(
        model, map(Images().__getitem__, range(24)) if is_stream else Images(), token_budget=8, max_new_tokens=2
    )
    assert max(most) <= 4
    assert result.predictions[:5] == generated(model, case("image")[1], max_new_tokens=2)


def test_a_folder_tells_images_apart(tmp_path):
    model, rows = case("image")
    assert run(model, rows, output_dir=tmp_path) == run(model, iter(rows), output_dir=tmp_path)
    rows[3]["pixel_values"][0, 0, 0] += 1
    with pytest.raises(InputError, match="other inputs"):
        run(model, rows, output_dir=tmp_path)


@pytest.mark.hub
@pytest.mark.cpu_only
def test_whispers_fine_tuning_recipe_scores_as_with_seq2seq_trainer(tmp_path):
    jiwer, _ = pytest.importorskip("jiwer"), pytest.importorskip("accelerate")
    processor = transformers.WhisperProcessor.from_pretrained(
        "openai/whisper-tiny", language="english", task="transcribe"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    model.generation_config.forced_decoder_ids = None
    model.generation_config.language, model.generation_config.task = "english", "transcribe"
    time, texts = np.arange(32000) / 16000, ["you", "Thank you."]
    sounds = [np.zeros(32000), np.sin(2000 * time) * np.sin(20 * time)]
    data = [
        {
            "input_features": processor(sound, sampling_rate=16000).input_features[0],
            "labels": processor.tokenizer(text).input_ids,
        }
        for sound, text in zip(sounds, texts, strict=True)
    ]

    class Collator:
        def __init__(self):
            self.processor = processor

        def __call__(self, rows):
            labels = [torch.tensor(row["labels"][1:]) for row in rows]
            features = torch.tensor(np.array([row["input_features"] for row in rows]))
            return {"input_features": features, "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}

    def wer(prediction):
        decoded = processor.batch_decode(prediction.predictions, skip_special_tokens=True)
        seen.append(decoded)
        return {"wer": jiwer.wer(texts, decoded)}

    arguments = transformers.Seq2SeqTrainingArguments(
        str(tmp_path), predict_with_generate=True, generation_max_length=12, report_to=[]
    )
    seen, given = [], (model, arguments, Collator())
    expected = transformers.Seq2SeqTrainer(*given, compute_metrics=wer).evaluate(data)
    actual = evaluation.GenerationTrainer(*given, compute_metrics=["wer"]).evaluate(data)
    assert (actual["eval_wer"], actual["eval_loss"]) == pytest.approx(
        (expected["eval_wer"], expected["eval_loss"]), rel=1e-4
    )
    rows = [processor(sound, sampling_rate=16000, return_tensors="pt") for sound in sounds]
    result = evaluate(model, processor, rows, texts, metrics="wer,loss", max_length=12)
    assert (result.predictions, result.scores["loss"]) == (seen[0], pytest.approx(expected["eval_loss"], rel=1e-4))
    assert evaluate(model, processor, rows, max_new_tokens=1).hit_limit == [True, True]
