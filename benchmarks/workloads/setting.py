"""What the workloads share."""

import os
from pathlib import Path

import pytest
import torch

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
SMOKE = os.environ.get("SAFEOPS_BENCH_SMOKE") == "1"
"""Tiny sizes: shows that the benchmarks run, and measures nothing."""


def data_file(name):
    if "SAFEOPS_TEST_DATA" not in os.environ:
        pytest.skip(f"needs {name} under SAFEOPS_TEST_DATA; see docs/development.md")
    return Path(os.environ["SAFEOPS_TEST_DATA"], name)


def ragged_mask(rows, length, padding):
    """Right padding, with lengths spread evenly from a full row down, so that `padding` is 0 or a half."""
    lengths = torch.linspace(length, 0 if padding else length, rows).round().long()
    if padding:  # An empty row would flatter the patch.
        lengths[-1] += length // 16
        lengths[1] -= length // 16
    return (torch.arange(length) < lengths[:, None]).long().to(DEVICE)
