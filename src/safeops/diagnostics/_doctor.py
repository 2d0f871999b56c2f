"""What `safeops doctor` finds out about this machine."""

import functools
import importlib.metadata
import itertools
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

import safeops
from safeops._core import backends, checks
from safeops._core.backends import Backend
from safeops.attention import varlen_attention
from safeops.attention.internal import Request, choose_backend
from safeops.diagnostics import _devices
from safeops.diagnostics._precision import full_float32
from safeops.diagnostics._setup import Machine
from safeops.gnn import GATv2
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout
from safeops.padding.internal import gather_qkv
from safeops.rope import apply_rotary_pos_emb

_PACKAGES = (
    "torch",
    "transformers",
    "triton",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "accelerate",
    "numba",
    "numpy",
)
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_REAL = np.arange(9) < np.array([[9], [4]])

_Operation = Callable[..., Sequence[Tensor]]


def examine(machine: Machine, model_checks: list[dict[str, str]]) -> dict[str, Any]:
    """The findings, as JSON values. A check's status is "passed", "failed" or "skipped"."""
    gpus, devices, results = machine.gpus, machine.usable or [torch.device("cpu")], list(machine.checks)
    results += [check for device in devices for check in _kernel_checks(device)]
    for pair in itertools.combinations(gpus, 2):
        results.append(
            _attempt("copies between {} and {}".format(*pair), functools.partial(checks.verify_copies, pair))
        )
    memory: dict[str, Any] = {}
    for device in gpus:
        # A GPU that is full or lost cannot even be asked.
        results.append(_attempt(f"memory of {device}", functools.partial(_note_memory, memory, device)))
    results += model_checks
    return {
        "ok": all(check["status"] != "failed" for check in results),
        "versions": _versions(),
        "backends": {str(device): _backends(device) for device in devices},
        "gpus": memory,
        "checks": results,
    }


def _note_memory(memory: dict[str, Any], device: torch.device) -> None:
    memory[str(device)] = asdict(_devices.memory(device))


def _versions() -> dict[str, str | None]:
    versions = {"safeops": safeops.__version__, "python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def _attention_choice(device: torch.device, dtype: torch.dtype) -> tuple[str, dict[str, str]]:
    return choose_backend("auto", Request(device=device, dtype=dtype, head_size=64))


def _kernel_choice(device: torch.device, has_cpu_kernel: bool, *dtypes: torch.dtype) -> tuple[str, dict[str, str]]:
    if backends.use_kernel("auto", device, *dtypes, has_cpu_kernel=has_cpu_kernel):
        return "kernel", {}
    reason = backends.why_no_kernel(device, *dtypes) or "on a CPU, Triton's interpreter is for testing only"
    return "reference", {"kernel": reason}


def _backends(device: torch.device) -> dict[str, dict[str, Any]]:
    choices = {f"attention in {name}": _attention_choice(device, dtype) for name, dtype in _DTYPES.items()}
    choices["padding"] = _kernel_choice(device, False)
    for operation in ("rope", "loss", "gnn"):
        choices[operation] = _kernel_choice(device, operation == "gnn")
        for name, dtype in _DTYPES.items():
            if (choice := _kernel_choice(device, operation == "gnn", dtype)) != choices[operation]:
                choices[f"{operation} in {name}"] = choice
    return {operation: {"backend": name, "passed_over": why} for operation, (name, why) in choices.items()}


def _attempt(name: str, check: Callable[[], None], why_not: str | None = None) -> dict[str, str]:
    if why_not:
        return {"name": name, "status": "skipped", "detail": why_not}
    try:
        check()
    except Exception as error:  # Whatever went wrong is the finding.
        return {"name": name, "status": "failed", "detail": f"{type(error).__name__}: {error}"}
    return {"name": name, "status": "passed", "detail": ""}


def _layout() -> SequenceLayout:
    return SequenceLayout.from_mask(torch.from_numpy(_REAL))


def _rows(backend: Backend, x: Tensor) -> list[Tensor]:
    return [_layout().pad(_layout().unpad(x, backend=backend), backend=backend)]


def _qkv(backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    return gather_qkv(q, k, v, _layout()._rows, _layout()._rows, backend)


def _rotary(backend: Backend, q: Tensor, k: Tensor, angles: Tensor) -> Sequence[Tensor]:
    return apply_rotary_pos_emb(q, k, angles.detach().cos(), angles.detach().sin(), backend=backend)


def _loss(backend: Backend, x: Tensor, weight: Tensor) -> list[Tensor]:
    target = torch.arange(len(x))
    return [linear_cross_entropy(x, weight, target, label_smoothing=0.1, softcap=9.0, backend=backend)]


def _gatv2(backend: Backend, x: Tensor, attn: Tensor, weight: Tensor) -> list[Tensor]:
    with torch.device("meta"):
        layer = GATv2(16, 16, 2, bias=False, backend=backend)
    weights = {"attn": attn / 4, "fc_src.weight": weight / 4, "fc_dst.weight": weight.flip(0) / 4}
    return [torch.func.functional_call(layer, weights, (x, [[1, 2, 3, 0], [0, 0, 1, 3]]))]


def _attention(backend: Any, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [varlen_attention(q, k, v, _layout(), backend="sdpa" if backend == "reference" else "auto")]


def _capped_attention(backend: Backend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> list[Tensor]:
    """On a GPU, "sdpa" runs our own kernel for a soft cap wherever it can."""
    return [varlen_attention(q, k, v, _layout(), softcap=5.0, window=6, sinks=sinks, backend="sdpa")]


_KERNELS: dict[str, tuple[_Operation, list[tuple[int, ...]]]] = {
    "row gather and pad kernel": (_rows, [(2, 9, 80)]),
    "q, k, v gather kernel": (_qkv, [(2, 9, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16)]),
    "rotary kernel": (_rotary, [(9, 4, 16), (9, 2, 16), (9, 16)]),
    "loss kernel": (_loss, [(5, 16), (300, 16)]),
    "GATv2 kernel": (_gatv2, [(3, 4, 16), (1, 2, 16), (32, 16)]),
}


def _why_no_kernel(operation: _Operation, device: torch.device, dtype: torch.dtype) -> str | None:
    computes_on = () if operation in (_rows, _qkv) else (dtype,)  # Those two only copy bits.
    return backends.why_not(device, operation is _gatv2, *computes_on)


def _why_no_attention(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype != torch.float32 and device.type != "cuda":
        return "half precision is checked on GPUs"
    if dtype == torch.bfloat16 and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        return "no attention kernel takes bfloat16 on a GPU before Ampere"
    return None


def _kernel_checks(device: torch.device) -> list[dict[str, str]]:
    results = []
    for (kernel, (operation, shapes)), (name, dtype) in itertools.product(_KERNELS.items(), _DTYPES.items()):
        compare = functools.partial(_compare, operation, shapes, device, dtype)
        results.append(_attempt(f"{kernel} in {name} on {device}", compare, _why_no_kernel(operation, device, dtype)))
    qkv: list[tuple[int, ...]] = [(13, 4, 64), (13, 2, 64), (13, 2, 64)]
    for name, dtype in _DTYPES.items():
        backend, why_not = _attention_choice(device, dtype)[0], _why_no_attention(device, dtype)
        for kind, operation, shapes in ((backend, _attention, qkv), ("soft-capped", _capped_attention, [*qkv, (4,)])):
            compare = functools.partial(_compare, operation, shapes, device, dtype)
            results.append(_attempt(f"{kind} attention in {name} on {device}", compare, why_not))
    return results


@full_float32()
def _compare(operation: _Operation, shapes: list[tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> None:
    """Outputs and gradients on `device`, against the reference in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    results = []
    for backend, *kind in (("kernel", device, dtype), ("reference", "cpu", torch.float64)):
        own = [x.to(*kind, copy=True).requires_grad_() for x in inputs]  # type: ignore[call-overload]
        outputs = operation(backend, *own)
        torch.autograd.backward(outputs, [out.detach() for out in outputs])
        results.append([x.detach().cpu().double() for x in (*outputs, *(x.grad for x in own if x.grad is not None))])
    for actual, expected in zip(*results, strict=True):
        error = float((actual - expected).norm() / expected.norm())
        if not error < _TOLERANCES[dtype]:
            raise ArithmeticError(f"the result is off by {error:.2g} of the reference's")
