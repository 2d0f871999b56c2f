"""The LLaMA patch: masks and ids checked, padding removed once, attention on the fastest back end."""

from safeops.llama import _pickles_0_2
from safeops.llama._patch import patch_flash_attn, patch_info, unpatch
from safeops.llama._record import PatchInfo

_pickles_0_2.register_old_names()

__all__ = ["PatchInfo", "patch_flash_attn", "patch_info", "unpatch"]
