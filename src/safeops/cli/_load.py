"""Loading a model for the command line."""

import os
from typing import Any

import torch
import transformers

from safeops._core.calls import transformers_version
from safeops.errors import InputError


def load(name: str, tokenizer_name: str | None, device: str | None, dtype: str) -> tuple[Any, Any]:
    """The model and its tokenizer. Each rank of a launcher takes its own GPU."""
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    try:
        target = torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        precision = {"dtype" if transformers_version() >= (4, 56) else "torch_dtype": getattr(torch, dtype)}
        model = kind.from_pretrained(name, trust_remote_code=False, **precision)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name or name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot load {name!r}: {' '.join(str(error).split())[:300]}") from error
    # From a folder with no tokenizer files, transformers 5 builds one of little but special tokens.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 8:
        raise InputError(f"{tokenizer_name or name!r} holds no tokenizer. Name the model's own with --tokenizer.")
    return model.to(target), tokenizer
