"""The operators that can assert on a CUDA device, and the values that each of them accepts.

The ranges are those of the asserts in torch's aten/src/ATen/native/cuda. Operations that torch builds from these,
such as `cross_entropy`, need no rule. Some operators have no assert, and read other memory or the wrong element:
their ranges are those of torch's manual. A rule takes its operator's arguments by name, with `input` for `self`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal[
    "index", "row", "position", "label", "transcript", "probability", "target", "sample", "features", "lengths",
    "groups", "other",
]  # fmt: skip


@dataclass(frozen=True)
class Range:
    """All of `values` must lie between `low` and `high`, both included."""

    name: str
    values: Tensor
    low: float
    high: float
    needed: str
    """The limit in words, to follow "but"."""
    kind: Kind = "other"
    """What the values stand for, which decides the advice."""
    ignored: int | None = None
    """The operator's `ignore_index`."""
    skipped: Tensor | None = None
    """True for each value that is not read."""
    source: Tensor | None = None
    """The argument that the values were computed from, if they are not one themselves."""
    valid: int | None = 0
    """A value that the argument may be filled with, or None if there is no such value."""
    masks: tuple[Tensor, ...] = ()
    """The values are not read if one of these selects nothing."""


Ranges = Iterator[Range]


@dataclass(frozen=True)
class Rule:
    title: str
    """The operation as a user knows it."""
    ranges: Callable[..., Ranges]
    takes_sparse: bool = False
    """Its first argument may be a sparse COO tensor."""


def unexpanded(x: Tensor) -> Tensor:
    """Without the repeats of `expand`. Each value that is left keeps the first place that it had."""
    return x[tuple(slice(1) if step == 0 else slice(None) for step in x.stride())] if 0 in x.stride() else x


def _indices(name: str, index: Tensor, size: int, holder: str, wraps: bool = False, **more: Any) -> Range:
    low = -size if wraps else 0
    needed = f"{holder}, so it must be from {low} to {size - 1}" if size else holder
    return Range(name, index, low, size - 1, needed, **{"kind": "index", "valid": 0 if size else None, **more})


def _on_dimension(index: Tensor, input: Tensor, dim: int, wraps: bool = False, **more: Any) -> Range:
    size = input.shape[dim] if input.ndim else 1
    holder = f"dimension {dim} of a tensor of shape {tuple(input.shape)} has size {size}"
    return _indices("index", index, size, holder, wraps, **more)


def _subscripts(input: Tensor, indices: list[Tensor | None], **_: Any) -> Ranges:
    given = [index for index in indices if index is not None]
    if not input.numel() or not all(index.numel() for index in given):
        return
    masks, dim = tuple(index for index in given if index.dtype in (torch.bool, torch.uint8)), 0
    for index in indices:
        is_mask = any(index is mask for mask in masks)
        if index is not None and not is_mask:
            yield _on_dimension(index, input, dim, wraps=True, masks=masks)
        dim += index.ndim if index is not None and is_mask else 1


def _elements(input: Tensor, dim: int, index: Tensor, **_: Any) -> Ranges:
    yield _on_dimension(index, input, dim)


def _slices(input: Tensor, dim: int, index: Tensor, wraps: bool = False, **_: Any) -> Ranges:
    # No kernel runs for empty slices.
    if all(size for axis, size in enumerate(input.shape) if axis != dim % max(input.ndim, 1)):
        yield _on_dimension(index, input, dim, wraps)


def _selected_slices(input: Tensor, dim: int, index: Tensor, **_: Any) -> Ranges:
    return _slices(input, dim, index, wraps=input.is_sparse and dim % max(input.ndim, 1) < input.sparse_dim())


def _filled_slices(input: Tensor, dim: int, index: Tensor, **_: Any) -> Ranges:
    return _slices(input, dim, index, wraps=True)


def _flat(input: Tensor, index: Tensor, wraps: bool = True, **_: Any) -> Ranges:
    if input.numel():  # The host refuses an empty one.
        yield _indices("index", index, input.numel(), f"the tensor has {input.numel()} elements", wraps)


@functools.cache
def _wraps_along(dim: int | None) -> bool:
    """Newer releases count a negative index from the end."""
    try:
        torch.take_along_dim(torch.zeros(1, device="cpu"), torch.tensor([-1], device="cpu"), dim)
    except (IndexError, RuntimeError):
        return False
    return True


def _along(input: Tensor, indices: Tensor, dim: int | None = None, **_: Any) -> Ranges:
    """Those releases take any index modulo the size, so the `gather` inside sees none that is bad."""
    return _flat(input, indices, _wraps_along(None)) if dim is None else _slices(input, dim, indices, _wraps_along(0))


def _unravelled(indices: Tensor, shape: int | Sequence[int]) -> Ranges:
    sizes = (shape,) if isinstance(shape, int) else tuple(shape)
    yield _indices("indices", indices, math.prod(sizes), f"shape {sizes} has {math.prod(sizes)} elements")


def table_rows(indices: Tensor, rows: int, table: str = "the table", wraps: bool = False) -> Range:
    return _indices("the input", indices, rows, f"{table} has {rows} rows", wraps, kind="row")


def _embedding(weight: Tensor, indices: Tensor, **_: Any) -> Ranges:
    if all(weight.shape[1:]):
        yield table_rows(indices, weight.shape[0])


def _max_norm(input: Tensor, indices: Tensor, **_: Any) -> Ranges:
    yield table_rows(indices, input.shape[0], wraps=True)


def _steps(name: str, ends: Tensor, **more: Any) -> Range:
    return Range(f"the step between {name}", ends.diff(), 0, math.inf, f"{name} must not decrease", **more)


def _not_negative(name: str, values: Tensor, **more: Any) -> Range:
    return Range(name, values, 0, math.inf, "it must not be negative", **more)


def _from_0(ends: Tensor) -> Tensor:
    return torch.cat([ends.new_zeros(1), ends])


def _up_to(name: str, values: Tensor, total: int, unit: str, low: float = 0, **more: Any) -> Range:
    allowed = f"from 0 to {total}" if low == 0 else f"at most {total}"
    return Range(name, values, low, total, f"there are {total} {unit}, so it must be {allowed}", "lengths", **more)


def _ends(name: str, ends: Tensor, total: int, unit: str, **more: Any) -> Ranges:
    """Where each of several consecutive parts starts or stops."""
    yield _up_to(name, ends, total, unit, **more)
    yield _steps(name, ends, **{"source": ends, **more})


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, include_last_offset: bool = False, **_: Any) -> Ranges:
    yield from _embedding(weight, indices)
    if offsets.ndim == 1 and len(offsets) > 1 + include_last_offset:
        # The kernel reads neither the first offset nor the one that closes the last bag.
        starts = _from_0(offsets[1 : len(offsets) - include_last_offset])
        yield from _ends("offsets", starts, indices.numel(), "ids", source=offsets)


def _segments(
    data: Tensor, lengths: Tensor | None = None, offsets: Tensor | None = None, axis: int = 0, **more: Any
) -> Ranges:
    total, unit = data.shape[axis], f"values along dimension {axis}"
    if offsets is not None:
        if offsets.ndim:
            yield from _ends("offsets", offsets, total, unit)
    elif lengths is not None and lengths.ndim and more.get("unsafe"):  # Otherwise the host checks them.
        yield _not_negative("lengths", lengths)
        yield _up_to("the sum of lengths", lengths.sum(-1), total, unit, source=lengths)


def _jagged(
    values: Tensor, offsets: Tensor, dummy: Tensor, lengths: Tensor | None = None, ragged_idx: int = 1, *_: Any
) -> Ranges:
    total = values.shape[ragged_idx - 1]
    if lengths is None:
        yield from _ends("offsets", offsets, total, "values")
    elif lengths.shape == offsets[:-1].shape:  # The rows may leave holes, in any order.
        yield _not_negative("lengths", lengths)
        yield _up_to("offsets", offsets[:-1], total, "values")
        yield _up_to("offsets + lengths", offsets[:-1] + lengths.to(offsets.device), total, "values")


def _packed(input: Tensor, lengths: Tensor, batch_first: bool, **_: Any) -> Ranges:
    # The host refuses a length below 1.
    yield _up_to("lengths, longest first,", lengths, input.shape[batch_first], "time steps", -math.inf, valid=1)


def _groups(input: Tensor, mat2: Tensor, offs: Tensor | None = None, **_: Any) -> Ranges:
    if offs is None or offs.ndim != 1 or offs.dtype != torch.int32 or {input.ndim, mat2.ndim} not in ({2}, {2, 3}):
        return  # There are no groups, or the host refuses them.
    total = mat2.shape[1] if input.ndim == 3 else input.shape[0 if mat2.ndim == 3 else 1]
    # No offsets are harmless: some releases assert on an empty group.
    yield from _ends("offs", offs, total, "rows or columns to divide", valid=None)
    if (multiple := _group_multiple(input, mat2)) > 1:
        name, sizes = f"a group's size modulo {multiple}", _from_0(offs).diff()[:-1]
        needed = f"on this GPU each group but the last must have a multiple of {multiple} rows or columns"
        yield Range(name, sizes % multiple, 0, 0, needed, "groups", valid=None)


def _group_multiple(left: Tensor, right: Tensor) -> int:
    """Where groups divide a contiguous dimension, the fused kernel needs each to start at a multiple of 16 bytes."""
    majors = {torch.bfloat16: (9, 10), torch.float8_e4m3fn: (9,)}.get(left.dtype, ())
    if not left.is_cuda or torch.version.hip or torch.cuda.get_device_capability(left.device)[0] not in majors:
        return 1
    if left.ndim == 3:
        return 8  # They divide the columns of the bfloat16 output.
    in_rows = left.stride(-1) == 1
    is_contiguous = not in_rows if right.ndim == 3 else in_rows or right.stride(-1) != 1
    return 16 // left.element_size() if is_contiguous else 1


def _scaled_groups(input: Tensor, mat2: Tensor, offs: Tensor | None = None, **_: Any) -> Ranges:
    if input.dtype == torch.float8_e4m3fn:  # 4-bit values go to a kernel from outside torch.
        yield from _groups(input, mat2, offs)


def _compressed(is_crow: bool, compressed_idx: Tensor, plain_idx: Tensor, dim: int, nnz: int, **_: Any) -> Ranges:
    """What `check_invariants` asserts of a CSR, CSC, BSR or BSC tensor. Torch has checked the shapes before."""
    ends, places = ("crow_indices", "col_indices") if is_crow else ("ccol_indices", "row_indices")
    line, across = ("row", "columns") if is_crow else ("column", "rows")
    yield _indices(places, plain_idx, dim, f"there are {dim} {across}", kind="other", valid=None)
    yield Range(f"the first of {ends}", compressed_idx[..., 0], 0, 0, "it must be 0", valid=None)
    yield Range(f"the last of {ends}", compressed_idx[..., -1], nnz, nnz, f"there are {nnz} values", valid=None)
    yield _steps(ends, compressed_idx, valid=None)
    starts = plain_idx.new_zeros(*plain_idx.shape[:-1], nnz + 1, dtype=torch.bool)
    starts.scatter_(-1, compressed_idx.long().clamp(0, nnz), True)
    steps, needed = plain_idx.diff().masked_fill(starts[..., 1:nnz], 1), f"{places} must increase within a {line}"
    yield Range(f"the step between {places}", steps, 1, math.inf, needed, valid=None)


def _classes(name: str, labels: Tensor, count: int, ignored: int | None = None, **more: Any) -> Range:
    needed = f"there are {count} classes, so it must be from 0 to {count - 1}"
    needed += "" if ignored is None else f", or ignore_index, which is {ignored}"
    valid = count - 1 if count else None  # In ctc_loss, 0 is the blank.
    if ignored is not None:
        more["skipped"] = labels.long() == ignored  # In uint8, -100 would compare as 156.
    return Range(name, labels, 0, count - 1, needed, ignored=ignored, **{"kind": "label", "valid": valid, **more})


def _one_hot(input: Tensor, num_classes: int = -1, **_: Any) -> Ranges:
    if num_classes == -1:
        yield Range("the input", input, 0, math.inf, "a class must not be negative", "label")
    elif num_classes > 0:
        yield _classes("the input", input, num_classes)


def _targets(input: Tensor, target: Tensor, ignore_index: int | None = None, **_: Any) -> Ranges:
    yield _classes("target", target, input.shape[min(input.ndim - 1, 1)] if input.ndim else 1, ignore_index)


def _margin_targets(input: Tensor, target: Tensor, **_: Any) -> Ranges:
    if input.numel():  # The host refuses an input with no classes.
        yield from _targets(input, target)


def _target_lists(input: Tensor, target: Tensor, **_: Any) -> Ranges:
    if input.numel():
        ended = (target < 0).cumsum(-1) > 0  # A negative entry ends a row's list.
        yield _classes("target", target, input.shape[-1] if input.ndim else 1, skipped=ended)


def _transcripts(log_probs: Tensor, targets: Tensor, target_lengths: Tensor | list[int], **_: Any) -> Ranges:
    lengths = torch.as_tensor(target_lengths, device=getattr(target_lengths, "device", "cpu"))
    lengths = lengths.to(targets.device, non_blocking=targets.is_cuda).reshape(-1, 1)
    if targets.ndim == 1 or targets.shape[:-1] == (len(lengths),):  # The host refuses any other shape.
        places, classes = torch.arange(targets.shape[-1], device=targets.device), log_probs.shape[-1]
        padding = places >= (lengths if targets.ndim > 1 else lengths.sum())
        yield _classes("targets", targets, classes, kind="transcript", skipped=padding)


def _probabilities(name: str, values: Tensor, kind: Kind = "probability") -> Range:
    return Range(name, values, 0, 1, "it must be from 0 to 1", kind)


def _binary_cross_entropy(input: Tensor, target: Tensor, **_: Any) -> Ranges:
    yield _probabilities("the input", input)
    yield _probabilities("target", target, "target")


def _bernoulli(input: Tensor, **_: Any) -> Ranges:
    yield _probabilities("the probability", input)


def _bernoulli_in_place(input: Tensor, p: Tensor | float = 0.5, **_: Any) -> Ranges:
    if isinstance(p, Tensor) and input.numel():
        yield from _bernoulli(p)


def _binomial(count: Tensor, prob: Tensor, **_: Any) -> Ranges:
    if count.numel() and prob.numel():
        yield _not_negative("count", count)
        yield _probabilities("prob", prob)


def _pooling_samples(random_samples: Tensor, **_: Any) -> Ranges:
    yield _probabilities("_random_samples", random_samples, "other")


def _poisson(input: Tensor, **_: Any) -> Ranges:
    yield Range("the rate", input, 0, math.inf, "it must be at least 0", "probability")


def _multinomial(input: Tensor, **_: Any) -> Ranges:
    if input.is_floating_point() and input.numel():
        largest = torch.finfo(input.dtype).max
        needed = "each entry must be finite and at least 0"
        yield Range("the probability tensor", input, 0, largest, needed, "sample", valid=1)
        needed, possible = "each row needs an entry above 0", input.amax(-1).gt(0).long()
        yield Range("the sum of probabilities", possible, 1, 1, needed, "sample", source=input, valid=1)


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor, **_: Any) -> Ranges:
    if mask.numel():
        distinct = unexpanded(mask)
        count = distinct.count_nonzero() * (input.numel() // distinct.numel())
        needed = f"source, of shape {tuple(source.shape)}, has only {source.numel()} elements"
        yield Range("the number of places that mask selects", count, 0, source.numel(), needed, "features", source=mask)


def _repeats(repeats: Tensor, output_size: int | None = None, **_: Any) -> Ranges:
    # Without output_size the host reads the repeats, and checks them.
    if output_size is not None and repeats.ndim == 1 and len(repeats) and repeats.dtype in (torch.int32, torch.int64):
        yield _not_negative("repeats", repeats, valid=None)
        needed = f"output_size is {output_size}"
        yield Range("the sum of repeats", repeats.sum(), output_size, output_size, needed, valid=None)


def _unpooled(indices: Tensor, output_size: list[int], **_: Any) -> Ranges:
    size = math.prod(output_size)
    yield _indices("indices", indices, size, f"an output of size {tuple(output_size)} has {size} places")


def _assertion(input: Tensor, assert_msg: str = "", **_: Any) -> Ranges:
    if input.numel() == 1:
        needed = f"it must be true: {assert_msg}" if assert_msg else "it must be true"
        yield Range("the condition", input.ne(0).long().reshape(()), 1, 1, needed, source=input, valid=1)


def _with_in_place(ranges: Callable[..., Ranges], *names: str) -> dict[str, Rule]:
    return {name + end: Rule(name + end, ranges) for name in names for end in ("", "_")}


RULES = {
    "index": Rule("x[index]", _subscripts),
    "_index_put_impl_": Rule("x[index] = value", _subscripts),
    "index_select": Rule("index_select", _selected_slices, takes_sparse=True),
    **_with_in_place(_slices, "index_add", "index_copy", "index_reduce"),
    "index_fill_": Rule("index_fill", _filled_slices),
    "gather": Rule("gather", _elements),
    **_with_in_place(_elements, "scatter", "scatter_add", "scatter_reduce"),
    "take": Rule("take", _flat),
    "take_along_dim": Rule("take_along_dim", _along),
    "put_": Rule("put", _flat),
    "masked_scatter_": Rule("masked_scatter", _masked_scatter),
    "repeat_interleave": Rule("repeat_interleave", _repeats),
    "max_unpool2d": Rule("max_unpool", _unpooled),
    "max_unpool3d": Rule("max_unpool3d", _unpooled),
    "fractional_max_pool2d": Rule("fractional_max_pool2d", _pooling_samples),
    "fractional_max_pool3d": Rule("fractional_max_pool3d", _pooling_samples),
    "_pack_padded_sequence": Rule("pack_padded_sequence", _packed),
    "_grouped_mm": Rule("grouped_mm", _groups),
    "_scaled_grouped_mm": Rule("scaled_grouped_mm", _scaled_groups),
    "_scaled_grouped_mm_v2": Rule("scaled_grouped_mm", _scaled_groups),
    "segment_reduce": Rule("segment_reduce", _segments),
    "_validate_compressed_sparse_indices": Rule("the check of a sparse tensor", _compressed),
    "embedding": Rule("embedding", _embedding),
    "embedding_renorm_": Rule("embedding with max_norm", _max_norm),
    "_embedding_bag": Rule("embedding_bag", _bags),
    "_embedding_bag_forward_only": Rule("embedding_bag", _bags),
    "one_hot": Rule("one_hot", _one_hot),
    "nll_loss_forward": Rule("cross_entropy or nll_loss", _targets),
    "nll_loss2d_forward": Rule("cross_entropy or nll_loss", _targets),
    "multi_margin_loss": Rule("multi_margin_loss", _margin_targets),
    "multilabel_margin_loss_forward": Rule("multilabel_margin_loss", _target_lists),
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss", "miopen_ctc_loss"), Rule("ctc_loss", _transcripts)),
    "binary_cross_entropy": Rule("binary_cross_entropy", _binary_cross_entropy),
    "multinomial": Rule("multinomial", _multinomial),
    "bernoulli": Rule("bernoulli", _bernoulli),
    "bernoulli_": Rule("bernoulli", _bernoulli_in_place),
    "binomial": Rule("binomial", _binomial),
    "poisson": Rule("poisson", _poisson),
    "_assert_async": Rule("an assertion on a tensor", _assertion),
}
"""By the operator's name in aten."""

FUNCTION_RULES = {
    "unravel_index": Rule("unravel_index", _unravelled),
    "jagged": Rule("a jagged nested tensor", _jagged),
}
"""For operations that reach no kernel of their own. These rules take their arguments in order."""

STRICTER_BACKWARDS = ("IndexFillBackward1", "GroupedMmBackward0")
"""Torch's other backward formulas accept what their forward did. These may fail on a negative index or a layout."""
