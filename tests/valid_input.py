"""Which arguments are valid in each case of test_properties.py, as the docs state it, with none of safeops' checks."""

import itertools
import math

import numpy as np
import torch

from tests.evaluation.models import WORDS
from tests.gnn.graphs import NODES
from tests.llama.models import VOCABULARY

INTEGERS = (torch.int64, torch.int32, torch.uint8)
FLOATS = (torch.float64, torch.float32)
POSITIONS = 2**24


def dense(x, dtypes=None, ndim=None):
    is_dense = torch.is_tensor(x) and x.layout == torch.strided
    return is_dense and (dtypes is None or x.dtype in dtypes) and (ndim is None or x.ndim == ndim)


def count(value, least=0):
    return isinstance(value, int) and value >= least


def number(value, above, up_to=math.inf):
    return isinstance(value, int | float) and above < value <= up_to


def within(ids, size):
    return all(0 <= value < size for value in ids.flatten().tolist())


def distinct(ids):
    return len(set(ids.tolist())) == len(ids)


def padding_mask(mask):
    """Flags, or documents numbered from 1. Floats of all 0 are ambiguous."""
    if dense(mask, FLOATS, 2):
        return binary(mask) and (mask.numel() == 0 or mask.any())
    if not dense(mask, (torch.bool, *INTEGERS), 2):
        return False
    return all(b - a in (0, 1) for row in mask.tolist() for a, b in itertools.pairwise([0, *filter(None, row)]))


def positions_for(ids, rows, length):
    return dense(ids, INTEGERS) and ids.shape in ((rows, length), (1, length))


def numbers_documents(mask):
    return (mask.long() > 1).any()


def document_starts(mask, position_ids):
    """The real tokens at which the mask's number changes, and those at which the position ids restart."""
    by_mask, by_ids = (torch.zeros_like(mask, dtype=torch.bool) for _ in range(2))
    for row, (marks, ids) in enumerate(zip(mask.tolist(), position_ids.expand_as(mask).tolist(), strict=True)):
        for before, now in itertools.pairwise(column for column, mark in enumerate(marks) if mark):
            by_mask[row, now] = marks[now] != marks[before]
            by_ids[row, now] = ids[now] < ids[before] or ids[now] == 0
    return by_mask, by_ids


def binary(mask):
    return dense(mask) and ((mask == 0) | (mask == 1)).all()


def broadcasts(x, leading, *tail):
    own = x.shape[: max(x.ndim - len(tail), 0)]
    fits = len(own) <= len(leading) and all(a in (1, b) for a, b in zip(own[::-1], leading[::-1], strict=False))
    return fits and x.shape[len(own) :] == tail


def as_tensor(value):
    """Edges and node ids may also be lists or arrays."""
    return torch.as_tensor(value) if isinstance(value, list | np.ndarray) else value


def edge_list(edges, nodes):
    edges = as_tensor(edges)
    return dense(edges, INTEGERS + FLOATS, 2) and len(edges) == 2 and within(edges, nodes)


def features(x):
    return dense(x, [torch.float32]) and x.ndim >= 2 and x.shape[-1] == 3


def unpadding(hidden_states, attention_mask):
    return dense(hidden_states) and padding_mask(attention_mask) and hidden_states.shape[:2] == attention_mask.shape


def padding(hidden_states, indices, batch, seqlen):
    return (
        (dense(hidden_states) and dense(indices, INTEGERS, 1) and count(batch) and count(seqlen))
        and hidden_states.shape[:1] == indices.shape
        and (within(indices, batch * seqlen) and distinct(indices))
    )


def indexing(input, indices):
    return dense(input) and input.ndim > 0 and dense(indices, INTEGERS, 1) and within(indices, len(input))


def layout_from_a_mask(mask, position_ids, x):
    if not (unpadding(x, mask) and positions_for(position_ids, *mask.shape)):
        return False
    by_mask, by_ids = document_starts(mask, position_ids)
    return not (numbers_documents(mask) and (by_ids & ~by_mask).any())


def attention(q, k, v, cu_seqlens, window, scale, softcap):
    if not (dense(q, FLOATS, 3) and dense(k, [q.dtype], 3) and dense(v, [q.dtype]) and dense(cu_seqlens, INTEGERS, 1)):
        return False
    offsets = cu_seqlens.tolist()
    return (
        (offsets[:1] == [0] and offsets == sorted(offsets) and offsets[-1] == len(q) == len(k))
        and (v.ndim == 3 and v.shape[:2] == k.shape[:2] and v.shape[2] > 0)
        and (q.shape[2] == k.shape[2] > 0 and q.shape[1] % k.shape[1] == 0)
        and (count(window, 1) and number(scale, 0) and number(softcap, 0))
    )


def angles(x, position_ids, dim, base):
    if not (dense(x, FLOATS) and dense(position_ids, INTEGERS, 2)):
        return False
    rows, length = position_ids.shape
    has_tokens = x.ndim in (3, 4) and x.shape[:-1].numel() > 1  # Otherwise x gives only the dtype and device.
    return (
        (not has_tokens or (rows in (1, len(x)) and length in x.shape[1:-1]))
        and within(position_ids, POSITIONS)
        and (count(dim, 2) and dim % 2 == 0 and number(base, 1))
    )


def rotation(q, k, cos, sin, position_ids):
    """The faults give no fitting packed q and k, and no fitting angles other than a table."""
    return (
        (dense(q, FLOATS, 4) and dense(k, FLOATS, 4) and len(q) == len(k) and q.shape[2:] == k.shape[2:])
        and (dense(cos, FLOATS, 2) and dense(sin, FLOATS) and cos.shape == sin.shape)
        and (cos.numel() > 0 and cos.shape[1] % 2 == 0 and cos.shape[1] <= q.shape[3])
        and (positions_for(position_ids, len(q), q.shape[2]) and within(position_ids, len(cos)))
    )


def position_check(position_ids, limit, mask):
    if not (count(limit, 1) and padding_mask(mask) and dense(position_ids, INTEGERS, 2)):
        return False
    cached = mask.shape[1] - position_ids.shape[1]
    if cached < 0 or len(position_ids) not in (1, len(mask)):
        return False
    real = mask[:, cached:] != 0
    return within(position_ids.expand_as(real)[real], limit)


def loss(input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing):
    return (
        (dense(input, FLOATS) and dense(linear_weight, [input.dtype], 2) and linear_weight.numel() > 0)
        and input.shape[-1:] == linear_weight.shape[1:]
        and (dense(linear_bias, [input.dtype]) and dense(weight, FLOATS))
        and linear_bias.shape == weight.shape == linear_weight.shape[:1]
        and (dense(target, INTEGERS) and target.shape == input.shape[:-1] and isinstance(ignore_index, int))
        and within(target[target.long() != ignore_index], len(linear_weight))
        and (reduction in ("mean", "sum", "none") and (label_smoothing == 0 or number(label_smoothing, 0, 1)))
    )


def graph_mask(mask):
    return binary(mask) and not mask.is_complex()


def graph_layer(x, edges, mask, edge_mask, edge_attr):
    if not (features(x) and edge_list(edges, x.shape[-2])):
        return False
    leading, listed = x.shape[:-2], len(edges[0])
    return (
        (graph_mask(mask) and broadcasts(mask, leading, x.shape[-2]))
        and (graph_mask(edge_mask) and broadcasts(edge_mask, leading, listed))
        and (dense(edge_attr, (torch.bool, *INTEGERS, *FLOATS)) and broadcasts(edge_attr, leading, listed, 2))
    )


def graph_and_dgl_wrapper(edges, num_nodes, feat):
    return count(num_nodes) and edge_list(edges, num_nodes) and features(feat) and feat[..., 0].numel() == num_nodes


def encoder(x, hidden, cell, node_ids, mask, last_steps):
    if not (features(x) and x.ndim in (3, 4)):
        return False
    (rows, steps), ids = x.shape[-3:-1], as_tensor(node_ids)
    return (
        all(dense(part, FLOATS) and part.shape == (1, x.shape[:-2].numel(), 16) for part in (hidden, cell))
        and (dense(ids, INTEGERS, 1) and len(ids) == rows and within(ids, NODES) and distinct(ids))
        and (graph_mask(mask) and mask.shape in ((rows,), x.shape[:-1]))
        and (count(last_steps, 1) and last_steps <= steps)
    )


def patched_model(input_ids, attention_mask, position_ids, labels):
    if not (dense(input_ids, INTEGERS, 2) and input_ids.numel() and dense(labels, INTEGERS)):
        return False
    if not (layout_from_a_mask(attention_mask, position_ids, input_ids) and labels.shape == input_ids.shape):
        return False
    real, positions = attention_mask != 0, position_ids.expand_as(input_ids)
    never_filled = any(len(own) > 1 and not own.any() for own in map(torch.masked_select, positions, real))
    # A label counts if it follows a token of its own document. Any further into the padding must be the pad id.
    given = labels[:, 1:].long() != -100
    counts = given & real[:, :-1] & ~torch.logical_or(*document_starts(attention_mask, position_ids))[:, 1:]
    strays = given & ~(real[:, 1:] | real[:, :-1])
    in_padding = torch.cat([x[:, 1:][strays].long() for x in (labels, input_ids)])
    return (
        (within(input_ids[real], VOCABULARY) and within(positions[real], POSITIONS))
        and (numbers_documents(attention_mask) or not never_filled)
        and (within(labels[:, 1:][counts], VOCABULARY) and len(in_padding.unique()) <= 1)
    )


def guarded_model(input_ids, position_ids):
    if not (dense(input_ids, INTEGERS, 2) and input_ids.numel() and dense(position_ids)):
        return False
    ids = position_ids[None] if position_ids.ndim == 1 else position_ids
    return positions_for(ids, *input_ids.shape) and within(ids, 40) and within(input_ids, len(WORDS))


def evaluation(inputs, references, metrics, prefix, max_new_tokens, num_beams, token_budget, bootstrap, seed):
    return (
        all(isinstance(texts, list) and isinstance(texts[0], str) for texts in (inputs, references, metrics))
        and isinstance(prefix, str)
        and all(count(value, 1) for value in (max_new_tokens, num_beams, token_budget))
        and (count(bootstrap) and count(seed))
    )


def memory_floor(model, optimizer, tokens, shards):
    return isinstance(model, torch.nn.Module) and optimizer == "adam" and count(tokens) and count(shards, 1)
