"""What the ranks of DDP, FSDP2 and DeepSpeed tests share."""

import os

import torch
import torch.distributed as dist
import torch.distributed.fsdp

from tests.support import join_ranks


def join(engine):
    rank = join_ranks()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", DS_ACCELERATOR="cpu")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Read, but never used: the group exists.
    if engine == "deepspeed":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Skips a long C++ build.
    return rank


def zero_config(stage):
    # With no threshold even these small weights are released after each call, as large ones are.
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "reduce_bucket_size": 4096,
            "allgather_bucket_size": 4096,
        },
    }


def fully_shard(model, *units):
    for unit in (*units, model):
        dist.fsdp.fully_shard(unit, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    return model


def whole(parameter):
    """A copy of a weight, however it is sharded."""
    if hasattr(parameter, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()
    with torch.no_grad():
        return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter.clone()
