import json
import re
import types

import pytest
import torch
import transformers
from torch.torch_version import TorchVersion

from safeops._core import backends
from safeops.diagnostics import _devices, _doctor, _setup
from safeops.llama.families.declared import BY_TYPE
from tests.llama.tiny import tiny_model
from tests.support import DEVICE, GIB, command, run_python
from tests.versions import since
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


@pytest.fixture
def findings(monkeypatch):
    """Runs the command without the kernels' checks, and returns its exit code and its findings."""
    monkeypatch.setattr(_doctor, "_kernel_checks", lambda device: [])

    def run(*options):
        result = command("doctor --json", *options)
        return result.exit_code, json.loads(result.stdout)

    return run


@pytest.mark.parametrize(
    ("build", "driver", "visible", "code", "says"),
    [
        (None, None, None, 0, "is a CPU-only build. Install"),
        (None, (12, 4), "0", 0, "CPU-only build, though this machine has an NVIDIA driver"),
        ("12.8", (12, 8), "", 0, "CUDA_VISIBLE_DEVICES is '', which hides every GPU."),
        ("12.8", (12, 8), "-1", 0, "CUDA_VISIBLE_DEVICES is '-1', which hides every GPU."),
        ("12.8", (12, 8), "4", 1, "CUDA_VISIBLE_DEVICES is '4', which hides every GPU if"),
        ("12.8", None, None, 0, "There is no NVIDIA driver"),
        ("13.0", (12, 4), None, 1, "too old: it serves CUDA up to 12.4, and torch was built for 13.0"),
        ("12.8", (12, 4), None, 1, "torch says: Error 802: system not yet initialized"),
    ],
)
def test_doctor_says_why_there_is_no_gpu(findings, monkeypatch, build, driver, visible, code, says):
    def init():
        raise RuntimeError("Error 802: system not yet initialized")

    monkeypatch.setattr(_devices, "gpus", list)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(_setup, "_driver_version", lambda: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    for options, expected in (((), code), (("--device", "cuda"), 1), (("--device", "cuda", "--model", "absent"), 1)):
        exit_code, found = findings(*options)
        assert exit_code == expected
        assert says in found["checks"][0]["detail"]
        assert ("too old" in found["checks"][0]["detail"]) == ("too old" in says)


@pytest.mark.slow
def test_doctor_explains_this_machine_with_its_gpus_hidden():
    found = json.loads(run_python("-m", "safeops", "doctor", "--json", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0"))
    assert ("hides every GPU" if torch.version.cuda else "CPU-only") in found["checks"][0]["detail"]
    if torch.version.cuda and torch.cuda.is_available():
        assert _setup._driver_version()[0] >= int(torch.version.cuda.partition(".")[0])


def test_doctor_checks_the_device_that_it_is_given(findings):
    for device in ("cpu", str(DEVICE)):
        code, found = findings("--device", device)
        assert (code, list(found["backends"])) == (0, [device])
    code, found = findings("--device", "cuda:99")
    assert (code, found["checks"][0]["name"]) == (1, "torch finds cuda:99")
    assert [command("doctor --device", name).exit_code for name in ("gpu", "meta")] == [2, 2]


@pytest.mark.parametrize(
    ("card", "built", "runs"),
    [
        ("6.1", "sm_75 sm_80 sm_120 compute_120", False),
        ("12.0", "sm_50 sm_86 sm_90", False),
        ("12.0", "sm_86 sm_90 compute_90", True),
        ("8.9", "sm_80 sm_90", True),
        ("8.0", "sm_86", False),
        ("9.0", "sm_90a", True),
        ("10.3", "sm_100a compute_90a", False),
        ("10.3", "sm_100f", True),
        ("6.1", "", True),
        ("gfx90a:sramecc+:xnack-", "gfx90a gfx942", True),
        ("gfx1031", "gfx90a gfx1030", False),
    ],
)
def test_a_build_is_held_against_the_card(monkeypatch, card, built, runs):
    is_amd, gpu = card.startswith("gfx"), torch.device("cuda", 0)
    major, minor = (9, 0) if is_amd else map(int, card.split("."))
    properties = types.SimpleNamespace(name="the card", major=major, minor=minor, gcnArchName=card)
    monkeypatch.setattr(_devices, "gpus", lambda: [gpu])
    monkeypatch.setattr(torch.version, "hip", "6.4" if is_amd else None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    machine = _setup.survey(None)
    assert machine.usable == [gpu] * runs
    assert len(machine.checks) == (not runs)
    assert all(card in check["detail"] and built.split()[0] in check["detail"] for check in machine.checks)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a real or simulated GPU")
def test_a_card_without_kernels_is_one_finding(findings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_35"])
    code, found = findings("--device", "cuda:0", "--model", "absent")
    (failed,) = (check for check in found["checks"] if check["status"] == "failed")
    assert (code, failed["name"], list(found["backends"])) == (1, "torch runs on cuda:0", ["cpu"])
    assert "sm_{}{} ".format(*torch.cuda.get_device_capability()) in failed["detail"]


has_levels = pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")


@pytest.mark.slow
@pytest.mark.parametrize(
    "statement",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        pytest.param("torch.backends.cuda.matmul.fp32_precision = 'tf32'", marks=has_levels),
        pytest.param("torch.backends.fp32_precision = 'tf32'", marks=has_levels),
    ],
)
def test_doctor_tells_tf32_from_a_fault_and_leaves_it_allowed(statement):
    run_python("-m", "tests.tf32_worker", statement, TRITON_INTERPRET="0")


@pytest.mark.slow
def test_doctor_compares_a_model_without_the_tf32_that_a_variable_allows(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    variables = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1", "TRITON_INTERPRET": "0"}
    run_python("-m", "tests.tf32_worker", "", "--model", tmp_path, **variables)


@pytest.fixture
def model_checks(findings):
    """The exit code, and the model's checks."""

    def run(*arguments):
        code, found = findings("--model", *arguments)
        return code, [check for check in found["checks"] if not re.search("cuda:|a GPU", check["name"])]

    return run


@since(4, 53)
def test_doctor_compares_a_saved_model_and_notices_a_lost_window(model_checks, tmp_path, monkeypatch):
    tiny_model("mistral", sliding_window=4096).save_pretrained(tmp_path)
    code, checks = model_checks(tmp_path)
    assert (code, [check["status"] for check in checks]) == (0, ["passed"] * 9)
    assert "whole_stack path on sdpa, since nothing in the call needs" in checks[0]["detail"]
    monkeypatch.setitem(vars(BY_TYPE["mistral"]), "window", lambda attention, named: None)
    code, checks = model_checks(tmp_path)
    assert (code, {check["status"] for check in checks}) == (1, {"failed"})


@since(4, 53)
def test_doctor_does_not_take_half_precisions_choice_of_experts_for_a_fault(model_checks, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    assert model_checks(tmp_path, "--dtype", "bfloat16")[0] == 0


def test_doctor_refuses_a_model_from_its_config_alone(model_checks, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    code, (check,) = model_checks(tmp_path)
    assert (code, check["status"]) == (1, "failed")
    assert "family that the patch serves" in check["detail"]
    transformers.LlamaConfig(hidden_size=2**20, num_hidden_layers=1).save_pretrained(tmp_path)
    assert "smaller model of the same family" in command("doctor --model", tmp_path).output
    assert "Cannot load" in command("doctor --model", tmp_path / "absent").output
    assert command("doctor --dtype bfloat16").exit_code == 2


@pytest.mark.hub
@since(4, 48)
def test_doctor_passes_a_released_model(model_checks):
    code, checks = model_checks("HuggingFaceTB/SmolLM2-135M")
    assert (code, len(checks)) == (0, 9), checks
