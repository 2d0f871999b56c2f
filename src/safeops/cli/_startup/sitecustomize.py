"""Python runs this as it starts, in the program and its children: `safeops run` puts this folder on PYTHONPATH.

It imports nothing heavy, and waits until the program does. Programs set variables such as CUDA_VISIBLE_DEVICES and
HF_HOME before their imports, and those must still take effect.
"""

import atexit
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_CHOSEN = os.environ.get("SAFEOPS_RUN", "").split(",")
_HEAVY = {"torch", "transformers", "safeops", "accelerate", "peft", "deepspeed", "torch_geometric", "dgl"}
"""What the guard and the patch may import. They must not find one of these half imported."""


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"safeops: {text}", file=sys.stderr)


def _explain(error: BaseException) -> str:
    from safeops.cli._printing import printable
    from safeops.diagnostics.internal import explain_out_of_memory

    return printable(explain_out_of_memory(error))


def _after_torch() -> None:
    from safeops._core.notes import add_lazy_note

    add_lazy_note(sys.modules["torch"].cuda.OutOfMemoryError, _explain)
    if "guard" in _CHOSEN:
        _guard()


def _guard() -> None:
    from safeops._core.torch_private import ask_before_inductor
    from safeops.guard import guard_indices

    @functools.cache
    def may_compile() -> bool:
        if "eager" not in _CHOSEN:
            _say("the kernels that torch.compile generates are not checked. To check that code too, pass --eager.")
        return "eager" not in _CHOSEN

    ask_before_inductor(may_compile)
    guard_indices()


def _report(name: str, why_not: str | None) -> None:
    from safeops.cli._printing import printable

    _say(printable(f"patched {name}" if why_not is None else f"did not patch {name}: {why_not}"))


def _patch() -> None:
    from safeops.cli._printing import printable
    from safeops.llama.internal import PROCESS, patch_new_models

    def close() -> None:
        if summary := PROCESS.summary():
            _say(printable(summary))

    patch_new_models(_report, fused_loss="fused-loss" in _CHOSEN, fits="fit" in _CHOSEN)
    atexit.register(close)


def _patch_graphs() -> None:
    from safeops.gnn.internal import patch_new_layers

    patch_new_layers(_report)


class _AfterImports:
    """Runs each action once its package is there, as soon as no heavy import is in progress."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self._actions = actions
        self._is_busy = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._is_busy or not self._actions or name.partition(".")[0] not in _HEAVY:
            return None
        self._is_busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_busy = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._import(execute, module)  # type: ignore[method-assign]
        return spec

    def _import(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        was_busy, self._is_busy = self._is_busy, True
        try:
            execute(module)
            while not was_busy and (ready := [package for package in self._actions if package in sys.modules]):
                self._actions.pop(ready[0])()
        finally:
            self._is_busy = was_busy


def _run_the_hidden_sitecustomize() -> None:
    """This file stands in front of any other of its name."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    _run_the_hidden_sitecustomize()
finally:
    if importlib.util.find_spec("safeops"):  # A child may be a Python of another environment.
        _patches = {"transformers": _patch, "torch_geometric": _patch_graphs, "dgl": _patch_graphs}
        sys.meta_path.insert(0, _AfterImports({"torch": _after_torch} | (_patches if "patch" in _CHOSEN else {})))
    elif os.environ.get("SAFEOPS_RUN_PID") == str(os.getpid()):
        _say(f"{sys.executable} has no safeops, so the program runs without it. Install safeops there.")
