"""The memory that training a model takes: a floor from its weights, or the peak traced for a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.checks import require_count, require_size
from safeops._core.memory import readable
from safeops.diagnostics import _devices
from safeops.diagnostics._job import OPTIMIZERS, Job
from safeops.diagnostics._resident import Resident
from safeops.diagnostics._trace import Training, trace
from safeops.diagnostics._weights import QUANTIZATIONS, buffer_bytes, classes, output_layer, read_weights
from safeops.errors import InputError, InsufficientMemoryError, UnsupportedError

_LEFT_OUT = "Left out: the CUDA context, kernels' workspaces, fragmentation, and buffers for DDP or sharding."


@dataclass(frozen=True, kw_only=True)
class MemoryReport:
    """One device's memory in training: the peak for a batch, or without one a floor. `print` it for a table."""

    parts: dict[str, int]
    """Bytes for weights, gradients, any master weights, optimizer state, moving average, buffers and logits.

    For a batch, what is alive at the peak, with activations and the optimizer's temporaries.
    """
    total_bytes: int
    """The peak, or the floor. A floor counts only the larger of gradients and logits."""
    peak_bytes: int | None
    """None without a batch."""
    parameters: int
    largest: dict[str, int]
    """The five largest tensors, with the bytes of one whole copy."""
    savings: dict[str, int]
    """Changes open to this job that would lower the floor by 1% or more, with the bytes that each would save alone.

    Empty for a batch.
    """
    _title: str = field(repr=False)
    _resident: Callable[[torch.device], int] = field(repr=False, compare=False)

    def require(self, device: torch.device | str | int) -> None:
        """Raise InsufficientMemoryError if `total_bytes` exceeds what is free on `device` now.

        Weights, gradients, optimizer state and a moving average that are there already are not asked for twice.
        """
        device = _devices.resolve(device)
        memory, resident = _devices.memory(device), self._resident(device)
        if self.total_bytes - resident <= memory.free:
            return
        there = f", of which {readable(resident)} is there already" if resident else ""
        floor = " before any activations" if self.peak_bytes is None else ""
        raise InsufficientMemoryError(
            f"Training needs at least {readable(self.total_bytes)} on {device}{floor}{there}, but "
            f"{readable(memory.free)} of {readable(memory.total)} is free. Other processes hold "
            f"{readable(memory.others)}.\n\n{self}"
        )

    def __str__(self) -> str:
        parts = {name: size for name, size in self.parts.items() if size or self.peak_bytes is None}
        sections = {
            self._title: {**parts, "total": self.total_bytes},
            "Largest tensors": self.largest,
            "What would help, and what each saves": self.savings,
        }
        width = max(len(name) for rows in sections.values() for name in rows)
        tables = [
            "\n".join([title, *(f"  {name:{width}} {readable(size):>11}" for name, size in rows.items())])
            for title, rows in sections.items()
            if rows
        ]
        if self.peak_bytes is not None:
            tables[0] += f"\n{_LEFT_OUT}"
        elif self.total_bytes < sum(self.parts.values()):
            tables[0] += "\nOnly the larger of gradients and logits is in the total: they need not be held together."
        return "\n\n".join(tables)


def estimate_memory(
    model: nn.Module,
    *,
    batch: Any = None,
    device: torch.device | str | int | None = None,
    autocast: torch.dtype | None = None,
    accumulation: bool = False,
    loss: Callable[[Any], Tensor] | None = None,
    gpu_memory: int | str | None = None,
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
    """The memory that training `model` takes. It needs no GPU and no weights, and leaves the model as it is.

    Given a batch, it traces two training steps and reports their peak. Without one it reports a floor.

    Args:
        model: A real model, or one built on the meta device. Its adapters and quantized weights are counted.
        batch: What the model is called with: a mapping of keyword arguments, a tuple of positional ones, or a tensor.
        device: Whose kernels to trace: by default the model's device, and CUDA for a meta model or with `gpu_memory`.
        autocast: The dtype under which the forward runs. By default, that of an enclosing `torch.autocast`.
        accumulation: Whether gradients are accumulated over batches, and so are held during a forward.
        loss: Makes a scalar from the model's output. By default its `loss`, or the sum of an output that is a tensor.
        gpu_memory: The size of the GPU to plan for, such as "24GiB". The fused loss sizes its strips by it, and
            `activation_budget="auto"` takes all of it for free but what the trace holds.
        optimizer: torch's "sgd", "sgd_momentum", "adam", "adamw", "adamw_fused" or "adafactor"; bitsandbytes'
            "adam8bit" or "adamw8bit"; or the Trainer's "adamw_8bit", which keeps float32 state for embeddings.
        ema: Whether a moving average of the trainable weights is kept.
        tokens: Without `batch`: the tokens in one device's batch, for one float32 copy of their logits.
        shards: The devices over which weights, gradients and state are fully sharded.
        master_weights: Whether half-precision weights are stepped through a float32 copy, as DeepSpeed does.
        lora_rank: Count the model as if it were frozen and given LoRA adapters of this rank.
        lora_targets: The layers that get them, as PEFT's `target_modules`. By default, all linear ones but the head.
        quantize: Count its frozen linear layers as if bitsandbytes held them: "4bit", "4bit_double" or "8bit".
        pretrained: Without `batch`: whether the weights have to be kept, which decides the advice. By default, true
            of a transformers model and of one with adapters or quantized weights.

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
        buffers=buffer_bytes(model.buffers()),
        optimizer=optimizer.lower(),
        master_weights=bool(master_weights),
        ema=bool(ema),
        tokens=0 if _fuses_loss(model) else int(tokens),
        vocabulary=0 if head is None else classes(head),
        shards=require_count("shards", shards, 1),
    )
    job = _planned(job, lora_rank, lora_targets, quantize)
    savings, peak = {}, None
    if batch is None:
        given = {"device": device, "autocast": autocast, "loss": loss, "gpu_memory": gpu_memory}
        for name in [name for name, value in given.items() if value is not None] + ["accumulation"] * accumulation:
            raise InputError(f"{name} applies only to the peak for a batch. Pass batch too, or leave {name} out.")
        parts, savings = job.parts(), _savings(job, _is_pretrained(model, job) if pretrained is None else pretrained)
        title = "Memory floor for each device ({:,} parameters); activations come on top"
    else:
        _require_traceable(job, tokens, pretrained)
        training = Training(
            optimizer=job.optimizer,
            ema=job.ema,
            accumulation=bool(accumulation),
            autocast=autocast,
            loss=loss,
            lora_rank=lora_rank,
            lora_layers=job.planned_lora_layers,
        )
        gpu_memory = None if gpu_memory is None else require_size("gpu_memory", gpu_memory)
        found = trace(model, batch, training, device, gpu_memory)
        parts, peak = found.parts, sum(found.parts.values())
        title = f"Peak memory on {found.device} ({{:,}} parameters), reached in {found.phase}"
    distinct = sorted((weight for weight in job.weights if not weight.is_alias), key=lambda weight: -weight.size)
    parameters = sum(weight.count for weight in distinct)
    return MemoryReport(
        parts=parts,
        total_bytes=job.floor() if peak is None else peak,
        peak_bytes=peak,
        parameters=parameters,
        largest={f"{weight.name} {weight.shape}": weight.size for weight in distinct[:5]},
        savings=savings,
        _title=title.format(parameters),
        _resident=Resident(model, job.parts()),
    )


def _savings(job: Job, pretrained: bool) -> dict[str, int]:
    floor = job.floor()
    savings = {name: floor - other.floor() for name, other in job.remedies(pretrained, len(_devices.gpus()))}
    return {name: size for name, size in sorted(savings.items(), key=lambda item: -item[1]) if 100 * size >= floor > 0}


def _require_traceable(job: Job, tokens: int, pretrained: bool | None) -> None:
    if tokens:
        raise InputError("tokens is for the floor, and a batch has its own. Pass only one of them.")
    if pretrained is not None:
        raise InputError("pretrained (--from-scratch) is for the floor's advice. Leave it out, or leave the batch out.")
    obstacles = {
        "sharding": job.shards > 1,
        "master weights": job.master_weights,
        "quantized weights": any(weight.quantization or weight.packed_size for weight in job.weights),
    }
    for name in filter(obstacles.get, obstacles):
        raise UnsupportedError(f"A step with {name} cannot be traced.\nLeave the batch out for a floor that counts it.")


def _fuses_loss(model: nn.Module) -> bool:
    return any(getattr(vars(module).get("_safeops"), "fuses_loss", False) for module in model.modules())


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
