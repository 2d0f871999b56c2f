"""Loading a model for the command line."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import cached_file

from safeops._hf import generation
from safeops.errors import InputError, SafeOpsError
from safeops.evaluation.internal import require_package


def load(
    name: str, *, base_name: str | None, tokenizer_name: str | None, device: str | None, dtype: str, has_media: bool
) -> tuple[Any, Any]:
    """The model and its tokenizer, or for audio and images its processor. `name` may be a PEFT adapter."""
    target = choose_device(device)
    with one_line(f"Cannot load {name!r}"):
        adapter = _adapter_config(name)
    if adapter is None:
        if base_name:
            raise InputError(f"--base-model is for an adapter, and {name!r} is not one. Leave it out.")
        base: Any = name
        model = _model(name, dtype, has_media, f"Cannot load {name!r}")
        tokenizer = _tokenizer(tokenizer_name or name)
    else:
        require_package("peft", f"The adapter {name!r}")
        if not (base := base_name or adapter.get("base_model_name_or_path")):
            raise InputError(f"The adapter {name!r} does not name its base model. Pass it with --base-model.")
        model = _model(base, dtype, has_media, f"Cannot load the base model {base!r}, which --base-model can replace")
        tokenizer = _tokenizer(tokenizer_name or (name if _find(name, "tokenizer_config.json") else base))
        model = _with_adapter(model, name, len(tokenizer))
    if has_media or model.main_input_name != "input_ids":
        with one_line(f"Cannot load the processor of {base!r}"):
            processor = transformers.AutoProcessor.from_pretrained(base, trust_remote_code=False)
        if not hasattr(processor, "tokenizer"):
            raise InputError(f"{base!r} has no processor for audio or images. Pass a model that takes them.")
        processor.tokenizer, tokenizer = tokenizer, processor
    with one_line(f"Cannot move {name!r} to {target}"):
        return model.to(target), tokenizer


@contextlib.contextmanager
def one_line(what: str) -> Iterator[None]:
    try:
        yield
    except SafeOpsError:
        raise
    except Exception as error:  # torch, safetensors, tokenizers and the hub client each have their own types.
        raise InputError(f"{what}: {' '.join(str(error).split())[:300] or type(error).__name__}") from error


def choose_device(name: str | None) -> torch.device:
    """Each rank of a launcher takes its own GPU."""
    if name in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    with one_line(f"The device {name!r} cannot be used"):
        probe = torch.zeros(1, device=name or "cpu")
        probe.item()
    return probe.device


def _find(name: str, file: str) -> str | None:
    """A file of a folder or of a model on the hub."""
    try:
        return cached_file(name, file)
    except (OSError, ValueError):  # If the model itself is missing, loading it says so.
        return None


def _adapter_config(name: str) -> dict[str, Any] | None:
    has_own_weights = any(any(Path(name).glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    path = None if has_own_weights else _find(name, "adapter_config.json")
    return None if path is None else dict(json.loads(Path(path).read_bytes()))


def _model(name: str, dtype: str, has_media: bool, failure: str) -> Any:
    precision = {generation.DTYPE_ARGUMENT: getattr(torch, dtype)}
    with one_line(failure):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = generation.auto_class(config, has_media)
        model, info = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True, **precision)
    # transformers fills a missing weight with random numbers. Sinusoidal position tables are rightly left unsaved.
    computed = {f"{path}.weight" for path, part in model.named_modules() if "Sinusoidal" in type(part).__name__}
    if missing := sorted((dict(model.named_parameters()).keys() - computed) & set(info["missing_keys"])):
        raise InputError(
            f"{name!r} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. "
            "Pass a whole checkpoint of a model that generates text."
        )
    return model


def _tokenizer(name: str) -> Any:
    with one_line(f"Cannot load the tokenizer of {name!r}, which --tokenizer can replace"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # From a folder with no tokenizer files, transformers 5 builds one of little but special tokens.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) < 8:
        raise InputError(f"{name!r} holds no tokenizer. Name the model's own with --tokenizer.")
    return tokenizer


def _with_adapter(model: Any, name: str, num_tokens: int) -> Any:
    import peft

    with one_line(f"Cannot load the adapter {name!r}"), warnings.catch_warnings():
        # Otherwise the base model would be scored under the adapter's name.
        warnings.filterwarnings("error", ".*missing adapter keys")
        saved = peft.load_peft_weights(name, device="cpu")
        # An adapter that was trained with added tokens holds the grown embedding table.
        rows, width = model.get_input_embeddings().weight.shape
        grown = [
            len(weight)
            for weight in saved.values()
            if weight.shape[1:] == (width,) and len(weight) >= num_tokens > rows
        ]
        if grown:
            model.resize_token_embeddings(min(grown))
        return peft.PeftModel.from_pretrained(model, name)
