"""What the workloads share."""

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tools import simcuda

CUDA = torch.cuda.is_available()
SIMULATED = simcuda.is_active()
DEVICE = torch.device("cuda" if CUDA else "cpu")
SIZE = os.environ.get("SAFEOPS_BENCH_SIZE", "full")
QUICK, SMOKE = SIZE == "quick", SIZE == "smoke"


@dataclass(frozen=True)
class Workload:
    sides: dict[str, Callable]
    """safeops first. Each builds the step to time, which returns what the sides must agree on."""
    sweep: tuple[str, float] | None = None
    """The axis on which this is a point, and its place."""
    bytes_moved: int | None = None
    """What a step must read and write at the least."""
    is_long: bool = False
    """Whether a step is a whole program. Unless --seconds is given, the faster of two runs counts."""


class NotRun(Exception):
    """A side lacks its package, its data or its device."""


def by_size(full, quick, smoke):
    return {"full": full, "quick": quick, "smoke": smoke}[SIZE]


def peer(module, needs_cuda=False):
    if needs_cuda and not CUDA:
        raise NotRun("needs CUDA")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NotRun(f"{module.partition('.')[0]} does not import") from error


def chunked_loss():
    """torch's own `linear_cross_entropy`, which chunks only if asked, and never under label smoothing."""
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise NotRun("needs torch 2.13")
    return functools.partial(torch.nn.functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def compiled(build, **options):
    """A side under `torch.compile`. `build` is given the wrapper, and the first step runs before any is measured."""
    if SMOKE or QUICK:
        raise NotRun("compiling takes too long at this size")
    step = build(functools.partial(torch.compile, **options))
    step()
    return step


def data_file(name):
    if "SAFEOPS_TEST_DATA" not in os.environ:
        raise NotRun(f"needs {name} under SAFEOPS_TEST_DATA; see docs/contributing/development.md")
    return Path(os.environ["SAFEOPS_TEST_DATA"], name)


def ragged_mask(rows, length, padding):
    """Right padding over this share of the batch. The first row is full, and none is empty."""
    lengths = torch.linspace(length, length * (1 - 2 * padding), rows).round().long()
    if padding > 0.5:
        lengths[1:] = torch.linspace(0.5, 1.5, rows - 1) * length * (rows * (1 - padding) - 1) / (rows - 1)
    elif padding == 0.5:  # An empty row would flatter the patch.
        lengths[-1] += length // 16
        lengths[1] -= length // 16
    return (torch.arange(length) < lengths[:, None]).long().to(DEVICE)
