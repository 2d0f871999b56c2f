"""The least memory that training a model can take."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from safeops._core.checks import require_count
from safeops.diagnostics import _devices
from safeops.diagnostics._job import OPTIMIZERS, Job
from safeops.diagnostics._weights import QUANTIZATIONS, classes, output_layer, read_weights
from safeops.errors import InputError, InsufficientMemoryError


def readable(size: int) -> str:
    """Bytes in the largest binary unit that keeps them at 1 or more."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


@dataclass(frozen=True, kw_only=True)
class MemoryReport:
    """A floor on one device's memory in training. Activations come on top. `print` it for a table."""

    parts: dict[str, int]
    """Bytes for weights, gradients, any master weights, optimizer state, moving average, buffers and logits."""
    parameters: int
    largest: dict[str, int]
    """The five largest tensors, with the bytes of one whole copy."""
    savings: dict[str, int]
    """Changes open to this job that would lower the floor by 1% or more, with the bytes that each would save alone."""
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
    model: nn.Module,
    *,
    optimizer: str = "adam",
    ema: bool = False,
    tokens: int = 0,
    shards: int = 1,
    master_weights: bool = False,
    lora_rank: int | None = None,
    lora_targets: Sequence[str] = (),
    quantize: str | None = None,
    pretrained: bool | None = None,
) -> MemoryReport:
    """The memory that training `model` takes before any activations. It allocates nothing.

    Args:
        model: A real model, or one built on the meta device. Its adapters and quantized weights are counted.
        optimizer: torch's "sgd", "sgd_momentum", "adam", "adamw" or "adafactor"; bitsandbytes' "adam8bit" or
            "adamw8bit"; or the Trainer's "adamw_8bit", which keeps float32 state for embeddings.
        ema: Whether a moving average of the trainable weights is kept.
        tokens: The tokens in one device's batch, for one float32 copy of their logits.
        shards: The devices over which weights, gradients and state are fully sharded.
        master_weights: Whether half-precision weights are stepped through a float32 copy, as DeepSpeed does.
        lora_rank: Count the model as if it were frozen and given LoRA adapters of this rank.
        lora_targets: The layers that get them, as PEFT's `target_modules`. By default, all linear ones but the head.
        quantize: Count its frozen linear layers as if bitsandbytes held them: "4bit", "4bit_double" or "8bit".
        pretrained: Whether the weights have to be kept, which decides the advice. By default, true of a
            transformers model and of one with adapters or quantized weights.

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
    head = output_layer(model)
    if require_count("tokens", tokens) and head is None and not hasattr(model, "get_output_embeddings"):
        raise InputError(
            "tokens is given, but the model has no linear or embedding layer to give logits. Leave it out."
        )
    job = Job(
        weights=read_weights(model, head),
        buffers=sum(buffer.numel() * buffer.element_size() for buffer in model.buffers()),
        optimizer=optimizer.lower(),
        master_weights=bool(master_weights),
        ema=bool(ema),
        tokens=int(tokens),
        vocabulary=0 if head is None else classes(head),
        shards=require_count("shards", shards, 1),
    )
    job = _planned(job, lora_rank, lora_targets, quantize)
    parts = job.parts()
    total = sum(parts.values())
    remedies = job.remedies(_is_pretrained(model, job) if pretrained is None else pretrained, len(_devices.gpus()))
    savings = {name: total - sum(other.parts().values()) for name, other in remedies}
    owned = sorted((weight for weight in job.weights if not weight.is_alias), key=lambda weight: -weight.size)
    return MemoryReport(
        parts=parts,
        parameters=sum(weight.count for weight in owned),
        largest={f"{weight.name} {weight.shape}": weight.size for weight in owned[:5]},
        savings={
            name: size for name, size in sorted(savings.items(), key=lambda item: -item[1]) if 100 * size >= total > 0
        },
        _resident=_Resident(model, parts),
    )


def _planned(job: Job, lora_rank: int | None, lora_targets: Sequence[str], quantize: str | None) -> Job:
    """With the changes that the user plans, and has not made to the model."""
    targets = [lora_targets] if isinstance(lora_targets, str) else list(lora_targets)
    if lora_rank is not None:
        job = job.with_lora(require_count("lora_rank", lora_rank, 1), [] if targets == ["all-linear"] else targets)
    elif targets:
        raise InputError("LoRA targets are given without a rank. Pass lora_rank (--lora-rank) too.")
    if quantize is None:
        return job
    if not isinstance(quantize, str) or quantize not in QUANTIZATIONS:
        raise InputError(f"quantize is {quantize!r}. Pass one of {', '.join(QUANTIZATIONS)}.")
    if not any(weight.is_linear and not weight.trainable for weight in job.weights):
        raise InputError(
            "Quantized weights cannot be trained, and no linear layer of the model is frozen.\n"
            "Pass lora_rank (--lora-rank) to train adapters on them."
        )
    return job.quantized(QUANTIZATIONS[quantize])


def _is_pretrained(model: nn.Module, job: Job) -> bool:
    from_transformers = any(hasattr(type(module), "save_pretrained") for module in model.modules())
    return from_transformers or job.has_adapters or any(own.quantization or own.packed_size for own in job.weights)


class _Resident:
    """How much of the floor a device holds at the moment of asking, without keeping the model alive."""

    def __init__(self, model: nn.Module, parts: dict[str, int]) -> None:
        self._model, self._parts = weakref.ref(model), parts

    def __call__(self, device: torch.device) -> int:
        model = self._model()
        if model is None:
            return 0

        def there(tensors: Iterable[Tensor | None]) -> int:
            return sum(x.numel() * x.element_size() for x in tensors if x is not None and x.device == device)

        held = {
            "weights": sum(weight.size for weight in read_weights(model, None) if weight.device == device),
            "gradients": there(parameter.grad for parameter in model.parameters()),
            "buffers": there(model.buffers()),
        }
        return sum(min(size, self._parts[part]) for part, size in held.items())
