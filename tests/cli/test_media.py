"""Columns of audio and image paths. The oracle is `evaluate` on what the model's processor makes of each file."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import transformers
from click.testing import CliRunner

from safeops.cli import _media, main
from safeops.evaluation import evaluate
from tests.evaluation.models import tokenizer
from tests.evaluation.test_inputs import case
from tests.versions import since

NAMES = ["0", "1", "2"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def command(flags):
    return CliRunner().invoke(main, shlex.split(f"eval --model model --data data/a.csv --max-new-tokens 4 {flags}"))


def expected(model, processor, rows):
    return evaluate(model, processor, rows, max_new_tokens=4).predictions


@pytest.fixture
def images():
    pictures = [np.random.default_rng(n).integers(256, size=(12, 12, 3), dtype=np.uint8) for n in range(3)]
    for name, picture in zip(NAMES, pictures, strict=True):
        pytest.importorskip("PIL.Image").fromarray(picture).save(f"data/{name}.png")
    Path("data/a.csv").write_text("file,question\n" + "".join(f"{name}.png,w{name}\n" for name in NAMES))
    return pictures


def image_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)


@since(4, 47)
def test_a_model_that_reads_only_images(images):
    model, processor = case("image")[0], transformers.TrOCRProcessor(image_processor(), tokenizer(pad=True))
    model.save_pretrained("model")
    processor.save_pretrained("model")
    texts = expected(model, processor, [processor(images=image, return_tensors="pt") for image in images])
    assert len(set(texts)) > 1
    for flag in ("--input-column", "--image-column"):
        assert json.loads(command(f"{flag} file --json").stdout)["predictions"] == texts
    Path("data/1.png").write_text("no image")
    assert "Cannot read data/1.png as image" in command("--image-column file").stderr
    Path("data/1.png").unlink()
    assert "Row 1 names the image file '1.png', which is not found" in command("--image-column file").stderr


@since(4, 53)
def test_an_image_and_a_question_go_through_the_chat_template(images):
    words = tokenizer(pad=True)
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    words.add_tokens(["<image>"], special_tokens=True)
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }} "
        "{% endfor %}{% endfor %}w9"
    )
    processor = transformers.LlavaProcessor(image_processor(), words, patch_size=4, chat_template=template)
    model = case("llava")[0]
    model.save_pretrained("model")
    processor.save_pretrained("model")
    rows = [processor(images=image, text=f"<image> w7 w{n} w9", return_tensors="pt") for n, image in enumerate(images)]
    result = command("--image-column file --input-column question --prefix 'w7 ' --json")
    assert json.loads(result.stdout)["predictions"] == expected(model, processor, rows)


@pytest.mark.hub
@pytest.mark.cpu_only
def test_speech_at_any_rate_and_of_a_length_that_whisper_hears():
    soundfile, name = pytest.importorskip("soundfile"), "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)

    def tone(rate, seconds=1):
        return 0.3 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)

    soundfile.write("data/0.flac", np.stack([tone(44100)] * 2, 1), 44100)
    Path("data/a.csv").write_text("file\n0.flac\n")
    features = processor(audio=tone(16000), sampling_rate=16000, return_tensors="pt")
    read = _media.MediaRows("audio", [Path("data/0.flac")], None, processor, False)[0]
    assert (read["input_features"] - features["input_features"]).abs().mean() < 1e-3
    line = f"eval --model {name} --data data/a.csv --input-column file --source-lang de --max-new-tokens 4 --json"
    texts = evaluate(model, processor, [read], language="de", task="transcribe", max_new_tokens=4).predictions
    assert json.loads(CliRunner().invoke(main, line.split()).stdout)["predictions"] == texts
    soundfile.write("data/0.flac", tone(8000, 31), 8000)
    assert "lasts 31.0 s" in CliRunner().invoke(main, line.split()).stderr
