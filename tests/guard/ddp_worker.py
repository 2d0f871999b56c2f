"""One rank of a guarded DDP step, and then of a batch with a bad label."""

import copy

import pytest
import torch

from safeops import InputError
from safeops.guard import guard_indices
from tests.guard.models import IDS, TINY
from tests.support import join_ranks

rank = join_ranks()
stock = TINY["GPT2"]().eval()
guarded = copy.deepcopy(stock)
guard_indices(guarded)
wrapped = [torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) for model in (stock, guarded)]
for model in wrapped:
    model(IDS + rank, labels=IDS).loss.backward()
assert all(torch.equal(a.grad, b.grad) for a, b in zip(stock.parameters(), guarded.parameters(), strict=True))
with torch.no_grad(), pytest.raises(InputError, match=r"in DistributedDataParallel\.module"):
    wrapped[1](IDS, labels=IDS + 50)
torch.distributed.destroy_process_group()
