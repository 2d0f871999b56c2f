"""Which wrappers a patched model needs in transformers, and when they can go again."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from safeops._core.torch_private import compile_only_callees
from safeops._hf import ERA, installer, origin, trainer
from safeops.llama import (
    _attention,
    _decoding,
    _experts,
    _forward,
    _generate,
    _images,
    _instance_forward,
    _labels,
    _loss_rule,
    _rotary,
)
from safeops.llama._record import MARK, Mark, mark_of

Function = Callable[..., Any]

_LIVE: weakref.WeakSet[Mark] = weakref.WeakSet()


def install(mark: Mark) -> None:
    family, model = mark.patch.family, transformers.PreTrainedModel
    _LIVE.add(mark)
    ERA.install(family.module, family.prefix, _attention.CALLBACKS)
    _rotary.route(family)
    _images.install(family)
    installer.wrap(model, "get_compiled_call", _generate.compiled_call)
    owners = [cls for cls in mark.cls.__mro__ if "forward" in vars(cls) and cls not in (nn.Module, model)]
    for owner in owners:  # A subclass's too, and those that it reaches through super().
        installer.replace(owner, "forward", functools.partial(_wrap_forward, owner))
    installer.replace(owners[0], "__call__", functools.partial(_wrap_call, owners[0]))
    if mark.role == "causal_lm":
        if "loss_function" in vars(model):
            installer.replace(model, "loss_function", _wrap_loss_function)
        if ERA.builds_masks_for_generate and not hasattr(mark.cls, "create_masks_for_generate"):
            installer.replace(owners[-1], "create_masks_for_generate", lambda _: _generate.masks_for_static_cache)
        if family.refills_cache:
            installer.wrap(family.cls("ForCausalLM"), "prepare_inputs_for_generation", _generate.refill_for_each_row)
        installer.replace(owners[0], "__setattr__", functools.partial(_instance_forward.wrap_setattr, owners[0]))
        for name in ERA.decoding_loops:
            installer.wrap(transformers.GenerationMixin, name, _decoding.run_loop)
        _experts.install(family)
        trainer.correct_label_count(_labels.for_trainer)


def forget(mark: Mark) -> None:
    _LIVE.discard(mark)


def restore_if_unused() -> None:
    if not _LIVE:
        installer.restore()


def _wrap_forward(owner: type, stock: Function) -> Function:
    @functools.wraps(stock)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark = getattr(module, MARK, None)
        if mark is None:
            return stock(module, *args, **kwargs)
        return _forward.run(mark, module, stock, owner, args, kwargs)

    return compile_only_callees(forward)


def _wrap_call(owner: Any, stock: Function | None) -> Function:
    """For a `forward` that someone has put on the instance or the class, as Liger and TRL do."""

    @compile_only_callees
    def inherited(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return stock(module, *args, **kwargs) if stock else super(owner, module).__call__(*args, **kwargs)

    @compile_only_callees
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark = getattr(module, MARK, None)
        if mark is None or origin.reaches_our_forward(module):
            return inherited(module, *args, **kwargs)
        return _forward.run(mark, module, inherited, None, args, kwargs)

    call.__name__ = "__call__"  # A bound method is pickled by this name.
    return call


def _wrap_loss_function(stock: Any) -> property:
    def loss_function(model: nn.Module) -> Any:
        function, mark = stock.fget(model), mark_of(model)
        if mark is None or mark.role != "causal_lm" or isinstance(function, _loss_rule.RuledLoss):
            return function
        return _loss_rule.RuledLoss(mark.patch, None if ERA.is_stock_loss(function) else function)

    return property(loss_function, stock.fset)
