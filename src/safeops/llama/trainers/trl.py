"""How the patch enters a trainer of TRL. It acts only for one whose model is patched."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from safeops._hf import installer
from safeops._hf.installer import Function
from safeops.llama._state import Patch, logger, mark_of


class Policy(NamedTuple):
    """A trainer, and the parts of its model."""

    trainer: Any
    head: nn.Module
    base: nn.Module
    patch: Patch


def policy_of(trainer: Any) -> Policy | None:
    """None unless the trainer has its model by now, and that is patched."""
    model = getattr(trainer, "model", None)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    marked = {mark.role: (module, mark.patch) for module in modules if (mark := mark_of(module))}
    if not {"causal_lm", "base"} <= marked.keys():
        return None
    return Policy(trainer, marked["causal_lm"][0], *marked["base"])


def assist(
    name: str, method: str, helper: str, around: Function, after: Callable[[Policy], None] | None = None
) -> None:
    """While `method` of the trainer `name` runs, its module's `helper` is `around(policy, stock helper, ...)`.

    TRL imports its helpers by name, and does not hand them the trainer.
    """
    running: ContextVar[Any] = ContextVar(f"safeops_{name}_{method}", default=None)

    def in_method(module: ModuleType, stock: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = running.set(trainer)
        try:
            result = stock(trainer, *args, **kwargs)
        finally:
            running.reset(token)
        is_expected = helper in vars(module)
        if (after is not None or not is_expected) and (policy := policy_of(trainer)):
            if after is not None and is_expected:
                after(policy)
            else:
                policy.patch.report.warn_once(helper, _unassisted(name, helper))
        return result

    def in_helper(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        policy = policy_of(running.get())
        return stock(*args, **kwargs) if policy is None else around(policy, stock, *args, **kwargs)

    def install(module: ModuleType) -> None:
        if method not in getattr(cls := getattr(module, name, None), "__dict__", ()):
            logger.warning(_unassisted(name, method))
            return
        installer.wrap(cls, method, functools.partial(in_method, module))
        installer.wrap(module, helper, in_helper)

    installer.when_imported(f"trl.trainer.{name.removesuffix('Trainer').lower()}_trainer", install, method)


def _unassisted(name: str, missing: str) -> str:
    return f"This release of TRL has no {missing} where safeops expects one, so its {name} saves less work."
