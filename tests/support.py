"""What tests of several packages share."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from safeops.cli import main

GIB = 2**30
ROOT = Path(__file__).parent.parent
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def assert_near(actual, expected, tolerance=1e-4, name="", scale=0.0):
    """The largest error is within `tolerance` of the largest expected value, or of `scale` if that is larger."""
    assert actual.shape == expected.shape, name
    if expected.numel():
        actual, expected = actual.detach().double(), expected.detach().double()
        error, size = (actual - expected).abs().max().item(), max(expected.abs().max().item(), scale)
        assert error <= tolerance * size + 1e-7, f"{name}: off by {error:.3g} at a scale of {size:.3g}"


def command(line, *more):
    return CliRunner().invoke(main, [*line.split(), *map(str, more)])


def data_file(name, published):
    """A file of the public test data, which is not part of this repository."""
    if "SAFEOPS_TEST_DATA" not in os.environ:
        pytest.skip(f"needs {name} under SAFEOPS_TEST_DATA; it is published at {published}")
    return Path(os.environ["SAFEOPS_TEST_DATA"], name)


def run_ranks(module, count, folder, *args):
    """Run `module` as gloo ranks on the loopback interface, with the arguments rank, count, store and `args`."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env, store = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}, folder / "store"
    with ThreadPoolExecutor(count) as pool:
        return list(
            pool.map(lambda rank: run_python("-m", module, rank, count, store, *args, timeout=240, **env), range(count))
        )


def join_ranks():
    """In a module that `run_ranks` started: join the others, and return the rank."""
    rank, count = map(int, sys.argv[1:3])
    torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[3]}", rank=rank, world_size=count)
    return rank


def run_python(*args, timeout=600, **env):
    """Run a fresh interpreter on this checkout, and return its standard output."""
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    path = os.pathsep.join([*(str(ROOT / part) for part in (".", "src", "kernels")), *inherited])
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, **env},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


@contextlib.contextmanager
def host_syncs():
    """Collect every operation that would make the host wait for a GPU."""
    seen = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in ("tolist", "cpu", "numpy", "__array__"):
                seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
            if name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2") or (
                by_mask and any(index is not None and index.dtype == torch.bool for index in args[1])
            ):
                seen.append(name)
            return func(*args, **(kwargs or {}))

    with Reads(), Operators():
        yield seen


@contextlib.contextmanager
def allocations():
    """Collect the size in bytes of every new tensor that an operator returns."""
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if not func.is_view:
                parts = out if isinstance(out, tuple | list) else [out]
                sizes.extend(x.numel() * x.element_size() for x in parts if isinstance(x, torch.Tensor))
            return out

    with Sizes():
        yield sizes
