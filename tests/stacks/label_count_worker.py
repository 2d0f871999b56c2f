"""One of two gloo ranks: a Trainer step on left-padded rows, under DDP and accumulation."""

import sys

import torch.distributed as dist

from safeops.llama import patch_flash_attn
from tests.llama.models import build
from tests.stacks import engines
from tests.stacks.test_label_count import after_one_step, left_padded, trainer
from tests.stacks.training import assert_same_steps

if __name__ == "__main__":
    engines.join("torch")
    patched = patch_flash_attn(build())
    run = trainer(patched, sys.argv[4], left_padded, use_cpu=True, average_tokens_across_devices=True)
    assert run.args.world_size == 2
    run.train()
    assert_same_steps(build(), after_one_step(build())[0], patched)
    dist.destroy_process_group()
    print("matched")
