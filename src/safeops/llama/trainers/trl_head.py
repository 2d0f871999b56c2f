"""TRL's head skips unlabelled positions on a GPU. On a CPU it would project the padding and every copy of a prompt."""

import sys
from types import ModuleType

import torch

from safeops._hf import installer
from safeops._hf.installer import Function
from safeops.llama.call.values import current_causal_head

_RELEASE = "1.21."
"""In which this module's `_use_triton` is known to decide that and nothing else."""


def install() -> None:
    installer.when_imported("trl.trainer.utils", _install)


def _install(utils: ModuleType) -> None:
    if sys.modules["trl"].__version__.startswith(_RELEASE):
        installer.wrap(utils, "_use_triton", _skips_unlabelled)


def _skips_unlabelled(stock: Function, device: torch.device) -> bool:
    return stock(device) or (device.type == "cpu" and current_causal_head() is not None)
