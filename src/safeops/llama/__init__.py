"""The LLaMA patch: masks and ids checked, padding removed once, attention on the fastest back end."""

from safeops._stored import patched_models
from safeops.llama._patch import patch_flash_attn, patch_info, unpatch
from safeops.llama._state import PatchInfo
from safeops.llama._totals import Totals

patched_models.register_old_names()

__all__ = ["PatchInfo", "Totals", "patch_flash_attn", "patch_info", "unpatch"]
