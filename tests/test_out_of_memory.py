"""The note on an out-of-memory error: programs that fail for unlike reasons on a simulated GPU."""

import gc
import pickle
import re
import subprocess
import sys
import traceback

import pytest
import torch
import transformers
from torch import nn

from safeops._core import torch_private
from safeops._core.notes import add_lazy_note
from safeops.diagnostics.internal import explain_out_of_memory
from safeops.llama import patch_flash_attn
from tests.support import ROOT
from tools import simcuda

MIB = 2**20
CAUSES = {
    "weights": r"The weights alone take",
    "state": r"optimizer state alone take",
    "step": r"The optimizer needs more",
    "process": r"Find the other process",
    "graphs": r"The graphs of \d+ forward passes",
    "tensors": r"Tensors like one of shape",
    "fragmentation": r"is fragmented",
    "evaluation": r"in eval mode with gradients on",
    "long": r"If it is unusually long",
    "logits": r"The logits .*take",
    "activations": r"One pass has saved",
    "request": r"larger than the GPU",
    "unseen": r"No Python object now holds",
}


def note_of(program, limit, *causes):
    """The note, which must name these causes and no other."""
    gc.collect()
    with simcuda.memory_limit(torch.cuda.memory_allocated() + int(limit * MIB)):
        with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
            program()
        note = explain_out_of_memory(caught.value)
    del caught
    assert {name for name, words in CAUSES.items() if re.search(words, note)} == set(causes), note
    return note


def mlp(width=256, layers=1):
    hidden = [part for _ in range(layers - 1) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear(64, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def rows(count=1024):
    return torch.ones(count, 64, device="cuda")


def llama(words=100, layers=4):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=words, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config).cuda()


def text(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().cuda()
    ids = torch.randint_like(mask, 100)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train(model, batches, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for batch in batches:
        loss = model(**batch).loss if isinstance(batch, dict) else model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.simulated
class TestCauses:
    def test_weights_that_do_not_fit(self):
        assert "take 7.1 MiB" in note_of(lambda: mlp(512, 8).cuda(), 4, "weights")

    @pytest.mark.parametrize("limit", [10, 16], ids=["in the backward", "in the step"])
    def test_an_optimizer_that_does_not_fit(self, limit):
        note = note_of(lambda: train(mlp(512, 8).cuda(), [rows(2)]), limit, "state")
        assert re.search(r"alone take 28\.6 MiB, .* Use sharding over 2 devices.* saves 14\.3 MiB", note)

    def test_an_optimizers_temporaries_and_the_advice_works(self):
        note = note_of(lambda: train(mlp(512, 8).cuda(), [rows(2)]), 32, "step")
        assert "in the step of AdamW" in note
        assert "fused=True" in note
        gc.collect()
        with simcuda.memory_limit(torch.cuda.memory_allocated() + 32 * MIB):
            train(mlp(512, 8).cuda(), [rows(2)] * 2, fused=True)

    def test_another_process(self):
        with simcuda.memory_held_elsewhere(15 * MIB):
            assert "15.0 MiB is held outside" in note_of(lambda: train(mlp().cuda(), [rows()]), 16, "process")

    @pytest.mark.parametrize("way", ["sum", "list", "evaluation", "autocast"])
    def test_graphs_that_are_kept(self, way):
        def program():
            model, total, kept = mlp().cuda().train(way != "evaluation"), 0, []
            for _ in range(100):
                with torch.autocast("cuda", torch.bfloat16, enabled=way == "autocast"):
                    out = model(rows()).mean()
                if way == "sum":
                    total += out
                else:
                    kept.append(out)

        note = note_of(program, 16, "graphs")
        assert re.search(r"graphs of earlier passes +1[2-5]\.\d MiB", note)
        assert re.search(rf"came .*at {re.escape(__file__)}:\d+", note)

    def test_graphs_that_are_kept_beside_one_of_another_model(self):
        other = mlp(8, 20).cuda()(rows(2))

        def program():
            model, total = mlp().cuda(), 0
            for _ in range(100):
                total += model(rows()).mean()

        note_of(program, 16, "graphs")
        assert other.grad_fn is not None

    def test_graphs_on_a_torch_that_hides_what_they_saved(self, monkeypatch):
        monkeypatch.setattr(torch_private, "_CAN_READ_SAVED", False)

        def program():
            model, total = mlp().cuda(), 0
            for _ in range(100):
                total += model(rows()).mean()

        note_of(program, 16, "graphs")

    def test_graphs_of_a_tied_language_model(self):
        def program():
            model, total = llama(), 0
            for _ in range(100):
                total += model(**text(32, 32)).loss

        note_of(program, 8, "graphs")

    def test_what_the_error_itself_frees_is_not_guessed_at(self):
        model = mlp().cuda()
        note_of(lambda: [model(rows()).mean() for _ in range(100)], 16, "unseen")

    def test_one_tensor_that_is_larger_than_the_gpu(self):
        assert "The request for 64.0 MiB came at" in note_of(lambda: rows(512)[:, None] * rows(512), 16, "request")

    def test_a_trainer_that_collects_its_logits(self, tmp_path):
        def program():
            arguments = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=2, disable_tqdm=True)
            data = [{"input_ids": [1] * 16, "labels": [1] * 16}] * 200
            transformers.Trainer(llama(words=4000, layers=1), arguments, compute_metrics=lambda _: {}).evaluate(data)

        assert ", 16, 4000)" in note_of(program, 16, "tensors")

    def test_kept_losses_whose_graphs_were_freed_are_not_blamed(self):
        def program():
            model, losses = mlp(layers=4).cuda(), []
            for count in (8, 8, 8, 8, 4096):
                losses.append(model(rows(count)).mean())
                losses[-1].backward()

        note = note_of(program, 16, "activations")
        assert re.search(r"The request for 4\.0 MiB came in \d \(\w+\), given input \(4096, 256\)", note)

    def test_a_layer_that_one_pass_repeats_is_not_many_passes(self):
        def program():
            first, repeated = nn.Linear(64, 256), nn.Sequential(nn.Linear(256, 256), nn.Tanh())
            nn.Sequential(first, *[repeated] * 40).cuda()(rows())

        note_of(program, 16, "activations")

    def test_outputs_that_are_kept_without_graphs(self):
        @torch.no_grad()
        def program():
            model, kept = nn.Linear(64, 256).cuda(), []
            for _ in range(100):
                kept.append(model(rows()))

        assert "shape (1024, 256), 15 in all, hold 15.0 MiB" in note_of(program, 16, "tensors")

    def test_one_evaluation_batch_with_gradients(self):
        note_of(lambda: mlp(layers=8).cuda().eval()(rows(4096)), 16, "evaluation")

    @pytest.mark.parametrize("patched", [False, True])
    def test_one_long_batch(self, patched):
        def program():
            model = patch_flash_attn(llama(), backend="sdpa") if patched else llama()
            with simcuda.skip_kernels():
                train(model, [text(16, 14, 12)] * 3 + [text(15, 700, 12)])

        note = note_of(program, 6, "long")
        assert "3 steps fitted before this batch (input_ids (3, 700))" in note
        assert "longest row has 700 tokens, and its median row 15" in note
        assert "in model.layers." in note

    @pytest.mark.parametrize("limit", [8, 14, 20], ids=["in the head", "in the loss", "in the backward"])
    def test_the_logits(self, limit):
        note = note_of(lambda: train(llama(words=8000, layers=1), [text(128, 128)]), limit, "logits")
        assert "The request for 7.8 MiB" in note

    def test_a_checkpoint_is_not_run_again_and_not_advised_again(self):
        model, calls = llama(layers=8), []
        model.gradient_checkpointing_enable()
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        note = note_of(lambda: train(model, [text(*[64] * 16)]), 4, "activations")
        assert "checkpointing" not in note
        assert len(calls) == 1

    @pytest.mark.parametrize(("unused", "causes"), [("6.00 MiB", ["fragmentation"]), ("1.50 MiB", ["unseen"])])
    def test_fragmentation(self, unused, causes):
        """The simulator has no caching allocator, so this is the message of torch's."""

        def program():
            raise torch.cuda.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 1 has a total capacity of 16.00 MiB of which "
                "0 bytes is free. Of the allocated memory 10.00 MiB is allocated by PyTorch, and "
                f"{unused} is reserved by PyTorch but unallocated."
            )

        note = note_of(program, 16, *causes)
        assert note.startswith("safeops: cuda:1 has")
        assert re.search(r"holder not found +10\.0 MiB", note)


class TestLazyNote:
    @pytest.fixture
    def raised(self, monkeypatch):
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)

        def raised(write):
            kind = type("Full", (RuntimeError,), {})
            add_lazy_note(kind, write)
            assert not hasattr(kind("never raised"), "__notes__")
            with pytest.raises(kind) as caught:
                raise kind("no room")
            return caught.value

        return raised

    def test_it_is_written_once_and_only_when_read(self, raised):
        written = []
        error = raised(lambda error: written.append(error) or "a note")
        assert (str(error), error.args, written) == ("no room", ("no room",), [])
        assert error.__notes__ == pickle.loads(pickle.dumps(vars(error)))["__notes__"] == ["a note"]
        assert written == [error]
        assert ("a note" in "".join(traceback.format_exception(error))) == (sys.version_info >= (3, 11))

    def test_a_note_that_fails_hides_nothing(self, raised):
        assert "could not explain this error: ZeroDivisionError" in raised(lambda _: 1 / 0).__notes__[0]


PROGRAM = """
import sys, torch
from tools import simcuda
limit = simcuda.memory_limit(4 << 20)
limit.__enter__()
try:
    torch.empty(1 << 30, device="cuda")
except torch.cuda.OutOfMemoryError as error:
    print(type(error) is torch.cuda.OutOfMemoryError, len(error.args), "safeops.diagnostics" in sys.modules)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh()).cuda()
kept = []
for _ in range(100):
    kept.append(model(torch.ones(256, 64, device="cuda")).mean())
"""


@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--fused-loss"]])
def test_safeops_run_adds_the_note_and_does_nothing_for_an_error_that_is_caught(flags, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "safeops", "run", *flags, tmp_path / "train.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (1, "True 1 False\n")
    assert re.search(r"OutOfMemoryError: CUDA out of memory.*\nsafeops: cuda:0 has 4\.0 MiB", done.stderr)
    assert re.search(CAUSES["graphs"], done.stderr)
    assert "train.py:13" in done.stderr
