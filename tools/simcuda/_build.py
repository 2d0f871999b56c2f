"""Compiles the simulator's C and C++, and keeps the results on disk."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "safeops-simcuda")
TORCH_RELEASE = "2.13"
"""The C++ implements interfaces that are private to torch, and change between its releases."""


def _torch_folder() -> Path:
    return Path(str(importlib.metadata.distribution("torch").locate_file("torch")))


def why_unavailable() -> str | None:
    """What keeps the simulator from running here, or None. Does not import torch."""
    if sys.platform != "linux":
        return f"it needs Linux, and this is {sys.platform}"
    if missing := [name for name in ("gcc", "g++") if shutil.which(name) is None]:
        return f"it needs a C and a C++ compiler, and PATH has no {' or '.join(missing)}"
    advice = f"Install torch=={TORCH_RELEASE}.* from PyTorch's CPU index, in an environment of its own"
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return f"torch is not installed. {advice}"
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        return f"it needs a CPU build of torch, and {version} is a GPU build. {advice}"
    if not version.startswith(f"{TORCH_RELEASE}."):
        return f"it is written for torch {TORCH_RELEASE}, and this is {version}. {advice}"
    return None


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def shared_library(source: str, command: Sequence[str], depends_on: str = "") -> Path:
    """The library that `command` makes of `source` on its standard input. It is built once, by one process."""
    import fcntl  # Here, so that a system without it still hears why the simulator cannot run.

    library = CACHE / f"{digest(source, *command, depends_on)}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                partial = library.with_suffix(".partial")
                subprocess.run([*command, "-shared", "-fPIC", "-o", partial], input=source, text=True, check=True)
                partial.replace(library)
    return library


def device_library() -> Path:
    """Everything under native/, as one unit: torch's headers take most of the time."""
    folder, torch = Path(__file__).with_name("native"), _torch_folder()
    source = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
    command = ["g++", "-xc++", "-", "-std=c++20", "-O1", f"-I{folder}", "-isystem", f"{torch}/include"]
    command += [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
    texts = [path.read_text() for path in sorted(folder.iterdir())]
    return shared_library(source, command, digest(importlib.metadata.version("torch"), *texts))
