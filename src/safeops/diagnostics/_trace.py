"""Two training steps of a copy of the model whose tensors take no memory. The second meets the optimizer's state."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safeops._core import backends, torch_private
from safeops._core.torch_private_fakes import Allocation, Fake, Trace, UnknownValueError, as_parameter, backward
from safeops.diagnostics import _devices, _stack
from safeops.diagnostics._cuda_choices import CudaChoices
from safeops.diagnostics._job import OPTIMIZERS
from safeops.diagnostics._resident import state_of
from safeops.diagnostics._weights import read_weights, vocabulary_of
from safeops.errors import InputError, SafeOpsError, UnsupportedError

_PARTS = ("weights", "gradients", "optimizer state", "optimizer temporaries", "moving average", "buffers")
_FORWARD, _BACKWARD, _STEP = "the forward", "the backward", "the optimizer's step"
_TORCH_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("SGD", {}),
    "sgd_momentum": ("SGD", {"momentum": 0.9}),
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {}),
    "adamw_fused": ("AdamW", {"fused": True, "foreach": None}),
    "adafactor": ("Adafactor", {"foreach": None}),
}


@dataclass(frozen=True, kw_only=True)
class Training:
    optimizer: str
    ema: bool
    accumulation: bool
    autocast: torch.dtype | None
    loss: Callable[[Any], Tensor] | None
    lora_rank: int | None
    lora_layers: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Peak:
    parts: dict[str, int]
    phase: str
    device: str


def trace(
    model: nn.Module, batch: Any, training: Training, device: torch.device | str | int | None, gpu_memory: int | None
) -> Peak:
    _require_traceable(model, batch, training)
    device = _home(model, gpu_memory) if device is None else _devices.parse(device)
    gpu = _devices.gpu_to_plan_for(device, gpu_memory)
    autocast = training.autocast
    if autocast is None and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    counter = Trace()
    with _planning(model, gpu and gpu._replace(traced_bytes=lambda: counter.held)):
        twin = _fake_copy(_with_lora(model, training), counter).train()
        counter.label = _FORWARD
        batch = _fake_batch(batch, counter)
        with counter:
            parts = _train(twin, batch, training, autocast, gpu, counter)
    held, vocabulary = counter.at_peak(), vocabulary_of(model)
    sizes = Counter(dict.fromkeys((*_PARTS, "activations", "logits"), 0))
    for each in held:
        sizes[parts.get(each) or _part(each, vocabulary)] += each.size
    return Peak(parts=dict(sizes), phase=held[-1].label, device=device.type)


def _refusal(model: nn.Module, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} cannot be traced: {reason}.\nLeave the batch out for a floor.")


def _require_traceable(model: nn.Module, batch: Any, training: Training) -> None:
    if not isinstance(batch, Mapping | tuple | list | Tensor):
        raise InputError(f"batch is a {type(batch).__name__}. Pass the model's arguments: a mapping, tuple or tensor.")
    if training.autocast not in (None, torch.bfloat16, torch.float16):
        raise InputError(f"autocast is {training.autocast!r}. Pass torch.bfloat16, torch.float16 or None.")
    if not (training.loss is None or callable(training.loss)):
        raise InputError(f"loss is {training.loss!r}. Pass a function from the model's output to a scalar.")
    if not (training.lora_layers or any(parameter.requires_grad for parameter in model.parameters())):
        raise InputError("No parameter of the model requires a gradient, so it has no training step to trace.")
    if torch.__version__ < "2.5":
        raise _refusal(model, f"that needs torch 2.5 or later, and this is {torch.__version__}")
    for name, module in model.named_modules():
        if torch_private.is_compiled(module):
            raise _refusal(model, f"{name or 'it'} is compiled, and the compiler chooses what a backward keeps")
        if isinstance(module, nn.DataParallel | DistributedDataParallel):
            raise _refusal(model, f"{name or 'it'} runs on several devices; pass its .module")
        if isinstance(module, nn.RNNBase):
            raise _refusal(model, f"only the kernel knows what {name or 'it'} ({type(module).__name__}) keeps")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if torch_private.has_own_dispatch(x) or x.layout != torch.strided or hasattr(x, "ds_shape"):
            raise _refusal(model, f"{name} is sharded, sparse or a tensor subclass")


def _home(model: nn.Module, gpu_memory: int | None) -> torch.device:
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    if gpu_memory is not None:
        devices.discard(torch.device("cpu"))
    if len(devices) > 1:
        raise InputError(
            f"The model is split over {' and '.join(sorted(map(str, devices)))}.\n"
            "Pass device= for the peak that it would have on one."
        )
    return devices.pop() if devices else torch.device("cuda")


@contextlib.contextmanager
def _planning(model: nn.Module, gpu: backends.Gpu | None) -> Iterator[None]:
    """Apart from the caller's autograd, autocast and random state, and with every failure named."""
    token = backends.PLANNED_GPU.set(gpu)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            _outside_autocast(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    except SafeOpsError:
        raise
    except Exception as error:  # A model's code can raise anything.
        calls = _stack.module_calls(_stack.frames_of(error))
        where = f"in {_stack.name_of(calls)}, " if calls else ""
        reason = " ".join(str(error).split())[:300].rstrip(".")
        kind = "" if isinstance(error, UnknownValueError) else f"{type(error).__name__}: "
        raise _refusal(model, where + kind + reason) from error
    finally:
        backends.PLANNED_GPU.reset(token)


@contextlib.contextmanager
def _outside_autocast() -> Iterator[None]:
    """Inside any autocast block, even a disabled one, a nested block would not free its copies of the weights."""
    with torch.autocast("cpu", enabled=False):
        depth = 1
        while torch.autocast_decrement_nesting():
            depth += 1
        try:
            yield
        finally:
            for _ in range(depth):
                torch.autocast_increment_nesting()


def _fake_copy(model: nn.Module, counter: Trace) -> nn.Module:
    counter.label = "weights"
    memo = {id(x): as_parameter(counter.fake(x, has_values=False), x.requires_grad) for x in model.parameters()}
    counter.label = "buffers"
    attributes = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)]
    memo |= {id(x): counter.constant(x) for x in (*model.buffers(), *attributes) if id(x) not in memo}
    return copy.deepcopy(model, memo)


def _with_lora(model: nn.Module, training: Training) -> nn.Module:
    """A copy on the meta device, with PEFT's adapters, if any are planned."""
    if training.lora_rank is None:
        return model
    try:
        import peft
    except ImportError as error:
        raise UnsupportedError("Planned adapters are traced as PEFT runs them.\nRun `pip install peft`.") from error

    memo: dict[int, Tensor] = {id(x): x for x in model.buffers()}
    memo |= {id(x): nn.Parameter(torch.empty_like(x, device="meta"), False) for x in model.parameters()}
    is_transposed = not isinstance(model.get_submodule(training.lora_layers[0]), nn.Linear)
    config = peft.LoraConfig(
        r=training.lora_rank, target_modules=list(training.lora_layers), fan_in_fan_out=is_transposed
    )
    with torch.device("meta"):
        adapted: nn.Module = peft.get_peft_model(copy.deepcopy(model, memo), config)
    return adapted


def _fake_batch(value: Any, counter: Trace) -> Any:
    @functools.cache  # Labels are often the ids themselves.
    def fake(x: Tensor) -> Tensor:
        return counter.fake(x, has_values=True).requires_grad_(x.requires_grad)

    def convert(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: convert(each) for name, each in part.items()}
        if type(part) in (list, tuple):
            return type(part)(map(convert, part))
        return fake(part) if isinstance(part, Tensor) else copy.deepcopy(part)

    return convert(value)


def _loss(model: nn.Module, batch: Any, training: Training) -> Tensor:
    args = batch if isinstance(batch, tuple | list) else (batch,)
    output = model(**batch) if isinstance(batch, Mapping) else model(*args)
    if training.loss is not None:
        loss: object = training.loss(output)
    elif isinstance(output, Tensor):
        loss = output.sum()
    elif isinstance(output, tuple):
        loss = output[0]
    else:
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise InputError(
            f"{type(model).__name__} gave no scalar loss with a gradient for this batch.\n"
            "Add labels to the batch, or pass loss=, a function from the model's output to a scalar."
        )
    return loss


def _train(
    model: nn.Module,
    batch: Any,
    training: Training,
    autocast: torch.dtype | None,
    gpu: backends.Gpu | None,
    counter: Trace,
) -> dict[Allocation, str]:
    """Returns the allocations whose part shows only once they are in place."""
    parts: dict[Allocation, str] = {}

    def mark(part: str, tensors: Any) -> None:
        parts.update({x.allocation: part for x in tensors if isinstance(x, Fake)})

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    mark("moving average", average := [torch.empty_like(parameter) for parameter in trained if training.ema])
    optimizer = _optimizer(model, trained, training.optimizer, is_gpu=gpu is not None)
    for batches in (1, 1 + training.accumulation):
        for _ in range(batches):
            with contextlib.nullcontext() if gpu is None else CudaChoices(gpu):
                counter.label = _FORWARD
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = _loss(model, batch, training)
                counter.label = _BACKWARD
                backward(loss)
        mark("gradients", (parameter.grad for parameter in trained))
        counter.label, counter.unknown_number = _STEP, 1.0  # Adafactor reads norms, which decide no size.
        optimizer.step()
        counter.unknown_number = None
        mark("optimizer state", (x for state in state_of(optimizer).values() for x in state))
        optimizer.zero_grad()
    del average
    return parts


def _optimizer(model: nn.Module, trained: list[nn.Parameter], name: str, is_gpu: bool) -> torch.optim.Optimizer:
    if name not in _TORCH_OPTIMIZERS:
        weights = zip(model.parameters(), read_weights(model, None), strict=True)
        return _StateOnly({x: OPTIMIZERS[name](weight) for x, weight in weights if x.requires_grad})
    kind, options = _TORCH_OPTIMIZERS[name]
    optimizer: torch.optim.Optimizer = getattr(torch.optim, kind)(trained, lr=1e-3, **{"foreach": is_gpu, **options})
    return optimizer


class _StateOnly(torch.optim.Optimizer):
    """As bitsandbytes' optimizers are on a GPU, where one kernel updates a weight and its state in place."""

    def __init__(self, sizes: dict[nn.Parameter, int]) -> None:
        super().__init__(list(sizes), {})
        self._sizes = sizes

    def step(self) -> None:  # type: ignore[override]
        for parameter, size in self._sizes.items():
            if parameter.grad is not None and not self.state[parameter]:
                self.state[parameter]["state"] = parameter.new_empty(size, dtype=torch.uint8)


def _part(allocation: Allocation, vocabulary: int | None) -> str:
    if allocation.label in _PARTS:
        return allocation.label
    if allocation.label == _STEP:
        return "optimizer temporaries"
    return "logits" if len(allocation.shape) > 1 and allocation.shape[-1] == vocabulary else "activations"
