"""The peak memory of one step, above what was held before it. On a CPU, in a fresh process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.setting import CUDA, SMOKE


def peak_mib(workload, side, step):
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        return float("nan")
    if SMOKE:
        return _resident_peak_mib(step)
    command = [sys.executable, "-m", "benchmarks.memory", workload, side]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return float(subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()[-1])


def _resident_peak_mib(step):
    def mib(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = mib("VmRSS")
    step()
    return mib("VmHWM") - before


if __name__ == "__main__":
    print(_resident_peak_mib(WORKLOADS[sys.argv[1]][sys.argv[2]]()))
