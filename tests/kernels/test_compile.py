import json

import pytest

from tests.support import run_python


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.usefixtures("launches")
def test_kernels_compile_for_gpus_without_spills_and_with_128_bit_loads():
    report = json.loads(run_python("-m", "tests.kernels.compile_ahead", TRITON_INTERPRET="0"))
    assert {kernel["target"] for kernel in report} == {"sm_75", "sm_80", "sm_90", "gfx942"}
    assert [kernel for kernel in report if kernel["spilled"]] == []
    assert [kernel for kernel in report if kernel["streams_rows"] and not kernel["wide_loads"]] == []
