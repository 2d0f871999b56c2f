"""The allocator's peak over two real training steps, which `estimate_memory` predicts."""

import contextlib
import gc
import types

import torch

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=1e-3),
    "adamw": torch.optim.AdamW,
    "adamw_fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "adafactor": lambda weights: torch.optim.Adafactor(weights),
}


@contextlib.contextmanager
def allocator_peak(device):
    """After the block, `.bytes` is the most that it held on `device` at once."""
    found = types.SimpleNamespace()
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield found
        found.bytes = torch.cuda.max_memory_allocated() - before
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield found
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    found.bytes = int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def real_peak(build, batch, device, optimizer="adamw", autocast=None, accumulation=False):
    """`build()` makes the model, and `batch` holds its keyword arguments."""
    # cuBLAS takes its workspaces once for each thread, 65 MiB on an H100, and keeps them. Predictions leave those out.
    torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)).to(device)(
        torch.ones(64, 64, device=device)
    ).sum().backward()
    with allocator_peak(device) as peak:
        model = build().to(device).train()
        batch = {name: value.to(device, copy=True) for name, value in batch.items()}
        stepper = OPTIMIZERS[optimizer]([weight for weight in model.parameters() if weight.requires_grad])
        for _ in range(2):
            for _ in range(1 + accumulation):
                with torch.autocast(device.type, autocast, enabled=autocast is not None):
                    loss = model(**batch)
                    loss = loss.sum() if isinstance(loss, torch.Tensor) else loss.loss
                loss.backward()
            stepper.step()
            stepper.zero_grad()
    return peak.bytes
