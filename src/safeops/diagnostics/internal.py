"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops._core.memory import readable
from safeops.diagnostics._devices import memory as device_memory
from safeops.diagnostics._doctor import examine
from safeops.diagnostics._explanation import explain as explain_out_of_memory
from safeops.diagnostics._job import LORA_RANK
from safeops.diagnostics._models import from_config as model_from_config
from safeops.diagnostics._models import stored_quantization, translation_model
from safeops.diagnostics._precision import full_float32
from safeops.diagnostics._setup import survey as survey_machine

__all__ = [
    "LORA_RANK",
    "device_memory",
    "examine",
    "explain_out_of_memory",
    "full_float32",
    "model_from_config",
    "readable",
    "stored_quantization",
    "survey_machine",
    "translation_model",
]
