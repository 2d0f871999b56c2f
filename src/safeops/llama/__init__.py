"""The LLaMA patch: masks and ids checked, padding removed once, attention on the fastest back end."""

from safeops.llama._patch import patch_flash_attn, patch_info, unpatch
from safeops.llama._state import PatchInfo

__all__ = ["PatchInfo", "patch_flash_attn", "patch_info", "unpatch"]
