"""The least memory that training a model can take."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.checks import require_count
from safeops.diagnostics import _devices
from safeops.errors import InputError, InsufficientMemoryError

SUBWORDS = 50_000

# The state elements that each optimizer keeps for a parameter of a given shape.
OPTIMIZERS: dict[str, Callable[[tuple[int, ...]], int]] = {
    "sgd": lambda shape: 0,
    "sgd_momentum": math.prod,
    "adam": lambda shape: 2 * math.prod(shape),
    "adamw": lambda shape: 2 * math.prod(shape),
    "adafactor": lambda shape: math.prod(shape[:-2]) * sum(shape[-2:]) if shape else 1,
}


def readable(size: int) -> str:
    """Bytes in the largest binary unit that keeps them at 1 or more."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@dataclass(frozen=True, kw_only=True)
class _Weight:
    name: str
    shape: tuple[int, ...]
    element_size: int
    trainable: bool
    is_alias: bool
    """Whether another parameter owns its memory. It still has a gradient and state of its own."""
    is_table: bool
    """Whether its first axis is a vocabulary."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element_size


@dataclass(frozen=True, kw_only=True)
class _Job:
    weights: tuple[_Weight, ...]
    buffers: int
    optimizer: str
    ema: bool
    tokens: int
    vocabulary: int
    shards: int

    def parts(self) -> dict[str, int]:
        trained = [weight for weight in self.weights if weight.trainable]
        sharded = {
            "weights": sum(weight.size for weight in self.weights if not weight.is_alias),
            "gradients": sum(weight.size for weight in trained),
            "optimizer state": sum(OPTIMIZERS[self.optimizer](w.shape) * w.element_size for w in trained),
            "moving average": sum(weight.size for weight in trained) * self.ema,
        }
        own = {name: -(-size // self.shards) for name, size in sharded.items()}
        return {**own, "buffers": self.buffers, "logits": self.tokens * self.vocabulary * 4}

    def remedies(self) -> dict[str, "_Job"]:
        subword = tuple(
            replace(w, shape=(min(w.shape[0], SUBWORDS), *w.shape[1:])) if w.is_table else w for w in self.weights
        )
        shared = {w.shape if w.is_table and len(w.shape) == 2 else w.name: w for w in self.weights}
        shards = max(len(_devices.gpus()), 2 * self.shards)
        return {
            f"a subword vocabulary of {SUBWORDS:,} pieces": replace(
                self, weights=subword, vocabulary=min(self.vocabulary, SUBWORDS)
            ),
            "tied tables: one for the embeddings and the output": replace(self, weights=tuple(shared.values())),
            f"sharding over {shards} devices, with FSDP or ZeRO-3": replace(self, shards=shards),
            "the tiled loss, safeops.loss.linear_cross_entropy": replace(self, tokens=0),
        }


@dataclass(frozen=True, kw_only=True)
class MemoryReport:
    """A floor on one device's memory in training. Activations come on top. `print` it for a table."""

    parts: dict[str, int]
    """Bytes for weights, gradients, optimizer state, moving average, buffers and logits."""
    parameters: int
    largest: dict[str, int]
    """The five largest tensors, with the bytes of one whole copy."""
    savings: dict[str, int]
    """Changes that would lower the floor, with the bytes that each would save alone."""
    _resident: Callable[[torch.device], int] = field(repr=False, compare=False)

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    def require(self, device: torch.device | str | int) -> None:
        """Raise InsufficientMemoryError if the floor exceeds what is free on `device` now.

        Weights and gradients that are there already are not asked for twice.
        """
        device = _devices.resolve(device)
        memory, resident = _devices.memory(device), self._resident(device)
        if self.total_bytes - resident <= memory.free:
            return
        there = f", of which {readable(resident)} is there already" if resident else ""
        raise InsufficientMemoryError(
            f"Training needs at least {readable(self.total_bytes)} on {device} before any activations{there}, but "
            f"{readable(memory.free)} of {readable(memory.total)} is free. Other processes hold "
            f"{readable(memory.others)}.\n\n{self}"
        )

    def __str__(self) -> str:
        sections = {
            f"Memory floor for each device ({self.parameters:,} parameters); activations come on top": {
                **self.parts,
                "total": self.total_bytes,
            },
            "Largest tensors": self.largest,
            "What would help, and what each saves": self.savings,
        }
        width = max(len(name) for rows in sections.values() for name in rows)
        return "\n\n".join(
            "\n".join([title, *(f"  {name:{width}} {readable(size):>11}" for name, size in rows.items())])
            for title, rows in sections.items()
            if rows
        )


def estimate_memory(
    model: nn.Module, *, optimizer: str = "adam", ema: bool = False, tokens: int = 0, shards: int = 1
) -> MemoryReport:
    """The memory that training `model` takes before any activations. It allocates nothing.

    Args:
        model: A real model, or one built on the meta device.
        optimizer: "sgd", "sgd_momentum", "adam", "adamw" or "adafactor", with state as torch keeps it.
        ema: Whether a moving average of the trainable weights is kept.
        tokens: The tokens in one device's batch, for one float32 copy of their logits.
        shards: The devices over which weights, gradients and state are fully sharded.

    Examples:
        >>> estimate_memory(nn.Linear(1024, 1024, bias=False, device="meta")).total_bytes // 2**20
        16
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module; it may be on the meta device.")
    if not isinstance(optimizer, str) or optimizer.lower() not in OPTIMIZERS:
        raise InputError(f"optimizer is {optimizer!r}. Pass one of {', '.join(OPTIMIZERS)}.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise InputError(f"{lazy[0]} has no shape yet. Run one forward to initialise the lazy modules.")
    head = _output_layer(model)
    if require_count("tokens", tokens) and head is None and not hasattr(model, "get_output_embeddings"):
        raise InputError(
            "tokens is given, but the model has no linear or embedding layer to give logits. Leave it out."
        )
    job = _Job(
        weights=_weights(model, head),
        buffers=sum(buffer.numel() * buffer.element_size() for buffer in model.buffers()),
        optimizer=optimizer.lower(),
        ema=bool(ema),
        tokens=int(tokens),
        vocabulary=0 if head is None else _classes(head),
        shards=require_count("shards", shards, 1),
    )
    parts = job.parts()
    savings = {name: sum(parts.values()) - sum(other.parts().values()) for name, other in job.remedies().items()}
    owned = sorted((weight for weight in job.weights if not weight.is_alias), key=lambda weight: -weight.size)
    return MemoryReport(
        parts=parts,
        parameters=sum(math.prod(weight.shape) for weight in owned),
        largest={f"{weight.name} {weight.shape}": weight.size for weight in owned[:5]},
        savings={name: size for name, size in sorted(savings.items(), key=lambda item: -item[1]) if size > 0},
        _resident=_Resident(model, parts),
    )


def _classes(layer: Any) -> int:
    return int(getattr(layer, "out_features", None) or layer.num_embeddings)


def _output_layer(model: Any) -> nn.Module | None:
    """The layer that gives the logits: the model's own answer if it has one, else the likeliest."""
    if hasattr(model, "get_output_embeddings"):
        head: nn.Module | None = model.get_output_embeddings()
        if head is None or hasattr(head, "out_features"):
            return head
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    widest = max(linear, key=_classes, default=None)
    largest = max(tables, key=_classes, default=None)
    if largest is None:
        return linear[-1] if linear else None
    # A vocabulary projection is as wide as a table, or the widest by far; failing one, the table is reused.
    matching = [
        layer for layer in linear if _classes(layer) in map(_classes, tables) and _classes(layer) > layer.in_features
    ]
    if matching:
        return max(matching, key=_classes)
    return widest if widest is not None and _classes(widest) > 8 * widest.in_features else largest


def _weights(model: nn.Module, head: nn.Module | None) -> tuple[_Weight, ...]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding) or module is head]
    in_tables = {id(parameter) for table in tables for parameter in table.parameters(recurse=False)}
    weights, places = [], set()
    for name, parameter in model.named_parameters():
        has_memory = type(parameter.data) is Tensor and parameter.numel() and not parameter.is_meta
        where = (parameter.device, parameter.data_ptr(), parameter.numel()) if has_memory else name
        weights.append(
            _Weight(
                name=name,
                shape=tuple(getattr(parameter, "ds_shape", parameter.shape)),  # ZeRO-3 leaves an empty stand-in.
                element_size=parameter.element_size(),
                trainable=parameter.requires_grad,
                is_alias=where in places,
                is_table=id(parameter) in in_tables and parameter.ndim > 0,
            )
        )
        places.add(where)
    return tuple(weights)


class _Resident:
    """How much of the floor a device holds at the moment of asking, without keeping the model alive."""

    def __init__(self, model: nn.Module, parts: dict[str, int]) -> None:
        self._model, self._parts = weakref.ref(model), parts

    def __call__(self, device: torch.device) -> int:
        model = self._model()
        if model is None:
            return 0
        held: dict[str, list[Tensor]] = {
            "weights": list(model.parameters()),
            "gradients": [parameter.grad for parameter in model.parameters() if parameter.grad is not None],
            "buffers": list(model.buffers()),
        }
        return sum(
            min(sum(x.numel() * x.element_size() for x in tensors if x.device == device), self._parts[part])
            for part, tensors in held.items()
        )
