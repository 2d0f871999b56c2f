#!/usr/bin/env bash
# The CUDA tests and benchmarks, from an uninstalled checkout, offline, on random weights.
#
#     benchmarks/gpu.sh [--smoke] [PART...]
#
# With no part it runs them all, most telling first. Each is planned to take under 8 minutes on an H100.
# --smoke runs a few tests and the smallest sizes, which shows only that each part starts.
# Needs torch, Triton, transformers, Numba, sacrebleu, pytest and hypothesis.
# PYTHON names the interpreter, OUT the folder for logs and figures, and JOBS the number of test processes.
set -uo pipefail
cd "$(dirname "$0")/.."

all_parts=(kernels headline sanitizer models other-tests other-benchmarks)
kernel_tests=(tests/kernels tests/attention tests/test_linear_loss.py tests/gnn)
model_tests=(tests/llama tests/stacks)
on_a_gpu="not hub and not cpu_only and not simulated"

kernels() { run_tests "${kernel_tests[@]}"; }

headline() { run_benchmarks train-half-padded train-fused-loss train-liger "*-host-time*" loss-llama-3 unpad pad "rotary-*" gnn-layer gnn-river-256 "prefix-grpo*" "prefix-dpo*"; }

sanitizer() {
    local status=0 sanitize=(compute-sanitizer --error-exitcode 1 --target-processes all)
    # Inside the blocks that torch caches, an overrun would look like a valid access.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitize[@]}" --tool memcheck \
        "$python" -m pytest -q -m "kernel and not slow and $on_a_gpu" ${smoke:+--first 3} "${kernel_tests[@]}" || status=1
    # This tool is far slower, so it gets each kernel's forward and backward at the smallest size.
    "${sanitize[@]}" --tool racecheck \
        "$python" -m benchmarks --smoke --check unpad pad rotary-both-ways loss-100k loss-bf16 capped-attention "gnn-layer*" || status=1
    return $status
}

models() { run_tests "${model_tests[@]}"; }

other-tests() { run_tests tests "${kernel_tests[@]/#/--ignore=}" "${model_tests[@]/#/--ignore=}"; }

other-benchmarks() {
    run_benchmarks train-unpadded train-lora-budget train-16x853 train-qwen3-moe train-gemma3 train-long-rows decode decode-padded \
        decode-compiled prefix-generate prefix-choices guard-train capped-attention loss-100k loss-500k loss-bf16 \
        "gnn-layer-*" "gnn-shape-*" "gnn-river-64*" "gnn-river-256-*" gnn-traffic gnn-changing
}

run_tests() {
    # Most of the time goes to compiling on the host, so several processes share the GPU well.
    local workers=
    if "$python" -c "import xdist" 2> /dev/null; then workers=--numprocesses=${JOBS:-8}; fi
    "$python" -m pytest -q -m "$on_a_gpu${smoke:+ and not slow}" $workers ${smoke:+--first 3} "$@"
}

run_benchmarks() { "$python" -m benchmarks $smoke --out "$out/$part" "$@"; }

smoke= parts=()
for argument in "$@"; do
    if [ "$argument" = --smoke ]; then
        smoke=--smoke
    elif printf '%s\n' "${all_parts[@]}" | grep -qxF -- "$argument"; then
        parts+=("$argument")
    else
        echo "There is no part '$argument'. Choose from: ${all_parts[*]}." >&2
        exit 2
    fi
done
[ ${#parts[@]} -gt 0 ] || parts=("${all_parts[@]}")

export HF_HUB_OFFLINE=1
export PYTHONPATH=$PWD/src:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}
python=${PYTHON:-python}
out=${OUT:-build/gpu}
"$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. Without one, run pytest and python -m benchmarks.")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)' || exit 1
mkdir -p "$out"

failed=()
for part in "${parts[@]}"; do
    echo "== $part"
    "$part" 2>&1 | tee "$out/$part.log" || failed+=("$part")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "Failed: ${failed[*]}. The logs are in $out." >&2
    exit 1
fi
