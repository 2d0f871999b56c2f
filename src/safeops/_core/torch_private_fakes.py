"""Tensors that take no memory, and the mode that runs torch's operators on them and counts what they would take.

They are not torch's FakeTensor. transformers recognises that one and then builds masks that a real run does not, and it
has no values for the masks and ids that models read. These keep every small value that does not depend on a weight.
"""

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from safeops._core.backends import capability_of
from safeops._core.checks import span
from safeops._core.torch_private import storage_key

aten = torch.ops.aten

_MOST_FLOAT_BYTES, _MOST_INTEGER_BYTES = 2**22, 2**25
"""Of a result whose values are computed: room for the mask and the ids of a million tokens."""
_ACCUMULATIONS = (aten.add.Tensor, aten.scatter_add.default, aten.index_put.default)


class UnknownValueError(Exception):
    """Something needs values that the trace does not have."""


@dataclass(eq=False, slots=True)
class Allocation:
    size: int
    shape: tuple[int, ...]
    label: str
    born: int
    died: float = float("inf")


class _Storage:
    """Shared by a tensor and its views, and gone with the last of them."""

    __slots__ = ("allocation", "trace", "values")

    def __init__(self, trace: "Trace", size: int, shape: tuple[int, ...]) -> None:
        self.trace, self.allocation = trace, Allocation(size, shape, trace.label, len(trace.allocations))
        self.values: torch.UntypedStorage | None = None
        trace.allocations.append(self.allocation)
        trace.held += size

    def __del__(self) -> None:
        self.trace.held -= self.allocation.size
        self.allocation.died = len(self.trace.allocations)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "_Layout":
        return cls(x.shape, x.stride(), int(x.storage_offset()), x.dtype)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, self.offset, *self[:2])


class _Result(NamedTuple):
    layout: _Layout
    size: int
    source: int | None
    """The argument whose memory it shares."""
    is_source: bool


class Fake(Tensor):
    """It says that it is on the CPU, so that autograd and autocast work on any machine."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _memory: _Storage

    @property
    def allocation(self) -> Allocation:
        return self._memory.allocation

    @property
    def planned_capability(self) -> tuple[int, int] | None:
        """For the kernels, which do not import safeops."""
        return capability_of(self.device)

    def tolist(self) -> Any:
        return _values(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with no_dispatch():
            return _values(self).numpy()

    def data_ptr(self) -> int:
        """Triton would launch on a null pointer."""
        raise UnknownValueError("it hands a tensor's address to a kernel that is no torch operator")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fake({tuple(self.shape)}, {self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._memory = other._memory

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only after the trace, for a constant that some cache has kept."""
        args, kwargs = _mapped(_values, (args, kwargs or {}))
        return op(*args, **kwargs)


def _fake(layout: _Layout, memory: _Storage) -> Fake:
    x: Fake = Tensor._make_wrapper_subclass(Fake, *layout[:3], dtype=layout.dtype, device="cpu")  # type: ignore[arg-type]
    x._memory = memory
    return x


def _values(x: Tensor) -> Tensor:
    if not isinstance(x, Fake):
        return x
    if x._memory.values is None:
        raise UnknownValueError("it reads values that depend on the weights, or that were given on the meta device")
    with no_dispatch():
        return _Layout.of(x).over(x._memory.values)


def lacks_values(x: Tensor) -> bool:
    return x.is_meta or (isinstance(x, Fake) and x._memory.values is None)


def memory_of(x: Tensor) -> tuple[Hashable, int]:
    """A key that a plain or a traced tensor shares with its views, and their bytes. Nothing for any other subclass."""
    if isinstance(x, Fake):
        return x.allocation, x.allocation.size
    return (StorageWeakRef(x.untyped_storage()), x.untyped_storage().nbytes()) if type(x) is Tensor else (None, 0)


def _is_small(size: int, dtype: torch.dtype) -> bool:
    return size <= (_MOST_FLOAT_BYTES if dtype.is_floating_point else _MOST_INTEGER_BYTES)


def _mapped(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        parts = [_mapped(change, part, kind) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return {name: _mapped(change, part, kind) for name, part in value.items()} if isinstance(value, dict) else value


def _signature(value: Any, tensors: list[Fake]) -> Any:
    """All that the shapes of an operator's results depend on. It also collects the tensors."""
    if isinstance(value, Fake):
        tensors.append(value)
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(part, tensors) for part in value])
    return type(value), value


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    return [(at, a.name) for at, a in enumerate(op._schema.arguments) if a.alias_info and a.alias_info.is_write]


def _targets(op: Any, args: Any, kwargs: Any) -> Iterator[Fake]:
    for at, name in _written(op):
        value = args[at] if at < len(args) else kwargs.get(name)
        yield from (x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, Fake))


@functools.cache
def _reads_values(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _would_be_in_place(op: Any, args: Any) -> bool:
    """Autograd adds to a gradient that owns its memory in place, unless a mode is watching."""
    return op in _ACCUMULATIONS and torch._C._current_graph_task_id() >= 0 and not args[0]._is_view()


def _plan(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's results as `_Result`s, from its meta kernel."""
    metas: list[Tensor] = []

    def to_meta(x: Fake) -> Tensor:
        metas.append(_Layout.of(x).over(torch.UntypedStorage(x.allocation.size, device="meta")))
        return metas[-1]

    def describe(x: Tensor) -> _Result:
        if x.layout != torch.strided:
            raise UnknownValueError("it makes a sparse tensor, whose size depends on its values")
        source = sources.get(storage_key(x))
        return _Result(_Layout.of(x), x.untyped_storage().nbytes(), source, source is not None and metas[source] is x)

    args, kwargs = _mapped(to_meta, (args, kwargs))
    sources = {storage_key(meta): at for at, meta in enumerate(metas)}
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    if op.name() == "aten::_grouped_mm":  # Its meta kernel takes only bfloat16, unlike the real ones.
        return describe(op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype))
    return _mapped(describe, op(*args, **kwargs))


class Trace(TorchDispatchMode):
    """Inside, every tensor that an operator makes is a `Fake`."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.held = self.peak = self._peak_time = 0
        self.label = ""
        """Given to each new allocation."""
        self.unknown_number: float | None = None
        """What `item()` gives where there is no value. With None it raises."""
        self._plans: dict[Any, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing compiled is traced, and the wrapper doubles the cost of an operator.

    def at_peak(self) -> list[Allocation]:
        return [each for each in self.allocations if each.born < self._peak_time <= each.died]

    def fake(self, like: Tensor, has_values: bool) -> Fake:
        """A tensor with the layout of `like` and memory of its own."""
        with no_dispatch():
            memory = _Storage(self, span(like) * like.element_size(), like.shape)
            layout = _Layout.of(like)._replace(offset=0)
            if has_values and not like.is_meta:
                whole = like.detach().as_strided((span(like),), (1,))
                memory.values = whole.to("cpu", copy=True).untyped_storage()
        return _fake(layout, memory)

    def constant(self, x: Tensor) -> Fake:
        return self.fake(x, _is_small(x.numel() * x.element_size(), x.dtype))

    def _adopt(self, x: Tensor) -> Fake:
        if isinstance(x, Fake):
            return x
        if x.requires_grad:
            raise UnknownValueError(
                "it uses a trainable tensor from outside the model, as a closure over a module does"
            )
        return self.constant(x)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            args, kwargs = _mapped(self._adopt, (args, kwargs or {}))
            out = self._run_on_values(op, args, kwargs) if _reads_values(op) else self._run(op, args, kwargs)
        if self.held > self.peak and not _would_be_in_place(op, args):
            self.peak, self._peak_time = self.held, len(self.allocations)
        return out

    def _run_on_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        """For an operator whose result is a number, or has a shape that depends on values."""
        if op is aten.index.Tensor:
            is_mask = [x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]]
            parts = [_values(x).nonzero().unbind(1) if m else [x] for x, m in zip(args[1], is_mask, strict=True)]
            return self._run(op, (args[0], _mapped(self._adopt, [x for part in parts for x in part])), kwargs)
        if op is aten.masked_select.default and args[0]._memory.values is None:
            mask = _values(args[1]).expand(torch.broadcast_shapes(args[0].shape, args[1].shape))
            return self._run(aten.new_empty.default, (args[0], [int(mask.sum())]), {})
        if op is aten._local_scalar_dense.default and args[0]._memory.values is None and self.unknown_number:
            return self.unknown_number
        args, kwargs = _mapped(_values, (args, kwargs))
        return _mapped(self.constant, op(*args, **kwargs))

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors: list[Fake] = []
        key = op, _signature(args, tensors), tuple(kwargs), _signature(list(kwargs.values()), tensors)
        if key not in self._plans:
            self._plans[key] = _plan(op, args, kwargs)
        new: list[Fake] = []

        def build(result: _Result) -> Fake:
            if result.source is None:
                new.append(_fake(result.layout, _Storage(self, result.size, result.layout.shape)))
                return new[-1]
            source = tensors[result.source]
            if not (result.is_source and _written(op)):
                return _fake(result.layout, source._memory)
            if _Layout.of(source) != result.layout:
                self._reshape(source, result)
            return source

        inputs = _mapped(_values, (args, kwargs)) if self._can_compute(op, tensors) else None
        out = _mapped(build, self._plans[key], _Result)
        targets = list(_targets(op, args, kwargs))
        if inputs and (new or targets) and all(_is_small(x.allocation.size, x.dtype) for x in new):
            self._compute(op, inputs, out, new)
        else:
            for x in targets:
                x._memory.values = None
        return out

    @staticmethod
    def _can_compute(op: Any, tensors: list[Fake]) -> bool:
        """Another library's operator may launch a GPU kernel."""
        return all(x._memory.values is not None for x in tensors) and op.namespace == "aten"

    @staticmethod
    def _compute(op: Any, inputs: Any, out: Any, new: list[Fake]) -> None:
        args, kwargs = inputs
        real = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        pairs = zip(out, real, strict=True) if isinstance(out, list | tuple) else [(out, real)]
        for x, values in pairs:
            if any(x is each for each in new) and x.shape == values.shape:
                x._memory.values = torch.UntypedStorage(x.allocation.size)
                _values(x).copy_(values)

    def _reshape(self, x: Fake, result: _Result) -> None:
        """For `squeeze_`, `resize_`, an empty `out=` and their like."""
        if result.size > x.allocation.size:
            x._memory = _Storage(self, result.size, result.layout.shape)
        with no_dispatch(), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            Tensor.data.__set__(x, _fake(result.layout, x._memory))  # type: ignore[attr-defined]


def as_parameter(x: Fake, requires_grad: bool) -> Fake:
    """`nn.Parameter(x)` would run an operator."""
    x._is_param = True
    x.requires_grad_(requires_grad)
    return x


def backward(loss: Tensor) -> None:
    """`loss.backward()` would leave the function modes, which checkpointing needs for its second forward."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def without_redirection(function: Any) -> Any:
    """A function of `torch.nn.functional` that runs its body, where it would hand itself back to the active mode."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
