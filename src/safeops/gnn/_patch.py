"""Putting the kernels into the PyG and DGL layers of a model that exists.

A layer's class is changed to a subclass that puts our `forward` first. The object stays, and with it its parameters,
its hooks and every reference to it.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from safeops.errors import InputError
from safeops.gnn import _dgl_forward

_Model = TypeVar("_Model", bound=nn.Module)


class _Kind(NamedTuple):
    theirs: type
    ours: type
    obstacle: Callable[[Any], str | None]


def _kinds() -> Iterator[_Kind]:
    """Of the libraries that the program has imported: it can have no layer of another."""
    if "torch_geometric.nn" in sys.modules:
        from safeops.gnn import _pyg_layer, pyg

        for ours in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv):
            yield _Kind(ours._original, ours, functools.partial(_pyg_layer.lasting_obstacle, original=ours._original))
    if dgl := sys.modules.get("dgl.nn.pytorch"):
        yield _Kind(dgl.GATConv, _dgl_forward.GATForward, _dgl_forward.obstacle)
        yield _Kind(dgl.GATv2Conv, _dgl_forward.GATv2Forward, _dgl_forward.obstacle)


class _Patched:
    _unpatched: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """No module holds this class under its name, so a pickle names the one that it was made from."""
        return _new_patched, (self._unpatched,), *super().__reduce_ex__(2)[2:]


def _new_patched(unpatched: type) -> Any:
    """Stored models name this function."""
    return object.__new__(_patched_class(unpatched))


@functools.cache
def _patched_class(unpatched: type) -> type:
    ours = next(kind.ours for kind in _kinds() if issubclass(unpatched, kind.theirs))
    # PyG's own class is among the bases of ours already.
    bases = (_Patched, ours) if issubclass(ours, unpatched) else (_Patched, ours, unpatched)
    return type(unpatched.__name__, bases, {"_unpatched": unpatched, "__module__": __name__})


def _why_not(layer: Any, kind: _Kind) -> str | None:
    if "forward" in vars(layer) or type(layer).forward is not kind.theirs.forward:  # type: ignore[attr-defined]
        return "forward is overridden"
    added = set(dir(kind.ours)) - set(dir(kind.theirs))
    if hidden := sorted(name for name in added if not name.startswith("__") and name in dir(layer)):
        return f"our {hidden[0]} would hide its own"
    return kind.obstacle(layer)


def _patch_layer(layer: Any, kind: _Kind) -> str | None:
    """Why it is left as it is, or None."""
    if isinstance(layer, kind.ours):
        return None
    if not (reason := _why_not(layer, kind)):
        layer.__class__ = _patched_class(layer.__class__)
    return reason


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")


def patch(model: _Model) -> _Model:
    """Run a model's graph attention layers on our kernels, in place, and return it.

    Those are PyG's `GATConv`, `GATv2Conv` and `TransformerConv`, and DGL's `GATConv` and `GATv2Conv`. Parameters keep
    their identity and their names. A layer that computes something else, as a subclass with its own `message` does,
    is left as it is and named in a warning.
    """
    _require_module(model)
    kinds, left, found = list(_kinds()), [], False
    for name, layer in model.named_modules():
        found |= isinstance(layer, _dgl_forward.Forward)
        for kind in kinds:
            if isinstance(layer, kind.theirs):
                found = True
                if reason := _patch_layer(layer, kind):
                    left.append(f"{name or 'the model'} ({type(layer).__name__}): {reason}")
    if left:
        warnings.warn("These layers are left as they are:\n" + "\n".join(left), stacklevel=2)
    elif not found:
        warnings.warn("The model has no GATConv, GATv2Conv or TransformerConv to patch.", stacklevel=2)
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`, in place, and return the model."""
    _require_module(model)
    for layer in model.modules():
        if isinstance(layer, _Patched):
            layer.__class__ = layer._unpatched
    return model


_WATCHED: set[type] = set()


def patch_new_layers(report: Callable[[str, str | None], None]) -> None:
    """Patch every layer that is built or unpickled from now on, of the libraries that have been imported.

    `report` gets a class's name, and why its layers are left or None, once for each such pair.
    """
    once = functools.cache(report)

    def then_patch(method: Callable[..., None], kind: _Kind) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(layer: Any, *args: Any, **kwargs: Any) -> None:
            method(layer, *args, **kwargs)
            if not isinstance(layer, kind.ours):
                once(type(layer).__name__, _patch_layer(layer, kind))

        return wrapper

    for kind in _kinds():
        if kind.theirs not in _WATCHED:
            _WATCHED.add(kind.theirs)
            for name in ("__init__", "__setstate__"):
                setattr(kind.theirs, name, then_patch(getattr(kind.theirs, name), kind))
