"""The launcher: starts Python so that it, and every Python that it starts, has the simulated GPUs."""

import argparse
import os
import re
import sys
from pathlib import Path

from tools.simcuda import _build


def _capability(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability such as 7.5")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.simcuda",
        usage="%(prog)s [options] (-m MODULE | -c CODE | SCRIPT) [arguments]",
        description="Run Python with two simulated GPUs.",
    )
    parser.add_argument("--capability", type=_capability, default="9.0", help="compute capability (default: 9.0)")
    parser.add_argument(
        "--kernels", choices=["ptx", "skip"], default="ptx", help="run Triton's PTX (default), or only count launches"
    )
    # Our options come first. The rest is Python's, even where it has the same names.
    arguments, own = sys.argv[1:], 0
    while own < len(arguments) and arguments[own].startswith(("--", "-h")):
        own += 1 if "=" in arguments[own] else 2
    options = parser.parse_args(arguments[:own])

    if reason := _build.why_unavailable():
        sys.exit(f"The GPU simulator cannot run: {reason}.")
    _build.device_library()

    package = Path(__file__).resolve().parent
    path = [str(package / "startup"), str(package.parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    os.environ.update(SIMCUDA_CAPABILITY=options.capability, SIMCUDA_KERNELS=options.kernels, TRITON_INTERPRET="0")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It was meant for real ones.
    os.execv(sys.executable, [sys.executable, *arguments[own:]])


if __name__ == "__main__":
    main()
