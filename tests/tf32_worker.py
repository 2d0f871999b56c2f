"""The doctor after a statement that allows TF32, in a process of its own. Further arguments go to the doctor."""

import json
import operator
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from safeops.diagnostics import _doctor
from tests.support import DEVICE, command
from tools import simcuda

HAS_TF32 = DEVICE.type == "cuda" and not simcuda.is_active() and torch.cuda.get_device_capability() >= (8, 0)
LEVELS = [f"{level}fp32_precision" for level in ("", "cuda.matmul.", "mkldnn.matmul.", "cudnn.conv.")]


def read(name):
    try:
        return operator.attrgetter(name)(torch.backends) if name else torch.get_float32_matmul_precision()
    except (AssertionError, AttributeError, RuntimeError):  # This torch lacks it, or its two APIs disagree.
        return None


def settings():
    return [read(name) for name in (*LEVELS, "", "cuda.matmul.allow_tf32", "cudnn.allow_tf32")]


class Matmuls(TorchDispatchMode):
    """Rounds their factors to 10 bits: as TF32 does, on a device that lacks it, or always, as a fault."""

    def __init__(self, is_faulty=False):
        super().__init__()
        self.is_faulty, self.with_tf32 = is_faulty, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm") and args[-1].dtype == torch.float32:
            is_allowed = read("cuda.matmul.fp32_precision") == "tf32" or bool(read("cuda.matmul.allow_tf32"))
            self.with_tf32 += is_allowed
            if self.is_faulty or (is_allowed and not HAS_TF32):
                args = (*args[:-2], *((x.contiguous().view(torch.int32) & -8192).view(x.dtype) for x in args[-2:]))
        return op(*args, **(kwargs or {}))


def failures(*options):
    checks = json.loads(command("doctor --json", *options).stdout)["checks"]
    return [check for check in checks if check["status"] == "failed"]


statement, *options = sys.argv[1:]
_doctor._DTYPES = {"float32": torch.float32}
exec(statement)
x, before = torch.randn(256, 256), settings()
with Matmuls():
    assert ((x.to(DEVICE) @ x.to(DEVICE)).cpu() - x.double() @ x.double()).abs().max() > 1e-3, "TF32 is not on"
with Matmuls() as matmuls:
    assert (failed := failures(*options)) == [], failed
assert matmuls.with_tf32 == 0
with Matmuls(is_faulty=True):
    assert any("the result is off" in check["detail"] for check in failures())
assert settings() == before, (settings(), before)
if read("fp32_precision") == "tf32":  # The other levels still inherit from it.
    torch.backends.fp32_precision = "ieee"
    assert set(map(read, LEVELS[:3])) == {"ieee"}
