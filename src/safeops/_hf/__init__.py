"""What the patch knows about transformers: an adapter for each era, and one installer for every process-wide change."""

import transformers

from safeops._core.calls import transformers_version
from safeops._hf import caches, installer, lazy_cache, origin, trainer
from safeops._hf._attention_classes import AttentionClasses
from safeops._hf._era import ATTENTION_NAME, Callbacks, Era
from safeops._hf._mask_method import MaskMethod
from safeops._hf._rotary import call_rotary, equivalent_rope, scaled_from
from safeops.errors import UnsupportedError

VERSION = transformers_version()
ERA = Era() if VERSION >= (4, 53) else MaskMethod() if VERSION >= (4, 48) else AttentionClasses()


def is_supported(oldest: tuple[int, int]) -> bool:
    return oldest <= VERSION


def require_supported(model: str, oldest: tuple[int, int]) -> None:
    if not is_supported(oldest):
        release = ".".join(map(str, oldest))
        raise UnsupportedError(
            f"patch_flash_attn serves {model} from transformers {release}, and this is {transformers.__version__}.\n"
            f'Run pip install "transformers>={release}".'
        )


__all__ = [
    "ATTENTION_NAME",
    "ERA",
    "VERSION",
    "Callbacks",
    "caches",
    "call_rotary",
    "equivalent_rope",
    "installer",
    "is_supported",
    "lazy_cache",
    "origin",
    "require_supported",
    "scaled_from",
    "trainer",
]
