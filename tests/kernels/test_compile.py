import json

import pytest

from tests.support import run_python


@pytest.mark.cpu_only
@pytest.mark.usefixtures("launches")
def test_kernels_compile_for_gpus_without_spills_and_with_128_bit_loads():
    report = json.loads(run_python("-m", "tests.kernels.compile_ahead", TRITON_INTERPRET="0"))
    assert {name.split()[-1] for name in report} == {"sm_80", "sm_90", "gfx942"}
    assert [name for name, result in report.items() if result["spilled"]] == []
    assert [name for name, result in report.items() if not result["wide_loads"] and "odd" not in name] == []
