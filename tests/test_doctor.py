import json

import pytest
import torch
import transformers
from torch.torch_version import TorchVersion

from safeops._core import backends
from tests.support import DEVICE, GIB, command, run_python
from tools import simcuda


@pytest.mark.slow
def test_doctor_as_a_user_runs_it():
    findings = json.loads(run_python("-m", "safeops", "doctor", "--json", TRITON_INTERPRET="0"))
    assert findings["ok"]
    assert findings["versions"]["transformers"] == transformers.__version__
    choice = findings["backends"][str(DEVICE)]["loss"]
    assert choice["backend"] == "kernel" if DEVICE.type == "cuda" else choice["passed_over"]["kernel"]


@pytest.mark.slow
def test_doctor_runs_each_kernel_and_notices_a_wrong_one(launches, monkeypatch):
    result = command("doctor")
    assert result.exit_code == 0, result.output
    assert {"_gather_rows", "_gather_qkv", "_rotate", "_softmax_tile"} <= set(launches)

    from safeops_kernels import _launch

    launch = _launch.launch
    monkeypatch.setattr(
        _launch, "launch", lambda kernel, *a, **k: kernel.fn.__name__ == "_rotate" or launch(kernel, *a, **k)
    )
    result = command("doctor")
    assert result.exit_code == 1
    assert {line.split()[1] for line in result.output.splitlines() if "failed" in line} == {"rotary"}


def statuses():
    return {check["name"]: check for check in json.loads(command("doctor --json").stdout)["checks"]}


@pytest.mark.simulated
def test_doctor_notices_a_kernel_that_is_wrong_only_in_half_precision(monkeypatch):
    from safeops_kernels import _launch

    launch = _launch.launch

    def without_bfloat16_rotation(kernel, programs, device, first, *args, **constants):
        if (kernel.fn.__name__, first.dtype) != ("_rotate", torch.bfloat16):
            launch(kernel, programs, device, first, *args, **constants)

    monkeypatch.setattr(_launch, "launch", without_bfloat16_rotation)
    checks = statuses()
    assert {name: check["status"] for name, check in checks.items() if check["status"] != "passed"} == {
        "rotary kernel in bfloat16 on cuda:0": "failed",
        "rotary kernel in bfloat16 on cuda:1": "failed",
    }
    assert {"GATv2 kernel in float16 on cuda:1", "varlen attention in bfloat16 on cuda:0"} <= checks.keys()


@pytest.mark.simulated
def test_doctor_says_why_it_skips_bfloat16_on_a_t4_with_an_old_triton(monkeypatch):
    monkeypatch.setattr(backends, "_triton_version", lambda: TorchVersion("3.2.0"))
    with simcuda.capability(7, 5):
        result = command("doctor")
    assert result.exit_code == 0, result.output
    for finding in (
        "skipped  rotary kernel in bfloat16 on cuda:0: bfloat16 on a GPU before Ampere needs Triton 3.3",
        "passed   rotary kernel in float16 on cuda:0",
        "passed   row gather and pad kernel in bfloat16 on cuda:0",
        "passed   sdpa attention in float16 on cuda:0",
        "rope in bfloat16       reference",
        "not varlen: it needs an Ampere or newer GPU",
    ):
        assert finding in result.output


@pytest.mark.simulated
@pytest.mark.usefixtures("shared_card")
def test_doctor_reports_a_shared_card_and_a_faulty_link():
    assert "passed   copies between cuda:0 and cuda:1" in command("doctor").output
    with simcuda.faulty_link():
        result = command("doctor")
    assert result.exit_code == 1
    for finding in (
        "cuda:1  simulated GPU: 6.5 GiB of 16.0 GiB free; other processes hold 9.0 GiB (56%)",
        "failed   copies between cuda:0 and cuda:1: SafeOpsError: A test copy from cuda:0 to cuda:1",
    ):
        assert finding in result.output


@pytest.mark.simulated
def test_doctor_reports_a_full_card_and_goes_on():
    with simcuda.memory_limit(GIB), simcuda.memory_held_elsewhere(GIB, device=0):
        checks = statuses()
    assert "out of memory" in checks["loss kernel in float32 on cuda:0"]["detail"]
    assert checks["loss kernel in float32 on cuda:1"]["status"] == "passed"
