"""A row: the model's inputs for one example, with a cost and an identity.

Tokens stay in memory. Audio, images and other large inputs are read again from the source for each batch.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops.errors import InputError
from safeops.evaluation._model import Model

IGNORE = -100
DECODER_INPUTS = ("decoder_input_ids", "decoder_attention_mask")
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")

# Zeros under the mask change nothing in these. Any other input is only batched with others of its shape.
_PADDABLE = {"input_ids", "labels", "token_type_ids", "mm_token_type_ids", "global_attention_mask", *DECODER_INPUTS}
_MEDIA = ("pixel_", "image", "video", "audio", "input_features", "input_values", "feature_", "aspect_ratio")
_MEDIA_PER_TOKEN = ("image_attention_mask", "image_seq_mask")
_AXES = {"input_ids": 1, "input_values": 1, "pixel_values": 3}
"""Of one example's main input. Features and embeddings have two."""

Inputs = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Row:
    number: int
    tokens: Mapping[str, Array]
    """Ids, labels and whatever else is one integer for each token, without padding."""
    shapes: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """Of the other inputs, as a batch of one. None for a value that is no tensor."""
    load: Callable[[], dict[str, Any]] = dict
    """Reads those."""
    digest: str = ""
    """Of their values."""
    per_token: frozenset[str] = frozenset({"input_ids"})
    """The inputs that run along the tokens of the prompt, or of the encoder."""
    second_document: int | None = None
    """Where it starts, in a packed row."""

    @classmethod
    def of_ids(cls, number: int, ids: Any) -> "Row":
        return cls(number=number, tokens={"input_ids": np.array(ids, dtype=np.int32)})

    @property
    def names(self) -> set[str]:
        return {*self.tokens, *self.shapes}

    @property
    def ids(self) -> Array:
        return self.tokens.get("input_ids", np.zeros(0, np.int32))

    @property
    def length(self) -> int:
        embedded = self.shapes.get("inputs_embeds")
        return embedded[1] if embedded else len(self.ids)

    @property
    def media_cost(self) -> int:
        """Audio and images in tokens, roughly: encoders make one position from a few hundred values."""
        shapes = (shape for name, shape in self.shapes.items() if shape and name not in self.per_token)
        return sum(int(np.prod(shape)) for shape in shapes) // 256

    def layout(self, may_pad: bool = True) -> Hashable:
        """Equal for rows that can be joined into one batch."""
        if None in self.shapes.values() or "position_ids" in self.shapes or self.names.intersection(PACKING):
            return self.number
        may_pad = may_pad and self.per_token <= _PADDABLE and "attention_mask" not in self.shapes
        may_pad = may_pad and self.second_document is None
        return frozenset(self.tokens), frozenset(self.shapes.items()), None if may_pad else self.length

    def with_tokens(self, **tokens: Array) -> "Row":
        return replace(self, tokens={**self.tokens, **tokens})

    def without(self, *names: str) -> "Row":
        def keep(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name not in names}

        shapes = keep(self.shapes)
        return replace(
            self,
            tokens=keep(self.tokens),
            shapes=shapes,
            load=(lambda: keep(self.load())) if shapes else dict,
            per_token=self.per_token.difference(names),
        )

    def head(self, length: int) -> "Row":
        """The row up to that token."""
        along = self.per_token

        def load() -> dict[str, Any]:
            return {name: value[:, :length] if name in along else value for name, value in self.load().items()}

        return replace(
            self,
            tokens={name: entry[:length] if name in along else entry for name, entry in self.tokens.items()},
            shapes={
                name: (1, length, *entry[2:]) if entry and name in along else entry
                for name, entry in self.shapes.items()
            },
            load=load if self.shapes else dict,
        )


def as_batch(number: int, inputs: Inputs, model: Model) -> dict[str, Any]:
    """A mapping as a batch of one, whether it came from a processor, with that axis, or from a data set, without."""
    values = _tensors(inputs)
    name = next((name for name in ("input_ids", "inputs_embeds", model.core.main_input_name) if name in values), None)
    name = name or next((name for name in _AXES if name in values), None)
    if not isinstance(main := values.get(name or ""), Tensor):
        raise InputError(
            f"Row {number} has no array for {name or model.core.main_input_name}; its keys are {list(values)}.\n"
            "Pass text, chat messages, or what the model's processor returns for one example."
        )
    if main.ndim > _AXES.get(name or "", 2) and (len(main) == 1 or name != "pixel_values"):  # A video has frames.
        return values
    return {
        name: value[None] if isinstance(value, Tensor) and name not in PACKING[:4] else value
        for name, value in values.items()
    }


def _tensors(inputs: Inputs) -> dict[str, Any]:
    def tensor(value: Any) -> Any:
        if not isinstance(value, list | tuple | np.ndarray):
            return value.detach() if isinstance(value, Tensor) else value
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack(list(value)) if len({item.shape for item in value}) == 1 else value
        try:
            array = np.array(value)
            return torch.from_numpy(array if array.size else array.astype(np.int64))
        except (TypeError, ValueError):  # Ragged, or not numbers.
            return value

    return {name: tensor(value) for name, value in inputs.items() if value is not None}


def read(number: int, inputs: Inputs, again: Callable[[], Inputs], model: Model) -> Row:
    """The row of a batch of one, which `again` gives once more."""
    if unknown := [name for name in inputs if name not in model.parameters and name not in PACKING]:
        raise InputError(
            f"Row {number} has {', '.join(map(str, unknown))}, which {type(model.core).__name__} does not take.\n"
            "Remove what is no input of the model."
        )
    tokens, others, per_token, second = _sort(number, inputs, model)
    shapes = _shapes(others)

    def load() -> dict[str, Any]:
        found = _sort(number, again(), model)[1]
        if _shapes(found) != shapes:
            raise InputError(f"Row {number} has other shapes each time it is read.\nTurn random resizing off.")
        return found

    return Row(
        number=number,
        tokens=tokens,
        shapes=shapes,
        load=load if others else dict,
        digest=_digest(others) if others else "",
        per_token=per_token,
        second_document=second,
    )


def _shapes(values: Inputs) -> dict[str, tuple[int, ...] | None]:
    return {
        name: tuple(value.shape) if isinstance(value, Tensor) and value.ndim else None for name, value in values.items()
    }


def _digest(values: Inputs) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            digest.update(value.flatten().contiguous().view(torch.uint8).numpy(force=True).data)
        elif isinstance(value, np.ndarray):
            add(torch.tensor(value))
        elif isinstance(value, list | tuple | Mapping):
            for item in sorted(value.items()) if isinstance(value, Mapping) else value:
                add(item)
        else:
            digest.update(repr(value).encode())

    add(values)
    return digest.hexdigest()


def _sort(
    number: int, inputs: Inputs, model: Model
) -> tuple[dict[str, Array], dict[str, Any], frozenset[str], int | None]:
    """Tokens and other inputs, less their padding; which run along the tokens; where a second document starts."""
    values = _tensors(inputs)
    for name in _PADDABLE.intersection(values):
        value = values[name]
        if (
            not isinstance(value, Tensor)
            or value.ndim != 2
            or len(value) != 1
            or (value.is_floating_point() and "mask" not in name)
        ):
            found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.40}"
            raise InputError(f"Row {number} has {name} that are {found}.\nPass one sequence of integers for each row.")
    main = values.get("input_ids", values.get("inputs_embeds"))
    along: set[str] = set()
    second = None
    if isinstance(main, Tensor):
        along = _along_tokens(number, values, main.shape[1], model)
        mask = values.get("attention_mask") if "attention_mask" in along else None
        if mask is not None and not values.keys() & set(PACKING):
            real = mask[0].cpu().nonzero()[:, 0]
            if model.is_seq2seq and len(real):  # An encoder counts the positions in a hole.
                real = torch.arange(int(real[0]), int(real[-1]) + 1)
            values |= {name: values[name][:, real.to(values[name].device)] for name in along}
        second = _second_document(values, along)
        if mask is not None and second is None and bool((values["attention_mask"] == 1).all()):
            del values["attention_mask"]
    tokens = {
        name: values.pop(name)[0].to("cpu", torch.int64).numpy().clip(-(2**31), 2**31 - 1).astype(np.int32)
        for name, value in list(values.items())
        if name in _PADDABLE
        or (name in along and value.ndim == 2 and (name == "attention_mask" or not value.is_floating_point()))
    }
    return tokens, values, frozenset(along & {*tokens, *values}), second


def _along_tokens(number: int, values: Inputs, width: int, model: Model) -> set[str]:
    decoder_side = ("decoder_", "labels") if model.is_seq2seq else ()
    shapes = {name: shape for name, shape in _shapes(values).items() if shape and not name.startswith(decoder_side)}
    for name in shapes.keys() & {*_PADDABLE, "attention_mask", "position_ids"}:
        if len(shapes[name]) == 2 and shapes[name] != (1, width):
            fix = (
                "For a decoder-only model, put prompt and answer in input_ids, and the same in labels with -100 over "
                "the prompt."
                if name == "labels"
                else "Pass one entry for each token."
            )
            raise InputError(f"Row {number} has {width} input_ids but {shapes[name][1]} {name}.\n{fix}")
    return {
        name
        for name, shape in shapes.items()
        if shape[:2] == (1, width)
        and (name in _MEDIA_PER_TOKEN or not name.startswith(_MEDIA))
        and (len(shape) == 2 or name not in ("attention_mask", "position_ids"))
    }


def _second_document(values: Inputs, along: set[str]) -> int | None:
    """Each way of packing marks it: positions that start again, documents that are numbered, or their ends."""
    starts: list[int] = []
    for name in along & {"position_ids", "seq_idx", "attention_mask"}:
        marks = values[name][0].long()
        steps = marks.diff() <= 0 if name == "position_ids" else marks.diff() > 0
        starts += ((steps & (marks[1:] > 1) if name == "attention_mask" else steps).nonzero()[:1, 0] + 1).tolist()
    if isinstance(ends := values.get("cu_seq_lens_q"), Tensor):
        starts += ends[(ends > 0) & (ends < ends.max())][:1].tolist()
    return min(starts, default=None)


def pad(rows: Sequence[Array], value: int, left: bool = False, width: int = 0) -> Array:
    lengths = np.array([len(row) for row in rows])
    columns = np.arange(max(lengths.max(), width))
    table = np.full((len(rows), len(columns)), value, dtype=np.int64)
    table[(columns[::-1] if left else columns) < lengths[:, None]] = np.concatenate(rows)
    return table


def collate(rows: Sequence[Row], model: Model, pad_id: int, left: bool = False) -> dict[str, Any]:
    """The model's arguments for rows of one layout."""
    first = rows[0]
    fillers = {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": IGNORE}
    tables = {name: pad([row.tokens[name] for row in rows], fillers.get(name, 0), left) for name in first.tokens}
    # transformers keeps packed documents apart only where there is no mask.
    if first.length and "attention_mask" not in first.names and first.second_document is None:
        tables["attention_mask"] = pad([np.ones(row.length, np.int64) for row in rows], 0, left)
    batch: dict[str, Any] = {name: upload(table, model.device) for name, table in tables.items()}
    loaded = [row.load() for row in rows]
    return batch | {name: _join(name, (inputs[name] for inputs in loaded), model) for name in first.shapes}


def _join(name: str, values: Iterable[Any], model: Model) -> Any:
    first, *rest = values
    if isinstance(first, list):
        return [_join(name, [item], model) for item in first]
    if not isinstance(first, Tensor):
        return first
    # Features come as float32, or from lists as float64, whatever the model's dtype. Times and sizes keep theirs.
    is_features = first.is_floating_point() and (first.ndim > 2 or name.startswith(("pixel_values", "input_values")))
    dtype = model.core.dtype if is_features else torch.float32 if first.dtype == torch.float64 else first.dtype
    return (
        torch.cat([item.to(model.device, dtype) for item in (first, *rest)]) if rest else first.to(model.device, dtype)
    )
