"""`safeops doctor --model`: the patch against stock transformers, on the user's own weights."""

import copy
from typing import Any

import torch
import transformers

from safeops._core.calls import transformers_version
from safeops.cli._load import choose_device, one_line
from safeops.diagnostics.internal import device_memory, full_float32, readable
from safeops.errors import InputError, InsufficientMemoryError, UnsupportedError
from safeops.llama import patch_flash_attn, unpatch
from safeops.llama.internal import LENGTHS, Comparison, compare_with_rows_alone

_WINDOW = max(LENGTHS) // 3
# Of each result's norm. Rounding grows with depth, and half precision has little room for it.
_TOLERANCES = {"float32": 2e-3, "float16": 3e-2, "bfloat16": 2e-1}


def check_model(name: str, device: str | None, dtype: str) -> list[dict[str, str]]:
    """Checks in the form of the doctor's others."""
    target = choose_device(device)
    with one_line(f"Cannot load {name!r}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    text = getattr(config, "text_config", None) or config
    # Before transformers 4.53, Qwen's eager mask would apply a window that is switched off.
    if (getattr(text, "sliding_window", None) or 0) > _WINDOW and getattr(text, "use_sliding_window", True):
        text.sliding_window = _WINDOW  # So that the rows outgrow it. No weight depends on it.
    try:
        cls = _causal_class(config)
        _require_served_and_room(cls, config, target, dtype)  # Before any weights are downloaded.
    except UnsupportedError as error:
        return [{"name": f"the patch serves {name}", "status": "failed", "detail": " ".join(str(error).split())}]
    options = {"dtype" if transformers_version() >= (4, 56) else "torch_dtype": getattr(torch, dtype)}
    options |= {"attn_implementation": "eager"} if transformers_version() >= (4, 36) else {}
    with one_line(f"Cannot load {name!r}"):
        model = cls.from_pretrained(name, config=config, **options).to(target)
    with full_float32():
        return [_as_check(each, _TOLERANCES[dtype]) for each in compare_with_rows_alone(model)]


def _causal_class(config: Any) -> Any:
    """The checkpoint's own class if it generates text, and otherwise its type's causal LM."""
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    if cls is not None and cls.can_generate():
        return cls
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError(f"{config.model_type} is not a causal language model.")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _require_served_and_room(cls: Any, config: Any, device: torch.device, dtype: str) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError("The comparison takes gradients of unquantised weights. Name the original model.")
    with one_line(f"Cannot build a {cls.__name__} from its config"), torch.device("meta"):
        empty = cls(copy.deepcopy(config))
    unpatch(patch_flash_attn(empty))
    needed = sum(parameter.numel() for parameter in empty.parameters()) * torch.finfo(getattr(torch, dtype)).bits // 8
    if needed > (free := device_memory(device).free):
        raise InsufficientMemoryError(
            f"The weights take {readable(needed)} in {dtype}, and {device} has {readable(free)} free. "
            "Pass another --dtype or --device, or name a smaller model of the same family."
        )


def _as_check(found: Comparison, tolerance: float) -> dict[str, str]:
    if found.is_refused:
        return {"name": found.name, "status": "skipped", "detail": found.reason}
    detail = f"off by {found.error:.0e} in {found.worst}; {found.path} path on {found.backend}, since {found.reason}"
    detail += f"; not fused, since {found.why_unfused}" if found.why_unfused else ""
    return {"name": found.name, "status": "passed" if found.error <= tolerance else "failed", "detail": detail}
