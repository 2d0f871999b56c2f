"""Opt-in, because Ray asks cloud metadata addresses about its host as it starts."""

import os
import socket

import pytest

from tests.support import ROOT, run_python


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.skipif("SAFEOPS_TEST_RAY" not in os.environ, reason="set SAFEOPS_TEST_RAY, in a network of loopback alone")
def test_ray_train_with_zero3_patched_in_the_driver_and_in_the_worker():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"Ray is started only where loopback is the one interface, not beside {interfaces}."
    output = run_python(ROOT / "examples" / "ray_zero3.py")
    for where in ("driver", "worker"):
        assert f"Patched in the {where}, on the per_layer path" in output
