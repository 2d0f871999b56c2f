"""Which wrappers a patched model needs in transformers, and when they can go again."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import transformers
from torch import nn

from safeops._core.torch_private import compile_only_callees
from safeops._hf import ERA, installer, origin
from safeops.llama._state import MARK, Mark, mark_of
from safeops.llama.call import attention, decoding, images, rotary
from safeops.llama.call.run import run
from safeops.llama.heads import experts, rule
from safeops.llama.trainers import transformers as transformers_trainer
from safeops.llama.trainers import trl_groups, trl_head, trl_reference

Function = Callable[..., Any]

_LIVE: weakref.WeakSet[Mark] = weakref.WeakSet()
_ORIGINAL = "_safeops_wraps"
"""On the wrapper of an instance's forward: what it stands for. `functools.wraps` copies this to what is built on it."""


def install(mark: Mark) -> None:
    family, model = mark.patch.family, transformers.PreTrainedModel
    _LIVE.add(mark)
    ERA.install(family.module, family.prefix, attention.CALLBACKS)
    rotary.route(family)
    images.install(family)
    installer.wrap(model, "get_compiled_call", decoding.compiled_call)
    owners = [cls for cls in mark.cls.__mro__ if "forward" in vars(cls) and cls not in (nn.Module, model)]
    for owner in owners:  # A subclass's too, and those that it reaches through super().
        installer.replace(owner, "forward", functools.partial(_wrap_forward, owner))
    installer.replace(owners[0], "__call__", functools.partial(_wrap_call, owners[0]))
    if mark.role == "causal_lm":
        if "loss_function" in vars(model):
            installer.replace(model, "loss_function", _wrap_loss_function)
        if ERA.builds_masks_for_generate and not hasattr(mark.cls, "create_masks_for_generate"):
            installer.replace(owners[-1], "create_masks_for_generate", lambda _: decoding.masks_for_static_cache)
        if family.refills_cache:
            installer.wrap(family.cls("ForCausalLM"), "prepare_inputs_for_generation", decoding.refill_for_each_row)
        installer.replace(owners[0], "__setattr__", functools.partial(_wrap_setattr, owners[0]))
        for name in ERA.decoding_loops:
            installer.wrap(transformers.GenerationMixin, name, decoding.run_loop)
        experts.install(family)
        for trainer in (transformers_trainer, trl_groups, trl_head, trl_reference):
            trainer.install()
        mark.patch.head_classes.add(mark.cls)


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
        return run(mark, module, stock, owner, args, kwargs)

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
        return run(mark, module, inherited, None, args, kwargs)

    call.__name__ = "__call__"  # A bound method is pickled by this name.
    return call


def _wrap_loss_function(stock: Any) -> property:
    def loss_function(model: nn.Module) -> Any:
        function, mark = stock.fget(model), mark_of(model)
        if mark is None or mark.role != "causal_lm" or isinstance(function, rule.RuledLoss):
            return function
        return rule.RuledLoss(mark.patch, None if ERA.is_stock_loss(function) else function)

    return property(loss_function, stock.fset)


def _wrap_setattr(owner: Any, stock: Function | None) -> Function:
    def __setattr__(head: nn.Module, name: str, value: Any) -> None:
        stock(head, name, value) if stock else super(owner, head).__setattr__(name, value)
        if name == "forward" and mark_of(head) is not None:
            wrap_instance_forward(head)

    return __setattr__


def wrap_instance_forward(head: nn.Module) -> None:
    """One that is put on a head's instance, as Liger's and TRL's are, hides the class's from a direct `.forward()`."""
    forward: Any = vars(head).get("forward")
    if forward is None or not origin.runs_foreign_code_first(forward):
        return
    # A method stays one, since Accelerate and deepcopy bind its function anew.
    is_method = inspect.ismethod(forward) and forward.__self__ is head
    original = forward.__func__ if is_method else forward
    wrapper = _wrap_method(original) if is_method else functools.partial(run_function, head, original)
    setattr(functools.update_wrapper(wrapper, original), _ORIGINAL, original)
    vars(head)["forward"] = MethodType(wrapper, head) if is_method else wrapper


def unwrap_instance_forward(head: nn.Module) -> None:
    """A wrapper that someone has since built on stays, and hands every call on."""
    forward: Any = vars(head).get("forward")
    if (original := getattr(forward, _ORIGINAL, None)) is not None and original is forward.__wrapped__:
        vars(head)["forward"] = MethodType(original, head) if inspect.ismethod(forward) else original


def _wrap_method(function: Function) -> Function:
    @compile_only_callees
    def forward(head: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark = mark_of(head)
        return function(head, *args, **kwargs) if mark is None else run(mark, head, function, None, args, kwargs)

    return forward


@compile_only_callees
def run_function(head: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _wrap_method(lambda _, /, *args, **kwargs: function(*args, **kwargs))(head, *args, **kwargs)
