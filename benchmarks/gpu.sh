#!/usr/bin/env bash
# The CUDA tests and benchmarks, from an uninstalled checkout, offline, on random weights.
# Needs torch, Triton, transformers, pytest, hypothesis and the dependencies in pyproject.toml.
set -uo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
export PYTHONPATH=src:kernels
python=${PYTHON:-python}
out=${OUT:-build}
mkdir -p "$out"

"$python" -c 'import torch; print(torch.cuda.get_device_name(), "torch", torch.__version__)' || exit 1
status=0
"$python" -m pytest -q tests -m "not hub and not cpu_only" || status=1
"$python" -m benchmarks "train-*" decode unpad pad "rotary-*" guard "loss-*" "gnn-*" --out "$out" || status=1
exit $status
