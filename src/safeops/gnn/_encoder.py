"""The temporal encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from safeops._core import backends
from safeops._core.backends import Backend
from safeops._core.checks import require_count
from safeops.errors import GraphError, InputError
from safeops.gnn import _edges, _steps
from safeops.gnn._graph import Graph, require_self_loops
from safeops.gnn._layer import GATv2, require_features, require_probability
from safeops.gnn._placement import SelfLoops

State = tuple[Tensor, Tensor]


def _run(lstm: nn.LSTM, x: Tensor, state: State | None) -> Any:
    if x.is_cpu and not backends.HAS_CUSTOM_OPS and torch.is_autocast_cpu_enabled():
        # Before 2.4 torch hands a bfloat16 LSTM to oneDNN even on a processor that cannot run one.
        with torch.autocast("cpu", enabled=False):
            dtype = next(lstm.parameters()).dtype
            return lstm(x.to(dtype), state and (state[0].to(dtype), state[1].to(dtype)))
    return lstm(x, state)


class TemporalGATEncoder(nn.Module):
    """`pre_fc`, ReLU, an LSTM over each node's steps, GATv2 at every step, dropout and `fc`.

    Args:
        input_dim: Features of a reading.
        hidden_dim: The width of the LSTM and of each attention head. The heads are averaged.
        output_dim: Features of an output.
        graph: A `Graph`, or any source of one. It is copied and never changes. None if each call brings its own.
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
        self.self_loops = require_self_loops(self_loops)
        if not (graph is None or (isinstance(graph, Graph) and self_loops == "ensure")):
            graph = Graph(graph, self_loops=self_loops)
        self.graph = graph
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "self_loops" not in state:  # Release 0.2.0 kept the rule only in the graph.
            state = state | {"self_loops": state["graph"]._self_loops}
        super().__setstate__(state)

    def forward(
        self,
        x: Tensor,
        state: tuple[Tensor, Tensor] | None = None,
        *,
        node_ids: Tensor | None = None,
        mask: Tensor | None = None,
        edge_mask: Tensor | list[Tensor] | None = None,
        edge_attr: Tensor | list[Tensor] | None = None,
        last_steps: int | None = None,
        graph: object = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Encode the nodes of one time window, or of a batch of windows.

        Args:
            x: [N, T, F] or [B, N, T, F].
            state: The hidden and cell state of an earlier call.
            node_ids: [N], the node of each row: any subset, in any order. Other nodes are absent.
            mask: True for what is present. What is not enters the LSTM as zeros, sends nothing and may hold NaN.
                [N] marks whole nodes, and an absent one gets zeros. The shape of `x` without F marks readings: at a
                missing one, a node still gets an output from its own state and its present neighbours.
            edge_mask: [E], [T, E] or [B, T, E], in the order of the user's edge list.
            edge_attr: Like `edge_mask`, with a last axis of `edge_dim`, which may be left out if that is 1.
            last_steps: Do the graph work, and return outputs, for this many final steps only.
            graph: In place of the encoder's own: a `Graph` or any source of one, or a list with one for each step.
                With a list, `edge_mask` and `edge_attr` are lists too, of [E] or [B, E] for each step's edges.

        Returns:
            Outputs [(B,) N, T or last_steps, output_dim], and hidden and cell [num_layers, B * N, hidden_dim].
        """
        require_features("x", x, self.pre_fc, self.gnn.attn, range(3, 5), "(N, T, F) or (B, N, T, F)")
        batched = x.ndim == 4
        batch, (nodes, steps) = len(x) if batched else 1, x.shape[-3:-1]
        # Under "ensure" a Graph keeps its own rule, as the encoder's own always does.
        rule: SelfLoops = "ensure" if graph is None else self.self_loops
        source = self.graph if graph is None else graph
        if source is None:
            raise GraphError("The encoder has no graph of its own. Pass graph= in the call.")
        shown = steps if last_steps is None else min(require_count("last_steps", last_steps, 1), steps)
        request = _steps.Request(x, self.graph, rule, node_ids, edge_mask, edge_attr, self.gnn.edge_dim, shown)
        if _steps.is_series(source):
            spans, last = _steps.graph_for_each_step(request, source, self.gnn.attn.numel())
        else:
            spans, last = _steps.one_graph(request, source)
        if last_steps is not None and last_steps > steps > 0:
            raise InputError(f"last_steps is {last_steps} but x has {steps} steps. Pass at most {steps}.")
        recent = slice(-last_steps if last_steps else None, None)
        present = self._check_mask(x, mask)
        is_whole_series = self.mix_state and state is None
        state = self._check_state(x, state, batch * nodes)

        # From here on, time comes first: that is how the LSTM writes, and each step is then a snapshot.
        # Under a mask of whole nodes, an absent node has no state. Under one of readings, it lives on.
        has_state = (
            None if present is None or mask is None or mask.ndim > 1 else present[0].expand(batch, nodes).reshape(-1, 1)
        )
        if state is not None and has_state is not None:
            state = torch.where(has_state, state[0], 0), torch.where(has_state, state[1], 0)
        by_row = None if present is None else present.expand(-1, batch, nodes).flatten(1)
        sequence, hidden, cell = self._over_time(x.flatten(0, -3).transpose(0, 1), by_row, state, recent)

        exists, sends = present, None
        if present is not None and has_state is None:
            # A node with no reading at all is absent, unless it may have some in another call.
            exists, sends = present.any(0, keepdim=True) if is_whole_series else None, present[recent]
        outputs = self._over_graphs(sequence.unflatten(1, (batch, nodes)), exists, sends, spans)
        outputs = self.fc(self.dropout(outputs))
        if exists is not None:
            outputs = torch.where(exists[..., None], outputs, 0)
        outputs = outputs.permute(1, 2, 0, 3).contiguous()

        if self.mix_state and steps:
            both = torch.cat((hidden, cell)).unflatten(1, (batch, nodes))
            seen = None if present is None else present.any(0)
            mixed = self.gnn(both, last.graph, mask=seen, edge_mask=last.edge_mask, edge_attr=last.edge_attr)
            hidden, cell = (part.clone() for part in mixed.flatten(1, 2).chunk(2))  # Views would refuse `detach_()`.
        elif has_state is not None:
            hidden, cell = torch.where(has_state, hidden, 0), torch.where(has_state, cell, 0)
        return outputs if batched else outputs.squeeze(0), hidden, cell

    def _over_graphs(self, x: Tensor, exists: Tensor | None, sends: Tensor | None, spans: list[_steps.Span]) -> Tensor:
        """[T, B, N, C] through the layer, where `exists` is [1, B or 1, N] and `sends` [T, B, N]."""
        if len(spans) < 2:
            return self._attend(x, sends, spans[0], exists) if spans else x
        sizes = [span.steps for span in spans]
        masks = [None] * len(spans) if sends is None else sends.split(sizes)
        return torch.cat([self._attend(*piece, exists) for piece in zip(x.split(sizes), masks, spans, strict=True)])

    def _attend(self, x: Tensor, sends: Tensor | None, span: _steps.Span, exists: Tensor | None) -> Tensor:
        steps, _, nodes, _ = x.shape
        if span.is_joined:
            x = rearrange(x, "t b n c -> 1 b (t n) c")
            exists, sends = (
                flags if flags is None else rearrange(flags.expand(steps, -1, -1), "t b n -> 1 b (t n)")
                for flags in (exists, sends)
            )
        edges = {"edge_mask": span.edge_mask, "edge_attr": span.edge_attr}
        out: Tensor = self.gnn(x, span.graph, mask=exists, sends=sends, **edges)
        return rearrange(out, "1 b (t n) c -> t b n c", t=steps, n=nodes) if span.is_joined else out

    def _over_time(
        self, x: Tensor, present: Tensor | None, state: State | None, recent: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[T, rows, F] readings to the LSTM's `recent` outputs and its final state."""
        steps, rows, width = *x.shape[:2], self.lstm.hidden_size
        if x.numel() == 0:
            features = self.pre_fc(x)[recent]
            zeros = features.new_zeros(self.lstm.num_layers, rows, width)
            return features, *(state or (zeros, zeros.clone()))
        # On a CPU, blocks of rows keep the workspace of torch's LSTM in cache, which can make it twice as fast.
        height = max(2**18 // (steps * width), width // 4, 32) if x.is_cpu else rows
        blocks = (
            [None] * -(-rows // height) if whole is None else whole.split(height, 1)
            for whole in (x, present, *(state or (None, None)))
        )
        results = []
        for readings, seen, hidden, cell in zip(*blocks, strict=True):
            readings = readings.contiguous() if seen is None else torch.where(seen[..., None], readings, 0)
            features = F.relu(self.pre_fc(readings))
            if seen is not None:
                features = torch.where(seen[..., None], features, 0)
            # cuDNN takes only a contiguous state.
            start = None if state is None else (hidden.to(features).contiguous(), cell.to(features).contiguous())
            sequence, end = _run(self.lstm, features, start)
            results.append((sequence if recent.start in (None, -steps) else sequence[recent], *end))
        sequence, hidden, cell = (
            results[0] if len(results) == 1 else (torch.cat(parts, 1) for parts in zip(*results, strict=True))
        )
        return sequence, hidden, cell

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

    def _check_state(self, x: Tensor, state: object, rows: int) -> State | None:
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
