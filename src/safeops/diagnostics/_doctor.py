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
from safeops import _backend, _checks
from safeops._backend import Backend
from safeops.attention import _dispatch, varlen_attention
from safeops.attention._request import Request
from safeops.diagnostics import _devices
from safeops.gnn import GATv2
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout
from safeops.padding._rows import gather_qkv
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
_REAL = np.arange(9) < np.array([[9], [4]])

_Operation = Callable[..., Sequence[Tensor]]


def examine() -> dict[str, Any]:
    """The findings, as JSON values. A check's status is "passed", "failed" or "skipped"."""
    gpus = _devices.gpus()
    checks = [check for device in gpus or [torch.device("cpu")] for check in _kernel_checks(device)]
    for pair in itertools.combinations(gpus, 2):
        checks.append(
            _attempt("copies between {} and {}".format(*pair), functools.partial(_checks.verify_copies, pair))
        )
    memory: dict[str, Any] = {}
    for device in gpus:
        # A GPU that is full or lost cannot even be asked.
        checks.append(_attempt(f"memory of {device}", functools.partial(_note_memory, memory, device)))
    return {
        "ok": all(check["status"] != "failed" for check in checks),
        "versions": _versions(),
        "backends": {str(device): _backends(device) for device in gpus or [torch.device("cpu")]},
        "gpus": memory,
        "checks": checks,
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
    return _dispatch.choose("auto", Request(device=device, dtype=dtype, head_size=64))


def _backends(device: torch.device) -> dict[str, dict[str, Any]]:
    choices = {
        f"attention in {name}": _attention_choice(device, getattr(torch, name)) for name in ("bfloat16", "float32")
    }
    reason = _backend.why_no_kernel(device) or "on a CPU, Triton's interpreter is for testing only"
    default = ("kernel", {}) if _backend.kernel_is_default(device) else ("reference", {"kernel": reason})
    choices |= dict.fromkeys(("padding", "rope", "loss"), default)
    choices["gnn"] = ("kernel", {}) if _backend.use_kernel("auto", device, has_cpu_kernel=True) else default
    return {operation: {"backend": name, "passed_over": why} for operation, (name, why) in choices.items()}


def _attempt(name: str, check: Callable[[], None]) -> dict[str, str]:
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


_KERNELS: dict[str, tuple[_Operation, list[tuple[int, ...]]]] = {
    "row gather and pad kernel": (_rows, [(2, 9, 80)]),
    "q, k, v gather kernel": (_qkv, [(2, 9, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16)]),
    "rotary kernel": (_rotary, [(9, 4, 16), (9, 2, 16), (9, 16)]),
    "loss kernel": (_loss, [(5, 16), (300, 16)]),
    "GATv2 kernel": (_gatv2, [(3, 4, 16), (1, 2, 16), (32, 16)]),
}


def _kernel_checks(device: torch.device) -> list[dict[str, str]]:
    checks = []
    for kernel, (operation, shapes) in _KERNELS.items():
        reason = _backend.why_not(device, has_cpu_kernel=operation is _gatv2)
        name, compare = f"{kernel} on {device}", functools.partial(_compare, operation, shapes, device, torch.float32)
        checks.append({"name": name, "status": "skipped", "detail": reason} if reason else _attempt(name, compare))
    shapes = [(13, 4, 64), (13, 2, 64), (13, 2, 64)]
    backend = _attention_choice(device, torch.bfloat16)[0]
    compare = functools.partial(
        _compare, _attention, shapes, device, torch.float32 if backend == "sdpa" else torch.bfloat16
    )
    return [*checks, _attempt(f"{backend} attention on {device}", compare)]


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
        if not error < (1e-4 if dtype == torch.float32 else 2e-2):
            raise ArithmeticError(f"the result is off by {error:.2g} of the reference's")
