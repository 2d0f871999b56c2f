"""Sorting edges by target, on their own device and with no wait for it."""

import numpy as np
import torch
from torch import Tensor

from safeops_kernels import _torch_private
from safeops_kernels.gatv2.problem import Topology


def _is_plain_host_memory(x: Tensor) -> bool:
    """Whether NumPy may read `x`, with no tracer or mode that would miss it."""
    if not x.is_cpu or getattr(torch.compiler, "is_compiling", bool)() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    is_watched = torch.overrides.has_torch_function((x,)) or _torch_private.has_dispatch_mode()
    return not is_watched and _torch_private.has_storage(x)


def _stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """int32 sorted keys, and their int64 places."""
    keys = keys.int()
    if not _is_plain_host_memory(keys):
        ordered, order = keys.sort(stable=True)
        return ordered, order
    # NumPy's unstable sort is vectorised and no stable one is. With its place in its low bits, no two keys tie.
    packed = np.left_shift(keys.numpy(), 32, dtype=np.int64)
    packed |= np.arange(len(packed))
    packed.sort()
    return torch.from_numpy((packed >> 32).astype(np.int32)), torch.from_numpy(packed & 0xFFFFFFFF)


def by_target(source: Tensor, target: Tensor, targets: int) -> tuple[Topology, Tensor]:
    """The sorted edges, and each one's place in the list. Those into the non-node `targets` follow `into[-1]`."""
    target, order = _stable_sort(target)
    into = torch.searchsorted(
        target, torch.arange(targets + 1, dtype=torch.int32, device=target.device), out_int32=True
    )
    return Topology(into, source.int().index_select(0, order), target), order


def with_outgoing(graph: Topology) -> Topology:
    sorted_source, outgoing = _stable_sort(graph.source)
    return graph._replace(outgoing=outgoing.int(), sorted_source=sorted_source)
