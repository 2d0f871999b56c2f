"""From an edge list to a `Topology`, on the edges' own device and with no wait for it."""

import numpy as np
import torch
from torch import Tensor

from safeops_kernels import _torch_private
from safeops_kernels.graph_attention import _kernel
from safeops_kernels.graph_attention.problem import Topology

HUB = 64
"""On a GPU, the edges of a node that has more are shared among programs."""


def _is_plain_host_memory(x: Tensor) -> bool:
    """Whether NumPy may read `x`, with no tracer or mode that would miss it."""
    if not x.is_cpu or getattr(torch.compiler, "is_compiling", bool)() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    is_watched = torch.overrides.has_torch_function((x,)) or _torch_private.has_dispatch_mode()
    return not is_watched and _torch_private.has_storage(x)


def _stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The int32 keys in order, and their int64 places."""
    if not _is_plain_host_memory(keys):
        ordered, order = keys.sort(stable=True)
        return ordered, order
    # NumPy's unstable sort is vectorised and no stable one is. With its place in its low bits, no two keys tie.
    packed = np.left_shift(keys.numpy(), 32, dtype=np.int64)
    packed |= np.arange(len(packed))
    packed.sort()
    return torch.from_numpy((packed >> 32).astype(np.int32)), torch.from_numpy(packed & 0xFFFFFFFF)


def arrange(edges: Tensor, sources: int, targets: int, replaces_loops: bool) -> Topology:
    """A copy of [2, E] integer edges. Nothing indexes with their ids, so those may be checked afterwards."""
    on_gpu = _kernel.uses_triton(edges.device)
    numbers = torch.arange((sources if on_gpu else 0) + targets + 1, dtype=torch.int32, device=edges.device)
    ends = edges.to(torch.int32, copy=not replaces_loops, memory_format=torch.contiguous_format)
    if replaces_loops:
        ends = torch.cat((ends, numbers[: min(sources, targets)].expand(2, -1)), 1)
    if on_gpu:  # One sort serves both directions, since its launches cost more than its work.
        keys = ends.clone()
        keys[1].add_(sources)
    ordered, order = _stable_sort(keys.flatten() if on_gpu else ends[1])
    nodes = ordered if on_gpu else ends[0].index_select(0, order)
    given = edges.shape[1] if replaces_loops else 0  # torch 2.11 cannot compile a size times a bool.
    return Topology(ends, order, torch.searchsorted(ordered, numbers), nodes, given, True)
