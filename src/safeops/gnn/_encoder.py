"""The temporal encoder."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core.backends import Backend
from safeops._core.checks import fetch, first, require_count, require_integers
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, InputError
from safeops.gnn import _edges, _recurrence
from safeops.gnn._graph import Graph, SelfLoops
from safeops.gnn._layer import GATv2, require_features, require_probability


class TemporalGATEncoder(nn.Module):
    """`pre_fc`, ReLU, an LSTM over each node's steps, GATv2 at every step, dropout and `fc`.

    Args:
        input_dim: Features of a reading.
        hidden_dim: The width of the LSTM and of each attention head. The heads are averaged.
        output_dim: Features of an output.
        graph: A `Graph`, or any source of one. It is copied and never changes.
        device: Where to put the weights.
        num_layers: Layers of the LSTM.
        dropout: Dropout before `fc`.
        num_heads: Attention heads.
        mix_state: Pass the final hidden and cell state through the same GATv2 once.
        self_loops: As in `Graph`. Under the default, a `Graph` keeps its own choice.
        residual: Add each node's own LSTM output to its message.
        edge_dim: Features of an edge.
        attn_dropout: Dropout on the attention weights.
        backend: "kernel" or "reference" forces that choice.

    Examples:
        >>> encoder = TemporalGATEncoder(5, 16, 1, Graph([[0, 1], [1, 2]]))
        >>> [tuple(x.shape) for x in encoder(torch.randn(3, 24, 5), last_steps=2)]
        [(3, 2, 1), (1, 3, 16), (1, 3, 16)]
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        output_dim: int,
        graph: object,
        device: torch.device | str | int | None = None,
        num_layers: int = 1,
        dropout: float = 0.3,
        num_heads: int = 4,
        *,
        mix_state: bool = True,
        self_loops: SelfLoops = "ensure",
        residual: bool = False,
        edge_dim: int | None = None,
        attn_dropout: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.graph = (
            graph if isinstance(graph, Graph) and self_loops == "ensure" else Graph(graph, self_loops=self_loops)
        )
        self.mix_state = mix_state
        self.pre_fc = nn.Linear(require_count("input_dim", input_dim, 1), require_count("hidden_dim", hidden_dim, 1))
        self.lstm = nn.LSTM(hidden_dim, hidden_dim, require_count("num_layers", num_layers, 1))
        self.gnn = GATv2(
            hidden_dim,
            hidden_dim,
            num_heads,
            concat=False,
            residual=residual,
            edge_dim=edge_dim,
            attn_dropout=attn_dropout,
            backend=backend,
        )
        self.dropout = nn.Dropout(require_probability("dropout", dropout))
        self.fc = nn.Linear(hidden_dim, require_count("output_dim", output_dim, 1))
        if device is not None:
            self.to(device)

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        *,
        node_ids: Tensor | None = None,
        mask: Tensor | None = None,
        edge_mask: Tensor | None = None,
        edge_attr: Tensor | None = None,
        last_steps: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Encode the nodes of one time window, or of a batch of windows.

        Args:
            x: [N, T, F] or [B, N, T, F].
            state: The hidden and cell state of an earlier call.
            node_ids: [N], the node of each row: any subset, in any order. Other nodes are absent.
            mask: [N], or the shape of `x` without F; True for what is present. The rest enters the LSTM as
                zeros, joins no softmax, may hold NaN, and gets zero outputs.
            edge_mask: [E], [T, E] or [B, T, E], in the order of the user's edge list.
            edge_attr: Like `edge_mask`, with a last axis of `edge_dim`, which may be left out if that is 1.
            last_steps: Do the graph work, and return outputs, for this many final steps only.

        Returns:
            Outputs [(B,) N, T or last_steps, output_dim], and hidden and cell [num_layers, B * N, hidden_dim].
        """
        self.gnn._require_plain_projections()
        require_features(x, self.pre_fc.weight, range(3, 5), "(N, T, F) or (B, N, T, F)")
        batched = x.ndim == 4
        batch, (nodes, steps) = len(x) if batched else 1, x.shape[-3:-1]
        graph = self._graph_of_rows(nodes, node_ids)
        if last_steps is not None and require_count("last_steps", last_steps, 1) > steps > 0:
            raise InputError(f"last_steps is {last_steps} but x has {steps} steps. Pass at most {steps}.")
        recent = slice(-last_steps if last_steps else None, None)
        present = self._check_mask(x, mask)
        state = self._check_state(x, state, batch * nodes)
        leading = (batch, steps) if batched else (steps,)
        edges = _edges.check_edge_inputs(x, leading, graph._sizes[1], self.gnn.edge_dim, edge_mask, edge_attr)

        # From here on, time comes first: that is how the LSTM writes, and each step is then a snapshot.
        edges_by_step = [e if e is None else e.transpose(0, 1) if batched else e[:, None] for e in edges]
        # Under a mask of whole nodes, an absent node has no state. Under one of readings, it lives on.
        has_state = (
            None if present is None or mask is None or mask.ndim > 1 else present[0].expand(batch, nodes).reshape(-1, 1)
        )
        if state is not None and has_state is not None:
            state = torch.where(has_state, state[0], 0), torch.where(has_state, state[1], 0)
        by_row = None if present is None else present.expand(-1, batch, nodes).flatten(1)
        sequence, hidden, cell = self._over_time(x.flatten(0, -3).transpose(0, 1), by_row, state, recent)

        def steps_of(values: Tensor | None, chosen: slice) -> Tensor | None:
            return values if values is None or len(values) == 1 else values[chosen]

        shown = steps_of(present, recent)
        edge_mask, edge_attr = (steps_of(e, recent) for e in edges_by_step)
        sequence = sequence.unflatten(1, (batch, nodes))
        outputs = self.fc(self.dropout(self.gnn(sequence, graph, mask=shown, edge_mask=edge_mask, edge_attr=edge_attr)))
        if shown is not None:
            outputs = torch.where(shown[..., None], outputs, 0)
        outputs = outputs.permute(1, 2, 0, 3).contiguous()

        if self.mix_state and steps:
            edge_mask, edge_attr = (steps_of(e, slice(-1, None)) for e in edges_by_step)
            both = torch.cat((hidden, cell)).unflatten(1, (batch, nodes))
            seen = None if present is None else present.any(0)
            mixed = self.gnn(both, graph, mask=seen, edge_mask=edge_mask, edge_attr=edge_attr).flatten(1, 2)
            hidden, cell = (part.clone() for part in mixed.chunk(2))  # Views would refuse `detach_()`.
        elif has_state is not None:
            hidden, cell = torch.where(has_state, hidden, 0), torch.where(has_state, cell, 0)
        return outputs if batched else outputs.squeeze(0), hidden, cell

    def _over_time(
        self, x: Tensor, present: Tensor | None, state: tuple[Tensor, Tensor] | None, recent: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[T, rows, F] readings to the LSTM's `recent` outputs and its final state."""
        steps, rows, width = *x.shape[:2], self.lstm.hidden_size
        if x.numel() == 0:
            features = self.pre_fc(x)[recent]
            zeros = features.new_zeros(self.lstm.num_layers, rows, width)
            return features, *(state or (zeros, zeros.clone()))
        is_ours = _recurrence.uses_kernel(self.lstm, x, self.gnn.backend)
        run, shown = _recurrence.by_kernel if is_ours else _recurrence.by_module, -(recent.start or -steps)
        # On a CPU, blocks of rows keep the workspace of torch's LSTM in cache, which can make it twice as fast.
        height = max(2**18 // (steps * width), width // 4, 16) if x.is_cpu and not is_ours else rows
        blocks = (
            [None] * -(-rows // height) if whole is None else whole.split(height, 1)
            for whole in (x, present, *(state or (None, None)))
        )
        results = []
        for own, seen, hidden, cell in zip(*blocks, strict=True):
            own = own.contiguous() if seen is None else torch.where(seen[..., None], own, 0)
            features = F.relu(self.pre_fc(own))
            if seen is not None:
                features = torch.where(seen[..., None], features, 0)
            start = None if state is None else (hidden.to(features).contiguous(), cell.to(features).contiguous())
            results.append(run(self.lstm, features, start, shown))
        sequence, hidden, cell = (
            results[0] if len(results) == 1 else (torch.cat(parts, 1) for parts in zip(*results, strict=True))
        )
        return sequence, hidden, cell

    def _graph_of_rows(self, rows: int, node_ids: Tensor | None) -> Graph:
        if node_ids is not None:
            return _subgraph(self.graph, rows, node_ids)
        if rows == 0 and self.graph.num_nodes:
            return self.graph._induced(np.zeros(0, dtype=np.int64))
        if rows != self.graph.num_nodes:
            raise GraphError(
                f"x has {rows} rows but the graph has {self.graph.num_nodes} nodes.\nA batch must be the nodes of one "
                "time window, not shuffled samples. Stack several windows as (B, N, T, F); for only some of the "
                "nodes, say which with node_ids. If the last nodes have no edges, pass Graph(edges, num_nodes)."
            )
        return self.graph

    def _check_mask(self, x: Tensor, mask: Tensor | None) -> Tensor | None:
        """[T or 1, B or 1, N]."""
        if mask is None:
            return None
        mask = _edges.as_bool("mask", mask, x)
        if mask.shape == x.shape[-3:-2]:
            return mask[None, None]
        if mask.shape != x.shape[:-1]:
            raise InputError(
                f"mask has shape {tuple(mask.shape)}.\nPass shape {(x.shape[-3],)} to mark whole nodes, or "
                f"{tuple(x.shape[:-1])} to mark single readings."
            )
        return (mask if x.ndim == 4 else mask[None]).permute(2, 0, 1)

    def _check_state(self, x: Tensor, state: object, rows: int) -> tuple[Tensor, Tensor] | None:
        if state is None:
            return None
        shape = (self.lstm.num_layers, rows, self.lstm.hidden_size)
        if not (isinstance(state, tuple | list) and len(state) == 2):
            raise InputError(f"state is a {type(state).__name__}. Pass (hidden, cell), each of shape {shape}.")
        for part in state:
            if _edges.require_on("state", part, x).shape != shape or not part.is_floating_point():
                raise InputError(
                    f"state holds {part.dtype} of shape {tuple(part.shape)}.\nPass the hidden and cell state of an "
                    f"earlier call on the same rows: floats of shape {shape}."
                )
        return state[0], state[1]


@never_compiled
def _subgraph(graph: Graph, rows: int, node_ids: Tensor | list[int]) -> Graph:
    if isinstance(node_ids, list | tuple | range | np.ndarray):
        node_ids = torch.tensor(np.array(node_ids) if len(node_ids) else np.zeros(0, dtype=np.int64), device="cpu")
    if require_integers("node_ids", node_ids, GraphError).shape != (rows,):
        raise GraphError(f"node_ids has shape {tuple(node_ids.shape)} but x has {rows} rows. Pass one id for each row.")
    ids = fetch({"ids": node_ids})["ids"].astype(np.int64)
    if (bad := (ids < 0) | (ids >= graph.num_nodes)).any():
        (row,) = first(bad)
        raise GraphError(
            f"node_ids has {ids[row]} at index {row}, but the graph has {graph.num_nodes} nodes.\n"
            "Pass each row's number in the graph, from 0."
        )
    if (counts := np.bincount(ids)).max(initial=0) > 1:
        raise GraphError(
            f"node_ids holds {counts.argmax()} more than once.\nA batch must be the nodes of one time window, each "
            "once. Stack several windows as (B, N, T, F)."
        )
    return graph._induced(ids)
