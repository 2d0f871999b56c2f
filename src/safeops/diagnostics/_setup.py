"""Which GPUs torch can use, and why it finds none or cannot run on one."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass

import torch

from safeops.diagnostics import _devices

_INSTALL = "pytorch.org/get-started/locally has the command"


@dataclass(frozen=True)
class Machine:
    gpus: list[torch.device]
    usable: list[torch.device]
    checks: list[dict[str, str]]
    """Why a GPU is absent or not usable, in the form of the doctor's other checks."""


def survey(wanted: torch.device | None) -> Machine:
    """Of one device, of one type of device, or of all."""
    if wanted is not None and wanted.type == "cpu":
        return Machine([], [], [])
    seen = _devices.gpus()
    gpus = [device for device in seen if wanted is None or wanted.index in (None, device.index)]
    if not gpus:
        reason, is_broken = (f"It sees only {', '.join(map(str, seen))}.", True) if seen else _why_no_gpu()
        status = "failed" if is_broken or wanted is not None else "skipped"
        return Machine([], [], [{"name": f"torch finds {wanted or 'a GPU'}", "status": status, "detail": reason}])
    faults = {device: reason for device in gpus if (reason := _why_no_kernels(device))}
    checks = [{"name": f"torch runs on {device}", "status": "failed", "detail": why} for device, why in faults.items()]
    return Machine(gpus, [device for device in gpus if device not in faults], checks)


def _driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver serves, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    status = driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if status == 0 and version.value else None


def _why_no_gpu() -> tuple[str, bool]:
    """The reasons, and whether they show a broken set-up: a driver that this torch was meant to use, and cannot."""
    built_for, driver = torch.version.cuda, _driver_version()
    if not (built_for or torch.version.hip):
        beside = ", though this machine has an NVIDIA driver" if driver else ""
        return f"torch {torch.__version__} is a CPU-only build{beside}. Install one for your GPU: {_INSTALL}.", False
    reasons, is_hidden = [], False
    for name in ("CUDA_VISIBLE_DEVICES", *(("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES") if not built_for else ())):
        if (value := os.environ.get(name)) is not None:
            hides_all = not value.strip() or value.strip().startswith("-")
            effect = "hides every GPU" if hides_all else "hides every GPU if its first entry names none"
            reasons.append(f"{name} is {value!r}, which {effect}. Unset it, or list GPUs that exist.")
            is_hidden |= hides_all
    if built_for and driver is None:
        reasons.append("There is no NVIDIA driver. Install one, or start the container with --gpus all.")
    elif built_for and driver and driver[0] < int(built_for.partition(".")[0]):  # Minor releases are compatible.
        reasons.append(
            f"The NVIDIA driver is too old: it serves CUDA up to {driver[0]}.{driver[1]}, and torch was built for "
            f"{built_for}. Update the driver, or install a torch for CUDA {driver[0]}: {_INSTALL}."
        )
    try:
        torch.cuda.init()
    except Exception as error:  # Whatever went wrong is the finding.
        reasons.append(f"torch says: {' '.join(str(error).split())}")
    return " ".join(reasons), bool(built_for and driver) and not is_hidden


def _why_no_kernels(device: torch.device) -> str:
    """Empty if this build of torch has code that the GPU can run, or does not say what it has."""
    built = torch.cuda.get_arch_list()
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = card.gcnArchName.partition(":")[0]
        is_served = any(each.partition(":")[0] == name or not re.fullmatch(r"gfx\w+(:.*)?", each) for each in built)
    else:
        name = f"sm_{card.major}{card.minor} (compute capability {card.major}.{card.minor})"
        is_served = any(_runs_on(each, card.major, card.minor) for each in built)
    if is_served or not built:
        return ""
    return (
        f"{card.name} is {name}, and torch {torch.__version__} has kernels only for {', '.join(built)}. "
        f'So it fails with "no kernel image is available". Install a build that lists this GPU: {_INSTALL}.'
    )


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code serves later GPUs of its major version, PTX all later ones, and either with "a" only its own."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if match is None:
        return True  # Nothing is known against it.
    built = int(match[2]), int(match[3])
    if match[4] == "a":
        return built == (major, minor)
    return built <= (major, minor) and (built[0] == major or (match[1] == "compute" and not match[4]))
