"""Every use of a private torch API. tests/test_torch_private.py notices when one of them changes."""

import contextlib
import functools
import gc
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.nn.modules import module as all_modules

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Hooks = tuple[Callable[..., Any], ...]

_CAN_COMPILE = torch.__version__ >= "2.4"
"""Before that, touching the compiler imports it at once, and with it transformers."""


def never_compiled(function: _Function) -> _Function:
    """Run `function`, and all that it calls, as plain Python under `torch.compile`."""
    disable = torch.compiler.disable if _CAN_COMPILE else torch._compile._disable_dynamo
    return cast(_Function, disable(function))


def compile_only_callees(function: _Function) -> _Function:
    """Have `torch.compile` start no graph in `function`, and go on with the functions that it calls."""
    if _CAN_COMPILE:
        torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def leave_size_open(tensor: Tensor) -> None:
    """A compiled graph that takes this 1-D tensor will serve any length."""
    if _CAN_COMPILE:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is in progress."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's body runs below autograd. This lets it record a graph of its own."""
    keys: Any = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def reshape_new(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nothing else holds. A view would lose FSDP's hook at an in-place edit."""
    reshaped: Tensor = torch.ops.aten._unsafe_view(x, shape)
    return reshaped


COMPILED_MODULES = "torch._dynamo"
"""The package of the wrappers that `torch.compile` puts around modules."""


def lazy_copy(x: Tensor) -> Tensor:
    """A copy whose memory is taken only once either tensor is written, where torch can do that."""
    can_wait = type(x) is Tensor and x.is_cpu and hasattr(torch, "_lazy_clone") and not is_transformed()
    return torch._lazy_clone(x) if can_wait else x.clone()


def is_whole_backward() -> bool:
    """In a backward: whether it goes to every leaf, and so was not asked for the gradients of particular tensors."""
    return bool(torch.autograd._is_checkpoint_valid())


def needs_plain_operators(q: Tensor) -> bool:
    """Whether SDPA's fused kernels would fail the transform in progress. A GPU's serve vmap and one backward."""
    return not q.is_cuda or _gradient_levels() > 1 or torch.autograd.forward_ad._current_level >= 0


def _gradient_levels() -> int:
    """How many transforms in progress take a gradient. torch 2.1 shows only the innermost."""
    if (level := torch._C._functorch.peek_interpreter_stack()) is None:
        return 0
    is_gradient = level.key() == torch._C._functorch.TransformType.Grad
    with temporarily_pop_interpreter_stack():
        return is_gradient + _gradient_levels()


def plain_sdpa(*args: Any, **options: Any) -> Tensor:
    """SDPA from ordinary operators, which every transform can follow."""
    if args[3] is not None and args[3].dtype == torch.bool:
        args = (*args[:3], torch.where(args[3], 0.0, -torch.inf).to(args[0].dtype), *args[4:])
    out: Tensor = torch._scaled_dot_product_attention_math(*args, **options)[0]
    return out


def flash_varlen(*inputs: Any, scale: float | None, window: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """`varlen_attn`'s kernel and its log-sum-exp, without the Python operators around it, which cost the host more."""
    left, right = window
    out, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward.default(
        *inputs, 0.0, window == (-1, 0), False, scale=scale, window_size_left=left, window_size_right=right
    )
    return out, log_sum_exp


def has_onednn_linear() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out


def onednn_pack(weight: Tensor) -> Tensor:
    """A copy in the layout that `onednn_linear` would otherwise make at every call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    return packed


def with_children(module: nn.Module, replaced: Mapping[str, nn.Module | None]) -> Any:
    """A new module that shares this one's tensors and hooks, and has some other submodules."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules={**module._modules, **replaced}, _buffers=dict(module._buffers))
    return twin


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Several times faster than `named_children`, for walks that are made at every call."""
    return module._modules


def child(module: nn.Module, name: str) -> Any:
    """A submodule or None, without the forwarding that wrappers do."""
    return module._modules.get(name)


def forward_pre_hooks(module: nn.Module) -> _Hooks:
    return tuple(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> _Hooks:
    return tuple(module._forward_hooks.values())


def hooks(module: nn.Module | None) -> tuple[_Hooks, _Hooks]:
    """The forward pre-hooks, and all the other hooks, of a module or, given None, of all modules."""
    owner, prefix = (vars(all_modules), "_global") if module is None else (vars(module), "")
    before, after = owner[f"{prefix}_forward_pre_hooks"], owner[f"{prefix}_forward_hooks"]
    backward_before, backward = owner[f"{prefix}_backward_pre_hooks"], owner[f"{prefix}_backward_hooks"]
    return tuple(before.values()), (*after.values(), *backward_before.values(), *backward.values())


HOOK_TABLES = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
"""The attributes in which a module keeps the hooks of its forward."""


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def hooks_with_arguments(module: nn.Module | None) -> _Hooks:
    """The hooks that can replace a module's arguments, or read those that are passed by keyword."""
    if module is None:
        return tuple(all_modules._global_forward_pre_hooks.values())
    if not (module._forward_pre_hooks or module._forward_hooks_with_kwargs):
        return ()
    after = module._forward_hooks
    return (*module._forward_pre_hooks.values(), *(after[key] for key in module._forward_hooks_with_kwargs))


def remove_hooks(module: nn.Module, *functions: Callable[..., Any]) -> None:
    """Remove plain forward hooks and pre-hooks whose handles were not kept."""
    for registered in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in registered.items() if any(hook is function for function in functions)]:
            del registered[key]


class TensorWatch:
    """Recognises a tensor, unless it has been edited in place since, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._reference, self._edits = weakref.ref(tensor), self._count_edits(tensor)

    @staticmethod
    def _count_edits(tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def is_unchanged(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and self._reference() is tensor and self._count_edits(tensor) == self._edits


def ask_before_inductor(may_compile: Callable[[], bool]) -> None:
    """From now on, a graph for which `may_compile()` is false runs on torch's ordinary operators.

    Dynamo still traces it. Without that, what the functions of `cond` or `flex_attention` capture gets no gradient.
    """
    backend: Any = torch._TorchCompileInductorWrapper
    stock = backend.__call__

    def call(self: object, graph: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(self, graph, *args, **kwargs) if may_compile() else graph.forward

    backend.__call__ = call


is_tracing: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
"""Whether Dynamo is tracing the caller. Unlike a function of ours, it is never compiled by itself."""


def skip_frames(function: _Function) -> _Function:
    """`compile_only_callees`, on an old torch too."""
    if not _CAN_COMPILE:
        cast(Any, torch._C)._dynamo.eval_frame.skip_code(function.__code__)
    return compile_only_callees(function)


def traces_outermost_graph() -> bool:
    """While Dynamo traces: whether that is for `torch.compile`, and outside any higher-order operator."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not tracer.export and tracer.output.current_tracer.parent is None


if _CAN_COMPILE:
    traces_outermost_graph = torch.compiler.assume_constant_result(traces_outermost_graph)


def functions_without_kernels() -> dict[str, tuple[Any, str]]:
    """Where each is looked up at every call, however the user imported it. Only those that this torch has."""
    places = {"unravel_index": (torch.functional, "_unravel_index"), "jagged": (torch, "_nested_view_from_jagged")}
    return {name: place for name, place in places.items() if hasattr(*place)}


def runs_on_values() -> bool:
    """False where a mode or a transform has yet to see this call, so that its tensors may have no values."""
    return not (torch._C._len_torch_dispatch_stack() or is_transformed())


def builtin_backward() -> str:
    """The name of the backward formula that this thread is running, if it is one of torch's own."""
    node = torch._C._current_autograd_node()
    return "" if node is None or isinstance(node, torch.autograd.function.BackwardCFunction) else node.name()


def without_torch_function() -> contextlib.AbstractContextManager[None]:
    """Inside, no subclass or mode sees a call through `__torch_function__`."""
    return torch._C.DisableTorchFunction()


class Overload:
    """One overload of an aten operator, at the last stop before its CPU or CUDA kernel.

    That stop is the dispatch key BackendSelect, which every thread passes, after autocast, autograd, `torch.func`
    and tensor subclasses have had their turn. An operator with no kernel of its own is met before autograd, where
    torch would take it apart.
    """

    def __init__(self, op: Any) -> None:
        self._op = op
        self._is_composite = self._has_kernel("CompositeImplicitAutograd")
        self.parameters: list[str] = [each.name for each in op._schema.arguments]
        self.written: list[str] = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]

    @classmethod
    def all_of(cls, name: str) -> list["Overload"]:
        """Those with a CPU or CUDA kernel, or else the default one and the composite. None, if torch lacks it."""
        packet = getattr(torch.ops.aten, name, None)
        ops = [] if packet is None else [getattr(packet, each) for each in packet.overloads()]
        known = [cls(op) for op in ops if torch._C._dispatch_has_kernel(op.name())]
        with_kernels = [each for each in known if each._has_kernel("CPU") or each._has_kernel("CUDA")]
        return with_kernels or [each for each in known if each._is_composite or not each._op._schema.overload_name]

    def _has_kernel(self, key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(self._op.name(), key)

    def has_plain_arguments(self) -> bool:
        return not self._is_composite or runs_on_values()

    def register(self, library: torch.library.Library, kernel: Callable[..., Any]) -> None:
        """Have torch call `kernel(keys, *args, **kwargs)`, which goes on with `proceed`."""
        for key in ("BackendSelect", *(("AutogradCPU", "AutogradCUDA") if self._is_composite else ())):
            if _PASSES_KEYS:
                library.impl(self._op, kernel, key, with_keyset=True)
            else:
                library.impl(self._op, functools.partial(kernel, None), key)

    def proceed(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """The rest of the call. Run it under `without_torch_function`: those handlers have seen it already."""
        key: Any = torch._C.DispatchKey
        if self._is_composite:
            if torch._C._dispatch_tls_is_dispatch_key_included(key.PythonDispatcher):  # The compiler's own formula.
                return functools.partial(self._op.decompose, *args, **kwargs)
            return functools.partial(self._op._op_dk, key.CompositeImplicitAutograd, *args, **kwargs)
        if keys is not None:
            return functools.partial(self._op._handle.redispatch_boxed, keys & _BACKENDS, *args, **kwargs)
        keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors_in((*args, *kwargs.values()))))
        # The thread's own keys send a fake tensor to the meta kernel.
        keys = (keys | torch._C._dispatch_tls_local_include_set()) - torch._C.DispatchKeySet(key.PythonDispatcher)
        backend = torch._ops.resolve_key(self._op, (keys & _BACKENDS).highestPriorityTypeId())
        return functools.partial(self._op._op_dk, backend, *args, **kwargs)


_PASSES_KEYS = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
_BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


MODULE_CALL = nn.Module._call_impl.__code__
"""The code that runs a module's hooks and `forward`. Its frame has the module as `self`."""


_CAN_READ_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")


def saved_by(node: Any) -> list[Tensor]:
    """What a node of a graph holds. Unpacking it the usual way would run a checkpoint's forward again."""
    found: list[Any] = []
    kind: Any = type(node)
    for name in _saved_names(kind) if _CAN_READ_SAVED else ():
        with contextlib.suppress(RuntimeError):  # A backward has freed it.
            saved = getattr(node, name)
            found += saved if isinstance(saved, tuple | list) else [saved]
    return tensors_in(each.data for each in found if each is not None)


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def sequence_number(node: Any) -> int:
    """It rises with each node that a thread makes."""
    return int(node._sequence_nr())


def plain_tensor(tensor: Tensor) -> Tensor | None:
    """The tensor itself or a DTensor's shard, if that has one dense storage."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local if torch._C._has_storage(local) and not has_own_dispatch(local) else None


def storage_key(tensor: Tensor) -> int:
    """The same for a tensor and its views, on the meta device too."""
    return int(tensor.untyped_storage()._cdata)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether it is a subclass that runs its operators itself, as a DTensor or a fake tensor does."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def tensors_in(arguments: Iterable[object]) -> list[Tensor]:
    """The tensors among an operator's arguments, and in its lists."""
    # Dynamo in torch 2.4 cannot trace `list | tuple`.
    parts = (part for each in arguments for part in (each if isinstance(each, (list, tuple)) else (each,)))
    return [part for part in parts if isinstance(part, Tensor)]


@functools.cache
def protect_tensors_from_collection() -> None:
    """On torch 2.1, make a garbage collection inside a Python kernel collect nothing.

    There torch hides which Python object a tensor has. It would free one that autograd still holds, and use it later.
    """
    if torch.__version__ >= "2.2":
        return
    with torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        view = base[:]

    def pause(phase: str, info: object) -> None:
        with without_torch_function():
            if view._base is not base:  # Only inside such a kernel.
                (gc.freeze if phase == "start" else gc.unfreeze)()

    gc.callbacks.append(pause)


def unregister(library: torch.library.Library) -> None:
    """Take its kernels away. An older torch does so when the last reference to it goes."""
    if hasattr(library, "_destroy"):
        library._destroy()
