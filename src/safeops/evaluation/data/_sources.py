"""The user's rows as a sequence that can be read again, without holding audio or images in memory."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops.errors import InputError


class _Stored(NamedTuple):
    offset: int


class Source(Sequence[Any]):
    """A list, a column or a data set is read in place. A stream's mappings go to a temporary file."""

    def __init__(self, name: str, values: Any) -> None:
        if hasattr(values, "columns") and hasattr(values, "shape"):
            raise InputError(f'{name} is a table. Pass one of its columns, as in table["text"].')
        is_rows = isinstance(values, Iterable) or hasattr(values, "__getitem__")
        if isinstance(values, str | bytes | Mapping | set) or not is_rows:
            raise InputError(
                f"{name} is a {type(values).__name__}. Pass a list, an iterator or a column, one item a row."
            )
        self._file: IO[bytes] | None = None
        has_index = hasattr(values, "__getitem__") and hasattr(values, "__len__")
        is_labelled = hasattr(values, "iloc")  # A pandas column's index need not count from 0.
        if not has_index or is_labelled or isinstance(values, torch.utils.data.IterableDataset):
            values = [self._store(value) for value in values]
        self._values = values

    def _store(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.tell()
        # A pickled view would bring all of the tensor that it is a view of.
        copied = {
            name: part.detach().cpu().clone() if isinstance(part, Tensor) else part for name, part in value.items()
        }
        pickle.dump(copied, self._file)
        return _Stored(offset)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, row: Any) -> Any:
        if not 0 <= row < len(self):  # Not every data set ends an iteration this way.
            raise IndexError(row)
        value = self._values[row]
        if isinstance(value, _Stored) and self._file is not None:
            self._file.seek(value.offset)
            return pickle.load(self._file)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))
