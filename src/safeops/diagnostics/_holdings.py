"""What holds a GPU's memory now, found by walking the process's objects and their autograd graphs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core import torch_private
from safeops.diagnostics._resident import alive, state_of

WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimizer state"
EARLIER, LOGITS, ACTIVATIONS, OTHER = "graphs of earlier passes", "logits", "activations", "other tensors"


@dataclass(frozen=True, kw_only=True)
class Holdings:
    parts: Counter[str]
    passes: int
    """Live graphs use each of their weights at least so often."""
    logit_shapes: set[tuple[int, ...]]
    largest_group: tuple[int, int, tuple[int, ...]]
    """Of other tensors that share a dtype and a last axis: their bytes, their number and one's shape."""


def measure(device: torch.device, vocabulary: int | None) -> Holdings:
    found = alive(Tensor, nn.Module, torch.optim.Optimizer)
    tensors = [x for x in found if isinstance(x, Tensor)]
    parts: Counter[str] = Counter()
    counted: set[int] = set()

    def count(part: str, among: Iterable[Tensor | None]) -> list[tuple[Tensor, int]]:
        """Memory goes to the first part that claims it."""
        claimed = []
        for x in (torch_private.plain_tensor(x) for x in among if x is not None and x.device == device):
            if x is not None and (key := torch_private.storage_key(x)) not in counted:
                counted.add(key)
                claimed.append((x, x.untyped_storage().nbytes()))
        parts[part] += sum(size for _, size in claimed)
        return claimed

    parameters = [x for x in tensors if isinstance(x, nn.Parameter) and not nn.parameter.is_lazy(x)]
    count(WEIGHTS, parameters)
    count(WEIGHTS, (x for module in found if isinstance(module, nn.Module) for x in _buffers(module)))
    count(GRADIENTS, (x.grad for x in parameters if x.is_leaf))
    states = (state_of(each) for each in found if isinstance(each, torch.optim.Optimizer))
    count(STATE, (x for state in states for each in state.values() for x in each))

    results = [x for x in tensors if x.device == device and x.grad_fn is not None]
    nodes = _reached([x.grad_fn for x in results], _sources)
    # Another model's graph says nothing of how often this one ran.
    graphs = [(_saved_values(graph), _passes(graph)) for graph in _separate_graphs(nodes)]
    _, (passes, newest_start) = max(graphs, default=(0, (0, 0)))
    in_graphs = [(x.grad_fn, x) for x in results] + [(node, x) for node in nodes for x in torch_private.saved_by(node)]
    newest = [x for node, x in in_graphs if torch_private.sequence_number(node) >= newest_start]
    logits = count(LOGITS, (x for x in newest if x.ndim > 1 and x.shape[-1] == vocabulary))
    count(ACTIVATIONS, newest)
    count(EARLIER, (x for _, x in in_graphs))

    groups = defaultdict(list)
    for x, size in count(OTHER, tensors):
        groups[x.dtype, x.shape[-1:]].append((size, tuple(x.shape)))
    sums = ((sum(size for size, _ in group), len(group), max(group)[1]) for group in groups.values())
    shapes = {tuple(x.shape) for x, _ in logits}
    return Holdings(parts=parts, passes=passes, logit_shapes=shapes, largest_group=max(sums, default=(0, 0, ())))


def _buffers(module: nn.Module) -> list[Tensor]:
    """The error may have struck before the module was initialised."""
    return list(module.buffers(recurse=False)) if "training" in vars(module) else []


def _sources(node: Any) -> set[Any]:
    return {source for source, _ in node.next_functions if source is not None}


def _reached(roots: list[Any], neighbours: Callable[[Any], set[Any]]) -> set[Any]:
    nodes = set(roots)
    while roots:
        new = neighbours(roots.pop()) - nodes
        nodes |= new
        roots += new
    return nodes


def _separate_graphs(nodes: set[Any]) -> Iterator[set[Any]]:
    """The passes of one model are joined by its weights."""
    users, left = defaultdict(set), set(nodes)
    for node in nodes:
        for source in _sources(node):
            users[source].add(node)
    while left:
        yield (graph := _reached([left.pop()], lambda node: _sources(node) | users[node]))
        left -= graph


def _saved_values(graph: set[Any]) -> int:
    return sum(x.numel() for node in graph for x in torch_private.saved_by(node))


def _passes(nodes: set[Any]) -> tuple[int, int]:
    """The fewest uses of any weight, and a sequence number before which no node belongs to the newest pass.

    One pass may use some weights many times, as with tied or looped layers, but hardly ever all of them.
    """
    uses = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            if isinstance(getattr(source, "variable", None), nn.Parameter):
                uses[source].append(torch_private.sequence_number(node))
    passes = min(map(len, uses.values()), default=0)
    return passes, min(map(max, uses.values())) if passes > 1 else 0
