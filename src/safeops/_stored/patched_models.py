"""Opens whole pickles of patched models, which name the modules that their release had."""

import importlib
import sys
import types
from typing import Any

import transformers
from torch import nn

from safeops._hf import installer

_PATCH = "safeops.llama"
_MOVED = {
    "_attention": "call.attention",
    "_families": "families.family",
    "_fused_loss": "heads.fused",
    "_inputs": "call.check",
    "_instance_forward": "attach.wrappers",
    "_loss_rule": "heads.rule",
    "_record": "_state",
    "_rotary": "call.rotary",
}
_RENAMED = {"_run": "run_function"}


def _no_hook(*args: object) -> None:
    """Any hook of release 0.2.0. It stays only on a wrapper around the model, where it does nothing."""


class _Stored:
    """Keeps whatever attributes were pickled."""


class _State(_Stored):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs before that of the model, which is the first that sees it whole."""
        vars(self).update(state)
        installer.replace(transformers.PreTrainedModel, "__setstate__", lambda _: _load_and_patch_again)


def _load_and_patch_again(model: Any, state: dict[str, Any]) -> None:
    nn.Module.__setstate__(model, state)
    if "_safeops_hooks" not in state:
        return
    handle = state["_safeops_hooks"][0]
    old = handle.hooks_dict_ref()[handle.id].args[0]
    for module in model.modules():
        vars(module).pop("_safeops_state", None)
        for handle in vars(module).pop("_safeops_hooks", ()):
            handle.remove()
        if isinstance(loss := vars(module).get("_loss_function"), _Stored):
            del module._loss_function
            vars(module).update({} if vars(loss)["own"] is None else {"_loss_function": vars(loss)["own"]})
        if isinstance(vars(module).get("state"), _State):
            del module.state
    importlib.import_module(_PATCH).patch_flash_attn(
        model, backend=old.backend, on_invalid_position=old.positions.on_invalid, fused_loss=old.fused_loss
    )


def register_old_names() -> None:
    hooks = ("before_base", "after_base", "before_embedding", "before_head", "after_head", "before_projection")
    names: dict[str, object] = dict.fromkeys((*hooks, "after_projection", "after_sequence_scores"), _no_hook)
    names |= {"State": _State, "InFlight": _Stored, "CausalLoss": _Stored}
    for name in ("_base_hooks", "_head_hooks", "_fused", "_loss"):
        vars(_new_module(name)).update(names)
    # That release had a module of this name too.
    vars(importlib.import_module(f"{_PATCH}._state")).update(State=_State, InFlight=_Stored)
    for old, new in _MOVED.items():
        moved, module = vars(importlib.import_module(f"{_PATCH}.{new}")), _new_module(old)
        vars(module).update({name: value for name, value in moved.items() if not name.startswith("__")})
        vars(module).update({name: moved[now] for name, now in _RENAMED.items() if now in moved})


def _new_module(name: str) -> types.ModuleType:
    module = sys.modules[f"{_PATCH}.{name}"] = types.ModuleType(f"{_PATCH}.{name}")
    return module
