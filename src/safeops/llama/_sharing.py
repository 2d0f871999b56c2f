"""When tokens with the same ids and positions before them would not have the same hidden states."""

import functools
import re
from typing import Any

from torch import nn

from safeops._core import torch_private
from safeops._hf import origin
from safeops.llama import _rotary
from safeops.llama._record import Call, Inputs

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def why_not(call: Call, inputs: Inputs) -> str | None:
    """What the call itself rules out."""
    if not call.patch.settings.share_prefixes:
        return "share_prefixes is off"
    if inputs.batch.ids is None or inputs.position_axes is not None:
        return "the input is not plain token ids"
    if _rotary.depends_on_length(call.patch.family, call.module):
        return "the rotary scaling follows each sequence's length"
    return None


def why_not_in_model(call: Call) -> str | None:
    """What the model rules out. This walks all its modules, so it is asked only once sharing would pay."""
    base, family = call.module, call.patch.family
    attentions = (module for module in base.modules() if isinstance(module, family.attention_classes))
    flags = [call.arguments.get("is_causal"), *(getattr(x, "is_causal", None) for x in (base.config, *attentions))]
    if any(flag is not None and not flag for flag in flags):
        return "attention is not causal"
    for table in filter(None, (family.embedding, family.second_embedding)):
        for module in getattr(base, table).modules() if hasattr(base, table) else ():
            if part := origin.unknown_part(module) or _hook_on_values(module):
                return f"the embedding has {part}"
    configs = {}
    for name, module in base.named_modules():
        if module.training:
            if setting := "p" if isinstance(module, _DROPOUTS) and module.p else _random_setting(module):
                return f"{name or 'the model'} has {setting}={getattr(module, setting)}, so each copy would differ"
            config = getattr(vars(module).get("config"), "shared", vars(module).get("config"))
            configs[id(config)] = config
    for config in filter(None, configs.values()):
        if setting := _random_setting(config):
            return f"the config has {setting}={getattr(config, setting)}, so each copy would differ"
    return None


def _hook_on_values(module: nn.Module) -> str | None:
    """Even a known package's hook may add noise, as NEFTune's does."""
    for hook in (hook for hooks in torch_private.hooks(module) for hook in hooks):
        name = origin.name_of(hook)
        is_harmless = origin.comes_from(hook, "safeops", "torch.distributed", "deepspeed")
        if not (is_harmless or name.startswith("make_inputs_require_grad")):
            return f"the hook {name}"
    return None


def _random_setting(owner: Any) -> str | None:
    """A positive rate of dropout or router noise, or an expert's capacity."""
    settings = (name for name, value in vars(owner).items() if type(value) in (float, int) and value > 0)
    return next(filter(_is_random, settings), None)


@functools.cache
def _is_random(name: str) -> bool:
    return (
        not name.startswith("classifier") and re.search("drop(out|_path)|pdrop|jitter|noise|capacity", name) is not None
    )
