"""The modules from other packages that are known to treat all tokens alike, by where their types are defined.

Anything else keeps the padded layout. A prefix is shared only through modules that also draw nothing at random.
"""

import functools
from typing import Any, NamedTuple

from torch import nn

from safeops._core.torch_private import COMPILED_MODULES
from safeops._hf import origin


class Part(NamedTuple):
    is_tokenwise: bool = True
    """Whether it computes each token from that token alone."""
    is_steady: bool = True
    """Whether it is known to give equal tokens equal results, as long as its `rates` are 0."""
    rates: tuple[str, ...] = ()
    """Its attributes that draw at random in training."""
    home: str = ""
    """The module that defines its `forward`."""


_STEADY, _UNSTEADY, _UNKNOWN = Part(), Part(is_steady=False), Part(is_tokenwise=False, is_steady=False)

# Dropout on an adapter's weights is one draw for all tokens, and that on its input is a module of torch's.
_PEFT_METHODS = (
    *("_buffer_dict", "adalora", "adaption_prompt", "beft", "boft", "c3a", "deft", "delora", "fourierft", "frod"),
    *("glora", "gralora", "hira", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "miss", "oft", "osf", "paca"),
    *("peanut", "psoft", "randlora", "road", "shira", "supertuning", "tinylora", "trainable_tokens", "unilora"),
    *("vblora", "vera", "waveft"),
)
_LORA_VARIANTS = ("DoraLinearVariant", "DoraEmbeddingVariant", "BdLoraLinearVariant")
_KERNEL_PACKAGES = ("apex", "kernels", "liger_kernel", "transformer_engine")
_QUANTISERS = ("auto_gptq", "awq", "bitsandbytes", "gptqmodel", "hqq", "optimum", "torchao")
_TORCH_MIXERS = ("batchnorm", "conv", "instancenorm", "pooling", "rnn", "transformer")
_ACTIVATIONS_ALONG_AN_AXIS = ("GLU", "LogSoftmax", "MultiheadAttention", "PReLU", "Softmax", "Softmax2d", "Softmin")

_PARTS = {
    **dict.fromkeys(("torch", "transformers", "accelerate", "deepspeed"), _UNSTEADY),
    **dict.fromkeys(("safeops", *_KERNEL_PACKAGES, *_QUANTISERS), _STEADY),
    **{
        f"torch.nn.modules.{name}": _STEADY for name in ("activation", "container", "linear", "normalization", "sparse")
    },
    **{f"torch.nn.modules.{name}": _UNKNOWN for name in _TORCH_MIXERS},
    **{f"torch.nn.modules.activation.{name}": _UNKNOWN for name in _ACTIVATIONS_ALONG_AN_AXIS},
    "torch.nn.modules.activation.RReLU": _UNSTEADY,
    **{f"torch.nn.modules.normalization.{name}": _UNKNOWN for name in ("GroupNorm", "LocalResponseNorm")},
    "torch.nn.modules.dropout": Part(rates=("p",)),
    "torch.nn.modules.module": _STEADY,  # One with no forward only holds others.
    **dict.fromkeys(("torch.nn.utils", "torch.distributed", COMPILED_MODULES), _STEADY),
    **dict.fromkeys(("transformers.activations", "transformers.integrations"), _STEADY),
    **dict.fromkeys((*(f"peft.tuners.{name}" for name in _PEFT_METHODS), "peft.utils"), _STEADY),
}


@functools.lru_cache(maxsize=1024)
def _declared(cls: Any, forward: Any) -> Part:
    owner = origin.forward_owner(cls)
    names = f"{owner.__module__}.{owner.__qualname__}".split(".")
    found = (_PARTS.get(".".join(names[:length])) for length in range(len(names), 0, -1))
    part = next(filter(None, found), _UNKNOWN) if is_tokenwise(forward) else _UNKNOWN
    return part._replace(home=owner.__module__)


def is_tokenwise(function: Any) -> bool:
    """Whether a function, and all that it wraps, comes from a package that has such parts."""
    return all(package in _PARTS or package == "peft" for package in origin.packages_of(function))


def part_of(module: nn.Module) -> Part:
    cls: Any = type(module)
    attributes = vars(module)
    if "forward" in attributes and not (origin.is_hub_kernel(module) or is_tokenwise(attributes["forward"])):
        return _UNKNOWN
    # A variant replaces a LoRA layer's arithmetic.
    variants = attributes.get("lora_variant")
    if variants and any(type(variant).__name__ not in _LORA_VARIANTS for variant in variants.values()):
        return _UNKNOWN
    return _declared(cls, cls.forward)


def why_unknown(module: nn.Module) -> str | None:
    """What a module has that may rely on the shape (batch, length, ...)."""
    if not part_of(module).is_tokenwise:
        return f"a forward of its own ({type(module).__name__})"
    return origin.unknown_hook(module)


def treats_copies_alike(module: nn.Module) -> bool:
    part = part_of(module)
    if module.training and any(getattr(module, rate) for rate in part.rates):
        return False
    return part.is_steady or (part.is_tokenwise and origin.is_plain_table(module))
