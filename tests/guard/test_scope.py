"""What a guard covers, and what it works beside."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from safeops import InputError, PositionError, UnsupportedError
from safeops._core import backends
from safeops.guard import guard_indices
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.guard import programs
from tests.guard.models import IDS, MASK, TINY, llama
from tests.support import DEVICE, ROOT, randn, run_python, run_ranks, tensor
from tools import simcuda

can_compile = pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")


class Picker(nn.Module):
    def forward(self, index):
        return torch.ones(3, device=index.device)[index]


def is_checked(call):
    """On the CPU, where an index that is not checked does no harm."""
    with pytest.raises(IndexError) as caught:
        call(torch.tensor([3]))
    return isinstance(caught.value, InputError)


def test_a_model_is_covered_however_it_is_called_and_nothing_else_is():
    model, other = nn.Sequential(Picker()), nn.Sequential(Picker())
    with guard_indices(model):
        assert all(map(is_checked, (model, model.forward, model[0])))
        assert not any(map(is_checked, (other, other.forward, torch.ones(3).take)))
    assert not is_checked(model)
    assert vars(model[0]).keys() == vars(other[0]).keys()


def test_guards_nest_and_end_in_any_order():
    model = Picker()
    first, second, block = guard_indices(model), guard_indices(model), guard_indices()
    first.remove()
    first.remove()
    assert is_checked(torch.ones(3).take)
    block.remove()
    assert (is_checked(model), is_checked(torch.ones(3).take)) == (True, False)
    second.remove()
    assert not is_checked(model)


def test_copies_have_guards_of_their_own():
    model = nn.Sequential(Picker())
    with guard_indices(model):
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        copied = {}
        copy.deepcopy(model[0], copied)
        assert id(model) not in copied  # A layer does not take its model along.
    assert all(map(is_checked, twins))
    assert not is_checked(copy.deepcopy(model))


@pytest.mark.parametrize("name", ["GPT2", "OPT", "Bert"])
def test_no_part_of_a_guarded_model_holds_the_rest(name):
    model = TINY[name]()
    sizes = [len(pickle.dumps(part)) for part in model.modules()]
    guard_indices(model)
    for part, size in zip(model.modules(), sizes, strict=True):
        assert len(pickle.dumps(part)) < size + 600 + 100 * len(list(part.modules()))
    table, others = model.get_input_embeddings(), [weakref.ref(part) for part in model.modules()]
    del model, part
    gc.collect()
    assert {part() for part in others} == {None, table}
    with pytest.raises(InputError, match="has 50 rows"):
        pickle.loads(pickle.dumps(table))(torch.tensor([50]))


def test_a_copy_of_a_guard_belongs_to_the_copy_of_its_model():
    model = nn.Sequential(Picker(), nn.Embedding(3, 2))
    with guard_indices(model) as guard:
        twin, twins_guard = copy.deepcopy((model, guard))
        twins_guard.remove()
        assert [is_checked(each[n]) for each in (model, twin) for n in (0, 1)] == [True, True, False, False]


def test_a_direct_forward_is_covered_and_an_interrupt_ends_it():
    class Model(Picker):
        def generate(self, index):
            if index is None:
                raise KeyboardInterrupt
            return torch.ones(3)[index]

    model, other = Model(), Model()
    with guard_indices(model):
        with pytest.raises(KeyboardInterrupt):
            model.generate(None)
        calls = model.forward, model.generate, other.forward, other.generate, torch.ones(3).take
        assert list(map(is_checked, calls)) == [True, True, False, False, False]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_the_last_guard_leaves_every_class_as_it_was():
    """In a process of its own, since other tests leave guards on."""
    program = """
import torch
from safeops.guard import guard_indices
from tests.guard.test_scope import Picker

def functions():
    return torch.nn.Module.__call__, Picker.forward, dict(vars(torch.functional))

before, model = functions(), Picker()
with guard_indices(model), guard_indices(model), guard_indices():
    assert functions() != before
assert functions() == before
"""
    run_python("-c", program)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_another_instance_of_a_guarded_class_can_be_scripted_and_traced():
    model, index = programs.Scripted(), torch.tensor([0, 2])
    with guard_indices(programs.Scripted()), guard_indices():
        for converted in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
            assert torch.equal(converted(index), model(index))


@pytest.mark.parametrize("guard_first", [False, True])
@pytest.mark.parametrize("unguard_first", [False, True])
def test_the_guard_and_the_patch_come_and_go_in_any_order(guard_first, unguard_first):
    model = llama().train()
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100), "use_cache": False}
    guard = guard_indices(model) if guard_first else None
    patch_flash_attn(model)
    guard = guard or guard_indices(model)
    expected = model(**batch).loss
    assert patch_info(model).path == "whole_stack"
    for undo in (guard.remove, lambda: unpatch(model))[:: 1 if unguard_first else -1]:
        undo()
    with guard_indices(patch_flash_attn(model)):
        assert torch.equal(model.forward(**batch).loss, expected)
    unpatch(model)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*(torch.jit|without torch.compile)")
@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_guarded_model_trains_to_the_same_weights(name):
    assert programs.train(name) == programs.train(name, guard_indices)


def test_clamping_needs_a_model():
    with pytest.raises(InputError, match="Pass the model too"):
        guard_indices(on_invalid_position="clamp")


def test_threads():
    model, ready = Picker(), threading.Barrier(4, timeout=60)

    def work(call):
        ready.wait()
        return {is_checked(call) for _ in range(10)}

    with ThreadPoolExecutor(4) as pool:
        with guard_indices(model):
            assert list(pool.map(work, [model, Picker()] * 2)) == [{True}, {False}] * 2
        with guard_indices():
            assert list(pool.map(work, [Picker()] * 4)) == [{True}] * 4
        assert list(pool.map(work, [model] * 4)) == [{False}] * 4


@pytest.mark.parametrize("whole", [False, True], ids=["model", "block"])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_training_with_dropout_and_autocast_gives_the_same_bits(whole, reentrant):
    model = TINY["GPT2"]().to(DEVICE)
    if reentrant is not None:
        if transformers.__version__ < "4.35":
            pytest.skip("this release has one kind of checkpointing, and no options")
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})

    def step(labels=IDS):
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(IDS, attention_mask=MASK, labels=labels, use_cache=False).loss
        loss.backward()
        return loss, [weight.grad for weight in model.parameters()], torch.rand(1, device=DEVICE)

    expected = step()
    with guard_indices(None if whole else model):
        with pytest.raises(InputError, match="there are 50 classes"):
            step(IDS + 50)
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)


@pytest.mark.cpu_only
def test_a_garbage_collection_during_a_check_spares_tensors_that_autograd_holds():
    """In a process of its own, since torch 2.1 would go on to use freed memory."""
    program = """
import gc, torch
from safeops.guard import guard_indices
from safeops.guard import _operators

check, x = _operators._check, torch.ones(3, requires_grad=True)
_operators._check = lambda *args: (gc.collect(), check(*args))
gc.disable()
cycle = [x + 1]
cycle[0].name_of_mine, y = "kept", cycle[0].sin()
cycle.append(cycle)
del cycle
with guard_indices():
    x.detach().take(torch.tensor([0]))
print(y.grad_fn._saved_self.name_of_mine)
"""
    assert run_python("-c", program).strip() == "kept"


def test_the_guard_keeps_no_activation_alive():
    class Model(nn.Module):
        def forward(self, index):
            x = torch.ones(3)
            first = weakref.ref(x)
            x = x[index]
            return first()

    class Reader(nn.Module):
        def forward(self, index):
            names = locals()
            torch.ones(3)[index]
            return names["index"]

    model, reader, index = Model(), Reader(), torch.tensor([0])
    with guard_indices(model), guard_indices(reader):
        assert model(index) is None
        assert reader(index) is index


def test_sampling_gives_the_same_tokens():
    model = llama().eval()

    def sample():
        torch.manual_seed(0)
        return model.generate(IDS, attention_mask=MASK, do_sample=True, top_p=0.9, max_new_tokens=6)

    expected = sample()
    with guard_indices(model):
        assert torch.equal(sample(), expected)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torch_keeps_its_fused_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x = torch.randn(2, 4, 8)
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=MASK.flip(1) == 0)
        assert (expected[1, 2:] == 0).all()  # Only the fused path leaves zeros.
        with guard_indices(), guard_indices(model):
            assert torch.equal(model(x, src_key_padding_mask=MASK.flip(1) == 0), expected)


def test_a_custom_backward_is_checked():
    class Reads(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad[tensor([0, 2])])

    with guard_indices(), pytest.raises(InputError, match="2 at index 1"):
        Reads.apply(randn(2, grad=True)).sum().backward()


def test_per_sample_gradients():
    model = nn.Embedding(50, 4).to(DEVICE)

    def gradients(ids):
        def loss(weight, row):
            return F.cross_entropy(torch.func.functional_call(model, {"weight": weight}, row), row % 4)

        return torch.vmap(torch.func.grad(loss), (None, 0))(model.weight.detach(), ids)

    expected = gradients(IDS)
    with guard_indices(model):
        assert torch.equal(gradients(IDS), expected)
        with pytest.raises(InputError, match="has 55 at"):
            gradients(IDS + 50)


def test_a_table_that_was_given_a_larger_weight():
    model = TINY["GPT2"]().to(DEVICE).eval()
    model.transformer.wte.weight, model.transformer.wpe.weight = (nn.Parameter(randn(n, 32)) for n in (60, 16))
    ids = IDS + 50
    expected = model(ids, position_ids=IDS + 6).logits
    with guard_indices(model):
        assert torch.equal(model(ids, position_ids=IDS + 6).logits, expected)
        with pytest.raises(InputError, match="has 60 rows"):
            model(ids + 1)


@pytest.mark.cpu_only
def test_a_model_on_the_meta_device():
    model, ids = TINY["Bert"]().to("meta"), IDS.to("meta")
    with guard_indices(model):
        assert model.bert.embeddings(ids).shape == (2, 4, 32)


@can_compile
@pytest.mark.cpu_only
def test_export_leaves_the_checks_out_and_refuses_to_leave_out_clamping():
    model = nn.Sequential()
    model.add_module("wpe", nn.Embedding(10, 4))
    with guard_indices(model):
        assert torch.equal(torch.export.export(model, (IDS,), strict=False).module()(IDS), model(IDS))
    with guard_indices(model, on_invalid_position="clamp"), pytest.raises(UnsupportedError, match="Remove the guard"):
        torch.export.export(model, (IDS,), strict=False)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_ids():
    model = nn.Embedding(10, 4)
    with guard_indices(model):
        assert torch.equal(model(torch.nested.nested_tensor([IDS[0], IDS[1, :2]]))[1], model(IDS[1, :2]))
        with pytest.raises(InputError, match="has 10 at"):
            model(torch.nested.nested_tensor([IDS[0], IDS[1] + 1]))


@can_compile
@pytest.mark.cpu_only
def test_a_tensor_that_wraps_others():
    from torch.testing._internal.two_tensor import TwoTensor

    model = nn.Embedding(10, 4)
    with guard_indices(model), guard_indices():
        assert torch.equal(model(TwoTensor(IDS, IDS - 1)).b, model(IDS - 1))
        with pytest.raises(InputError, match="has 10 at"):
            model(TwoTensor(IDS, IDS + 1))


@pytest.mark.simulated
def test_nothing_syncs_while_a_cuda_graph_is_captured(monkeypatch):
    model, positions = TINY["GPT2"]().to(DEVICE).transformer, torch.arange(4, device=DEVICE)[None]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with simcuda.counting() as stock:
        model(IDS, position_ids=positions)
    with guard_indices(model), simcuda.counting() as guarded:
        model(IDS, position_ids=positions)
    assert guarded.syncs == stock.syncs


@pytest.mark.cpu_only
def test_a_lora_wrapper_that_calls_forward_directly():
    peft = pytest.importorskip("peft", exc_type=ImportError)
    model = llama()
    with guard_indices(model), pytest.raises(InputError, match="there are 50 classes"):
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))(IDS, labels=IDS + 50)


@can_compile
def test_a_block_does_not_break_a_compiled_graph():
    def function(x, index):
        return x[index] * F.one_hot(index, 3)

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend="aot_eager", fullgraph=True), randn(3, 3, grad=True)
    expected = function(x, tensor([2]))
    with guard_indices():
        assert torch.equal(compiled(x, tensor([2])), expected)
        with pytest.raises(InputError, match="3 at index 0"):
            compiled(x, tensor([3]))


@can_compile
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.cpu_only])]
)
def test_a_compiled_model_keeps_its_table_checks(backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Embedding(10, 4), nn.ReLU()).to(DEVICE)
    expected = model(IDS)
    with guard_indices(model):
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        assert torch.equal(compiled(IDS), expected)
        with pytest.raises(InputError, match="0 has 10 rows"):
            compiled(IDS + 1)


@can_compile
def test_like_layers_still_share_one_graph():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)

        def forward(self, ids):
            return self.table(ids).argmax(-1)

    def backend(graph, inputs):
        return graphs.append(graph) or graph.forward

    model, graphs = nn.Sequential(Layer(), Layer(), Layer()).to(DEVICE), []
    torch.compiler.reset()
    for layer in model:
        layer.compile(backend=backend)
    model(IDS)
    stock = len(graphs)
    torch.compiler.reset()
    with guard_indices(model):
        model(IDS)
        assert len(graphs) == 2 * stock
        with pytest.raises(InputError, match=r"0\.table has 10 rows"):
            model(IDS + 1)


@can_compile
@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2", "GPTJ", "OPT", "Roberta"])
def test_a_compiled_transformer_is_checked_without_a_further_break(name):
    def compiled():
        graphs = []
        torch.compiler.reset()
        return torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward), graphs

    model, positions = TINY[name]().to(DEVICE).eval(), MASK.cumsum(1) - 1
    (stock, stock_graphs), inputs = compiled(), {"attention_mask": MASK}
    expected = stock(IDS, position_ids=positions.clamp(min=0), **inputs).logits
    with guard_indices(model):
        guarded, graphs = compiled()
        assert torch.equal(guarded(IDS, position_ids=positions, **inputs).logits[MASK == 1], expected[MASK == 1])
        assert len(graphs) == len(stock_graphs)
        with pytest.raises(InputError, match="resize_token_embeddings"):
            guarded(IDS + 50, position_ids=positions, **inputs)
        with pytest.raises(PositionError, match="12 at row 0, column 3"):
            guarded(IDS, position_ids=positions + 9, **inputs)


@pytest.mark.simulated
def test_data_parallel_replicas():
    model = nn.Sequential(Picker())
    model.register_buffer("anchor", tensor([0.0]))
    with guard_indices(model):
        assert nn.DataParallel(model)(tensor([0, 2])).tolist() == [1, 1]
        with pytest.raises(InputError, match="on cuda:1"):
            nn.DataParallel(model)(tensor([0, 3]))


@pytest.mark.simulated
@pytest.mark.parametrize(("whole", "syncs"), [(False, 4), (True, 3)], ids=["model", "block"])
def test_the_syncs_of_a_training_step(whole, syncs):
    """Two tables and the loss. A model's guard also checks the position ids that it is given, beside the mask."""
    model, counted = TINY["GPT2"]().to(DEVICE), []
    positions = torch.arange(4, device=DEVICE)[None]
    for guard in (contextlib.nullcontext(), None):
        with guard or guard_indices(None if whole else model), simcuda.counting() as counts:
            model(IDS, position_ids=positions, attention_mask=torch.ones_like(IDS), labels=IDS).loss.backward()
        counted.append(counts.syncs)
    assert counted[1] - counted[0] == syncs


@pytest.mark.slow
@pytest.mark.cpu_only
def test_ddp(tmp_path):
    run_ranks("tests.guard.ddp_worker", 2, tmp_path)


STORED = """
import sys, pytest, torch
from safeops import InputError, PositionError
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(ids).logits, expected)
with pytest.raises(InputError, match="embed_tokens has 10 rows"):
    model(ids + 10)
with pytest.raises(PositionError):
    model(ids.repeat(1, 4))
with pytest.raises(InputError, match="there are 10 classes"):
    model(ids, labels=ids + 10)
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_guarded_model_that_release_0_2_0_pickled_opens():
    if not transformers.__version__.startswith("5.27."):
        pytest.skip("the file also pickles the classes of transformers 5.27")
    run_python("-c", STORED, ROOT / "tests/guard/guarded_by_0_2_0.pt")
