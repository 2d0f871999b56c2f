"""TRL's head skips unlabelled positions on a GPU. On a CPU it would project the padding and every copy of a prompt."""

import torch

from safeops._hf import trainer
from safeops.llama.call.values import current_causal_head


def install() -> None:
    trainer.skip_unlabelled_in_trl(_is_patched_on_a_cpu)


def _is_patched_on_a_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and current_causal_head() is not None
