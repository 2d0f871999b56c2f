"""A torch operator that a plain call reaches without the dispatcher.

`torch.library.custom_op` costs the host more than the launches that a kernel saves. Only compilers, tracers, modes
and tensor subclasses need to see the operator, so other calls go straight to its function and its backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from safeops_kernels import _torch_private

Function = Callable[..., Any]


class Operator:
    """Takes `custom_op`'s arguments and has its methods. It is called by position."""

    def __init__(self, name: str, function: Function, **options: Any) -> None:
        self.registered = torch.library.custom_op(name, function, **options)
        self.register_fake = self.registered.register_fake
        self._function = function
        self._with_backward: Function = self.registered  # Which raises in the backward, until one is registered.

    def register_autograd(self, backward: Function, *, setup_context: Function) -> None:
        self.registered.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._function(*args)
            setup_context(ctx, args, output)
            return output

        def gradients(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            # Here a list of tensors is one argument, with no gradient.
            return tuple(None if isinstance(grad, list) else grad for grad in backward(ctx, *grads))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        subclass: Any = type(self._function.__name__, (torch.autograd.Function,), methods)
        self._with_backward = subclass.apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or _torch_private.is_intercepted():
            return self.registered(*args)
        needs_grad = False
        for x in args:
            if isinstance(x, Tensor):
                if type(x) not in (Tensor, nn.Parameter) or x.is_meta or not _torch_private.has_storage(x):
                    return self.registered(*args)
                needs_grad |= x.requires_grad
        return (self._with_backward if needs_grad and torch.is_grad_enabled() else self._function)(*args)


def operator(name: str, *, mutates_args: tuple[str, ...] = ()) -> Callable[[Function], Operator]:
    return lambda function: Operator(name, function, mutates_args=mutates_args)
