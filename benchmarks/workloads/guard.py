"""What the guard adds to a training step."""

import functools

import torch
import transformers

from benchmarks.workloads.setting import DEVICE, SMOKE, Workload, by_size
from safeops.guard import guard_indices


def training_step(guarded):
    """The forward, loss and backward of distilgpt2's architecture at 8 x 256, on random weights."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=6, n_embd=24 if SMOKE else 768, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(DEVICE)
    ids = torch.randint(config.vocab_size, (8, by_size(256, 32, 8)), device=DEVICE)
    if guarded:
        guard_indices(model)

    def step():
        torch.manual_seed(0)  # Both sides drop the same units.
        model.zero_grad()
        loss = model(ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        loss.backward()
        return loss.detach(), model.transformer.wpe.weight.grad

    return step


WORKLOADS = {
    "guard-train": Workload(
        {"safeops": functools.partial(training_step, True), "unguarded": functools.partial(training_step, False)}
    )
}
