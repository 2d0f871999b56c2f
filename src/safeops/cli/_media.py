"""Rows that name an audio or image file, which is read each time that its row is."""

import importlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeops.cli._load import one_line
from safeops.errors import InputError
from safeops.evaluation.internal import require_package

PACKAGES = {"audio": ("soundfile", "soxr"), "image": ("PIL",)}


def kind_read_by(model: Any) -> str | None:
    """What a model takes in place of text."""
    return {"input_features": "audio", "input_values": "audio", "pixel_values": "image"}.get(model.main_input_name)


def find(kind: str, folder: Path, names: Sequence[Any]) -> list[Path]:
    """A name is a path on this machine, from the folder of the file that holds it, and never an address to fetch."""
    for package in PACKAGES[kind]:
        require_package(package, f"Reading {kind} files", "pillow" if package == "PIL" else package)
    for row, name in enumerate(names):
        if not (isinstance(name, str) and os.path.isfile(folder / name)):
            raise InputError(
                f"Row {row} names the {kind} file {name!r:.100}, which is not found from {folder.resolve()}. "
                "Give a full path, or one from that folder."
            )
    return [folder / name for name in names]


@dataclass(frozen=True)
class MediaRows:
    kind: str
    paths: Sequence[Path]
    texts: Sequence[str] | None
    processor: Any
    as_chat: bool

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> Any:
        path, text = self.paths[row], None if self.texts is None else self.texts[row]
        with one_line(f"Cannot read {path} as {self.kind} for this model"):
            media = self._audio(path) if self.kind == "audio" else _image(path)
            if self.as_chat:
                parts = [{"type": self.kind, self.kind: media}, *([{"type": "text", "text": text}] if text else [])]
                return [{"role": "user", "content": parts}]
            inputs = {"audio": media, "sampling_rate": self._rate} if self.kind == "audio" else {"images": media}
            return self.processor(**inputs, **({"text": text} if text else {}), return_tensors="pt")

    @property
    def _rate(self) -> int:
        return int(self.processor.feature_extractor.sampling_rate)

    def _audio(self, path: Path) -> Any:
        soundfile, soxr = map(importlib.import_module, PACKAGES["audio"])
        with soundfile.SoundFile(path) as file:
            seconds, most = (
                file.frames / file.samplerate,
                getattr(self.processor.feature_extractor, "chunk_length", None),
            )
            if most and seconds > most:  # Whisper's processor would drop the rest.
                raise InputError(f"{path} lasts {seconds:.1f} s, but the model hears at most {most} s. Split it.")
            return soxr.resample(file.read(dtype="float32", always_2d=True).mean(1), file.samplerate, self._rate)


def _image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")
