"""One of two gloo ranks: FSDP2 steps on a patched model must match one stock process."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, Batch, alone, build, gradients
from tests.support import assert_near, join_ranks

FULL, EMPTY = [[1] * 6] * 2, [[0] * 6] * 2


def check(rank, patch_first, **options):
    stock, model = build(), build()
    if patch_first:
        patch_flash_attn(model, **options)
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
        fully_shard(unit, mesh=mesh)
    if not patch_first:
        patch_flash_attn(model, **options)
    for grids in ((LEFT, PACKED), (FULL, LEFT), (PACKED, EMPTY)):
        batches = [Batch(grid) for grid in grids]
        own = batches[rank]
        loss = model(own.ids, own.segments, labels=own.labels).loss
        assert patch_info(model).fused_loss == options["fused_loss"]
        assert_near(loss, alone(stock, own)[1])
        expected = gradients(stock, sum(alone(stock, batch)[1] for batch in batches) / 2)
        for name, grad in gradients(model, loss).items():
            assert_near(grad.full_tensor(), expected[name], name=name)


if __name__ == "__main__":
    rank = join_ranks()
    for patch_first in (True, False):
        for fused_loss in (False, True):
            check(rank, patch_first, fused_loss=fused_loss)
    dist.destroy_process_group()
    print("matched")
