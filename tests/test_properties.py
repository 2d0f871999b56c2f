"""Wrong shapes, dtypes, values and strides at every public function.

What valid_input.py accepts must give the reference's answer. All else must raise a SafeOpsError, after which a
valid call still works.
"""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops import SafeOpsError
from safeops.attention import varlen_attention
from safeops.diagnostics import estimate_memory
from safeops.evaluation import evaluate
from safeops.gnn import GATv2, GATv2Conv, Graph, TemporalGATEncoder
from safeops.guard import guard_indices
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout, index_first_axis, pad_input, unpad_input
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb, check_position_ids
from tests import valid_input
from tests.attention.oracle import oracle
from tests.evaluation import models as generators
from tests.gnn.graphs import EDGES, NODES, by_hand, randomised
from tests.llama import models as llamas
from tests.support import DEVICE, randn, tensor


def with_value(value, at=-1):
    def change(x):
        x = x.clone(memory_format=torch.contiguous_format)
        x.view(-1)[at] = value if x.is_floating_point() or x.dtype != torch.bool else bool(value)
        return x

    return change


TENSOR_FAULTS = {
    "as it is": lambda x: x,
    "every other element": lambda x: torch.stack((x, x), -1)[..., 0],
    "column-major": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
    "offset": lambda x: torch.cat((x[:1], x))[1:],
    "stride 0": lambda x: x[:1].expand_as(x),
    "one axis more": lambda x: x[None],
    "one trailing axis more": lambda x: x[..., None],
    "one axis fewer": lambda x: x[0],
    "a scalar": lambda x: x.flatten()[0],
    "first axis short": lambda x: x[:-1],
    "last axis short": lambda x: x[..., :-1],
    "first axis long": lambda x: torch.cat((x, x[:1])),
    "last axis long": lambda x: torch.cat((x, x[..., :1]), -1),
    "first axis 1": lambda x: x[:1],
    "no rows": lambda x: x[:0],
    "no columns": lambda x: x[..., :0],
    "transposed": lambda x: x.transpose(0, -1),
    "reversed": lambda x: x.flip(-1),
    "zeros": torch.zeros_like,
    "sparse": lambda x: x.cpu().to_sparse(),  # Simulated GPUs have no sparse tensors.
    "a list": lambda x: x.tolist(),
    "an array": lambda x: x.cpu().numpy(),
    "a string": lambda x: "x",
    **{
        str(dtype): functools.partial(torch.Tensor.to, dtype=dtype)
        for dtype in (torch.float64, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64)
    },
    **{f"holds {value}": with_value(value) for value in (-100, -1, 2, 99)},
    "starts with -1": with_value(-1, 0),
    "huge": lambda x: with_value(2**40)(x) if x.dtype == torch.int64 else x,
    "NaN": lambda x: with_value(torch.nan)(x.float()) if not x.is_floating_point() else x,
}
OTHER_FAULTS = {repr(value): (lambda _, value=value: value) for value in (-1, 0, 1, 3, 0.5, "x", [1], float("nan"))}
CASES = {}


def case(build):
    """`build` gives the valid arguments, the function and its reference. valid_input.py has a rule of its name."""
    CASES[build.__name__] = functools.cache(build)


def whole(x):
    """Indices that plain indexing may be trusted with."""
    x = torch.as_tensor(x, device=DEVICE)
    assert x.dtype != torch.bool
    assert ((x >= 0) & (x == x.long())).all()
    return x.long()


def flags(mask):
    assert ((mask == 0) | (mask == 1)).all()
    return mask != 0


MASK = tensor([[1, 1, 1, 1], [0, 1, 1, 0], [1, 1, 1, 0]])


def real_tokens(mask):
    assert mask.ndim == 2
    assert (mask >= 0).all()
    return mask != 0


@case
def unpadding():
    def reference(hidden_states, attention_mask):
        return hidden_states[real_tokens(attention_mask)], attention_mask.flatten().nonzero()[:, 0]

    return {"hidden_states": randn(3, 4, 5), "attention_mask": MASK}, lambda **a: unpad_input(**a)[:2], reference


@case
def padding():
    def reference(hidden_states, indices, batch, seqlen):
        assert len(indices.unique()) == len(indices)
        rows = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
        return rows.index_copy(0, whole(indices), hidden_states).view(batch, seqlen, *hidden_states.shape[1:])

    return {"hidden_states": randn(3, 5), "indices": tensor([0, 5, 3]), "batch": 2, "seqlen": 3}, pad_input, reference


@case
def indexing():
    arguments = {"input": randn(6, 2, 3), "indices": tensor([4, 0, 4, 1])}
    return arguments, index_first_axis, lambda input, indices: input.index_select(0, whole(indices))


@case
def layout_from_a_mask():
    def function(mask, position_ids, x):
        layout = SequenceLayout.from_mask(mask, position_ids)
        return layout.unpad(x), layout.pad(layout.unpad(x))

    def reference(mask, position_ids, x):
        out = torch.zeros_like(x)
        out[real_tokens(mask)] = x[real_tokens(mask)]
        return x[real_tokens(mask)], out

    return {"mask": MASK, "position_ids": tensor([[0, 1, 2, 3]] * 3), "x": randn(3, 4, 2)}, function, reference


@case
def attention():
    def function(q, k, v, cu_seqlens, **options):
        return varlen_attention(q, k, v, SequenceLayout.from_cu_seqlens(cu_seqlens), **options)

    def reference(q, k, v, cu_seqlens, **options):
        lengths = whole(whole(cu_seqlens).diff()).tolist()
        assert all(value > 0 for value in options.values())
        return oracle(q, k, v, lengths, lengths, **options)

    qkv = {"q": randn(7, 4, 8), "k": randn(7, 2, 8), "v": randn(7, 2, 8)}
    return {**qkv, "cu_seqlens": tensor([0, 2, 7]), "window": 3, "scale": 0.3, "softcap": 4.0}, function, reference


@case
def angles():
    def function(x, position_ids, dim, base):
        return RotaryEmbedding(dim, base=base)(x, position_ids)

    def reference(x, position_ids, dim, base):
        half = whole(position_ids)[..., None] * base ** -(torch.arange(0, dim, 2, device=DEVICE) / dim)
        return torch.cat((half, half), -1).cos(), torch.cat((half, half), -1).sin()

    return (
        {"x": randn(2, 3, 8), "position_ids": tensor([[0, 1, 2], [5, 6, 9]]), "dim": 8, "base": 100},
        function,
        reference,
    )


@case
def rotation():
    def reference(q, k, cos, sin, position_ids):
        if cos.ndim != 3:
            cos, sin = (table.flatten(0, -2)[whole(position_ids)] for table in (cos, sin))
        half = cos.shape[-1] // 2

        def turn(x):
            a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
            return torch.cat((torch.cat((a, b), -1) * cos[:, None] + torch.cat((-b, a), -1) * sin[:, None], rest), -1)

        return turn(q), turn(k)

    tensors = {"q": randn(2, 4, 3, 8), "k": randn(2, 2, 3, 8), "cos": randn(7, 8), "sin": randn(7, 8)}
    return {**tensors, "position_ids": tensor([[0, 1, 2], [3, 5, 6]])}, apply_rotary_pos_emb, reference


@case
def position_check():
    def reference(position_ids, limit, mask):
        real = real_tokens(mask)[:, mask.shape[1] - position_ids.shape[1] :]
        bad = (position_ids < 0) | (position_ids >= limit)
        assert not (bad & real).any()
        return position_ids.masked_fill(bad, 0)

    return {"position_ids": MASK.cumsum(1) - 1, "limit": 4, "mask": MASK}, check_position_ids, reference


@case
def loss():
    def reference(input, linear_weight, target, linear_bias, weight, **options):
        logits = F.linear(input, linear_weight, linear_bias).double()
        value = F.cross_entropy(
            logits.reshape(-1, logits.shape[-1]), target.long().flatten(), weight.double(), **options
        )
        return value.nan_to_num() if not weight[target[target != options["ignore_index"]].long()].any() else value

    tensors = {"input": randn(2, 3, 4), "linear_weight": randn(5, 4), "target": tensor([[0, 4, -100], [1, 1, 2]])}
    classes = {"linear_bias": randn(5), "weight": randn(5).abs()}
    options = {"reduction": "sum", "ignore_index": -100, "label_smoothing": 0.1}
    return tensors | classes | options, linear_cross_entropy, reference


def each_snapshot(layer, x, edges, mask, edge_mask, edge_attr):
    """`by_hand` over any leading axes."""
    edges, leading = whole(edges), x.shape[:-2]
    assert edges.numel() == 0 or edges.max() < x.shape[-2]
    if x.numel() == 0:
        return x.new_zeros(*x.shape[:-1], layer.attn[0].numel() if layer.concat else layer.attn.shape[2])
    tails = (x.shape[-2:], x.shape[-2:-1], edges.shape[1:], (edges.shape[1], 2))
    parts = (x, flags(mask), flags(edge_mask), edge_attr.to(x.dtype))
    rows = (
        part.expand(*leading, *tail).reshape(leading.numel(), *tail) for part, tail in zip(parts, tails, strict=True)
    )
    return torch.stack([by_hand(layer, own, edges, *rest) for own, *rest in zip(*rows, strict=True)]).view(
        *x.shape[:-1], -1
    )


@case
def graph_layer():
    layer = randomised(GATv2(3, 4, 2, edge_dim=2))
    arguments = {"x": randn(2, NODES, 3), "edges": EDGES, "mask": randn(2, NODES) > -1}
    arguments |= {"edge_mask": randn(8) > -1, "edge_attr": randn(2, 8, 2)}
    return arguments, lambda x, edges, **rest: layer(x, edges, **rest), functools.partial(each_snapshot, layer)


@case
def graph_and_dgl_wrapper():
    layer = randomised(GATv2Conv(3, 4, 2))

    def reference(edges, num_nodes, feat):
        assert feat[..., 0].numel() == num_nodes
        assert (whole(edges) < num_nodes).all()
        return by_hand(layer, feat.reshape(num_nodes, 3), whole(edges)).view(num_nodes, 2, 4)

    arguments = {"edges": EDGES, "num_nodes": NODES, "feat": randn(NODES, 3)}
    return (
        arguments,
        lambda edges, num_nodes, feat: layer(Graph(edges, num_nodes, self_loops="ensure"), feat),
        reference,
    )


@case
def encoder():
    model = randomised(TemporalGATEncoder(3, 16, 2, Graph(EDGES, NODES), dropout=0.0, num_heads=2, mix_state=False))

    def reference(x, hidden, cell, node_ids, mask, last_steps):
        if x.ndim == 4:  # A batch of one window.
            return reference(x[0], hidden, cell, node_ids, mask[0], last_steps)[None]
        ids, real = whole(node_ids), flags(mask)
        real = real[:, None].expand(x.shape[:2]) if real.ndim == 1 else real
        state = [part.float().contiguous() * (real[:, :1] if mask.ndim == 1 else 1) for part in (hidden, cell)]
        sequence = model.lstm((model.pre_fc(x).relu() * real[..., None]).transpose(0, 1), state)[0]
        steps = []
        for own, seen in zip(sequence[-last_steps:], real.T[-last_steps:], strict=True):
            nodes = own.new_zeros(NODES, 16).index_copy(0, ids, own), seen.new_zeros(NODES).index_copy(0, ids, seen)
            exists = seen if mask.ndim == 1 else torch.ones_like(seen)
            present = seen.new_zeros(NODES).index_copy(0, ids, exists)
            steps.append(model.fc(by_hand(model.gnn, nodes[0], EDGES, present, sends=nodes[1])[ids]) * exists[:, None])
        return torch.stack(steps, 1)

    arguments = {"x": randn(4, 3, 3), "hidden": randn(1, 4, 16), "cell": randn(1, 4, 16), "last_steps": 2}
    arguments |= {"node_ids": tensor([3, 0, 1, 4]), "mask": randn(4, 3) > -1}
    return arguments, lambda x, hidden, cell, **rest: model(x, (hidden, cell), **rest)[0], reference


@case
def patched_model():
    stock, patched = llamas.pair()

    def function(**arguments):
        out = patched(**arguments)
        return out.logits, out.loss

    def reference(input_ids, attention_mask, position_ids, labels):
        positions, logits, terms = position_ids.expand_as(input_ids), torch.zeros(*input_ids.shape, 61).to(DEVICE), []
        for row, numbers in enumerate(attention_mask):
            columns = real_tokens(numbers[None])[0].nonzero()[:, 0]
            own, marks = positions[row, columns].long(), numbers[columns].long()
            starts = marks.diff() != 0 if attention_mask.max() > 1 else (own.diff() < 0) | (own[1:] == 0)
            for part in columns.tensor_split((starts.nonzero()[:, 0] + 1).tolist()) if len(columns) else ():
                ids = whole(input_ids[row, part])[None]
                logits[row, part] = llamas.freely(stock, ids, ids * 0 + 1, whole(positions[row, part])[None]).logits[0]
                ends = part[-1] == columns[-1] and part[-1] + 1 < len(numbers)
                terms += [(row, column) for column in part[: None if ends else -1]]
        counted = [F.cross_entropy(logits[r, c], whole(labels[r, c + 1])) for r, c in terms if labels[r, c + 1] != -100]
        return logits, sum(counted, logits.new_zeros(())) / max(len(counted), 1)

    ids = tensor([[5, 6, 7, 8], [0, 9, 3, 0], [4, 4, 2, 0]])
    arguments = {"input_ids": ids, "attention_mask": MASK, "position_ids": tensor([[0, 1, 2, 3]] * 3)}
    return arguments | {"labels": ids.masked_fill(MASK == 0, -100)}, function, reference


@case
def guarded_model():
    stock = generators.build("gpt2")
    guarded = copy.deepcopy(stock)
    guard_indices(guarded)

    def function(input_ids, position_ids):
        if torch.is_tensor(input_ids) and (input_ids.ndim != 2 or not input_ids.numel()):
            raise SafeOpsError("A guard serves any model, and leaves the shape of its input to that model.")
        return guarded(input_ids, position_ids=position_ids).logits

    def reference(input_ids, position_ids):
        return stock(whole(input_ids), position_ids=whole(position_ids)).logits

    arguments = {"input_ids": tensor([[3, 4, 5], [6, 7, 8]]), "position_ids": tensor([[0, 1, 2], [4, 5, 6]])}
    return arguments, function, reference


@case
def evaluation():
    model, words = generators.build("t5"), generators.tokenizer()

    def function(**options):
        return [result := evaluate(model, words, progress=False, **options).predictions, len(result)]

    def reference(inputs, references, prefix, max_new_tokens, num_beams, **unused):
        texts = [prefix + text for text in inputs]
        return [generators.alone(model, texts, max_new_tokens=max_new_tokens, num_beams=num_beams), len(references)]

    options = {"prefix": "w1 ", "max_new_tokens": 3, "num_beams": 2, "token_budget": 50, "bootstrap": 2, "seed": 1}
    return {"inputs": ["w2 w3", "w4"], "references": ["w5", "w6"], "metrics": ["chrf"], **options}, function, reference


@case
def memory_floor():
    def reference(model, optimizer, tokens, shards):
        assert min(tokens, shards - 1) >= 0
        return [36 * 60 // shards + max(12 * 60 // shards, 4 * 60 * tokens)]  # The gradients or the logits.

    arguments = {"model": torch.nn.Linear(3, 60, bias=False), "optimizer": "adam", "tokens": 2, "shards": 2}
    return arguments, lambda **a: [estimate_memory(**a).total_bytes], reference


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert actual == expected
        return
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        kind = torch.complex128 if ours.is_complex() else torch.float64
        scale = theirs.to(kind).abs().nan_to_num().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours.to(kind), theirs.to(kind), rtol=0, atol=1e-4 * scale + 1e-7, equal_nan=True)


def with_faults(name, faults):
    valid = CASES[name]()[0]
    return valid | {argument: (TENSOR_FAULTS | OTHER_FAULTS)[fault](valid[argument]) for argument, fault in faults}


def is_valid(name, faults):
    return getattr(valid_input, name)(**with_faults(name, faults))


def check(name, faults):
    valid, function, reference = CASES[name]()
    arguments = with_faults(name, faults)
    if is_valid(name, faults):
        assert_same(function(**arguments), reference(**arguments))
    else:
        with pytest.raises(SafeOpsError):
            function(**arguments)
        assert_same(function(**valid), expected_for(name))


@functools.cache
def expected_for(name):
    valid, _, reference = CASES[name]()
    return reference(**valid)


@functools.cache
def faults_of(name):
    kinds = {key: TENSOR_FAULTS if torch.is_tensor(value) else OTHER_FAULTS for key, value in CASES[name]()[0].items()}
    return [(argument, fault) for argument, own in kinds.items() for fault in own]


@functools.cache
def harmless_faults_of(name):
    return [fault for fault in faults_of(name) if is_valid(name, [fault])]


@torch.no_grad()
def check_all(name, combinations):
    failures = []
    for faults in combinations:
        try:
            check(name, faults)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{faults}: {type(error).__name__}: {str(error)[:120]!r}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", CASES)
def test_every_single_fault(name):
    assert is_valid(name, [])
    check_all(name, [[fault] for fault in faults_of(name)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_fault_in_several_arguments(name):
    """Such changes often fit each other, as when every argument has no rows."""
    combinations = []
    for fault in TENSOR_FAULTS:
        each = [pair for pair in faults_of(name) if pair[1] == fault]
        combinations += [own for size in range(2, len(each) + 1) for own in itertools.combinations(each, size)]
    check_all(name, combinations)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=5 * settings().max_examples)
@given(st.data())
def test_several_faults_at_once(name, data):
    # Drawn from all faults alone, nearly every list would hold an invalid one.
    faults = st.sampled_from(harmless_faults_of(name)) | st.sampled_from(faults_of(name))
    with torch.no_grad():
        check(name, data.draw(st.lists(faults, min_size=2, max_size=3)))
