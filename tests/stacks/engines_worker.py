"""One of two gloo ranks: a patched model's steps under an engine must match one stock process."""

import itertools
import sys

import torch
import torch.distributed as dist
import transformers

from safeops.llama import patch_flash_attn, patch_info, unpatch
from safeops.rope import RotaryEmbedding
from tests.llama.models import LEFT, PACKED, Batch, OwnLoopForCausalLM, alone, build
from tests.llama.test_shared_prefixes import grouped
from tests.stacks import engines
from tests.support import assert_near
from tests.versions import VERSION

FULL, EMPTY = [[1] * 6] * 2, [[0] * 6] * 2


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def wrap(engine, model):
    """What to call, and what takes a step from a loss."""
    if engine.startswith("zero"):
        import deepspeed

        wrapped = deepspeed.initialize(model=model, optimizer=sgd(model), config=engines.zero_config(int(engine[-1])))[
            0
        ]
        return wrapped, lambda loss: (wrapped.backward(loss), wrapped.step())
    if engine == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        tables = [] if model.config.tie_word_embeddings else [model.model.embed_tokens, model.lm_head]
        wrapped = engines.fully_shard(model, *model.model.layers, *tables)
    return wrapped, stepper(model)


def stepper(model):
    optimizer = sgd(model)
    return lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def check(rank, engine, cls, patch_first, fused_loss, checkpointing=False):
    start, stock, model = build(cls), build(cls), build(cls)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if patch_first:
        patch_flash_attn(model, fused_loss=fused_loss)
    (wrapped, step), stock_step = wrap(engine, model), stepper(stock)
    if not patch_first:
        patch_flash_attn(wrapped, fused_loss=fused_loss)
    for grids in ((LEFT, PACKED), (FULL, LEFT), (PACKED, EMPTY), (EMPTY, FULL), (None, LEFT)):
        batches = [grouped() if grid is None else Batch(grid) for grid in grids]  # One rank alone shares a prefix.
        own, expected = batches[rank], [alone(stock, batch)[1] for batch in batches]
        loss = wrapped(own.ids, own.segments, labels=own.labels).loss
        assert patch_info(model).fused_loss == fused_loss, patch_info(model)
        assert_near(loss, expected[rank], 1e-3)
        assert grids[rank] or cls is OwnLoopForCausalLM or patch_info(model).tokens_computed == 22, patch_info(model)
        step(loss)
        stock_step(sum(expected) / 2)
    for (name, before), theirs, ours in zip(
        start.named_parameters(), stock.parameters(), model.parameters(), strict=True
    ):
        assert_near(engines.whole(ours) - before, theirs - before, 1e-3, f"{engine} {cls.__name__} {name}")


def check_budget(rank, engine):
    """One rank has room, or no token at all, while the other runs in parts."""
    start, stock, model = build(), build(), patch_flash_attn(build(), activation_budget="150KiB")
    (wrapped, step), stock_step, long = wrap(engine, model), stepper(stock), [[1] * 12] * 8
    for grids in ((long, LEFT), (FULL, LEFT), (EMPTY, long), ([[1] * 12] * 3, PACKED)):
        batches = list(map(Batch, grids))
        loss = wrapped(batches[rank].ids, batches[rank].segments, labels=batches[rank].labels).loss
        in_parts = grids[rank] is long or (long in grids and engine in ("fsdp2", "zero3"))
        assert (patch_info(model).parts > 1) == in_parts, patch_info(model)
        step(loss)
        stock_step(sum(alone(stock, batch)[1] for batch in batches) / 2)
    for before, theirs, ours in zip(start.parameters(), stock.parameters(), model.parameters(), strict=True):
        assert_near(engines.whole(ours) - before, theirs - before, 1e-3, engine)


def check_construction_in_half_precision():
    """zero.Init partitions a model as it is built, and rounds what torch's factories make meanwhile."""
    import deepspeed

    patch_flash_attn()
    with deepspeed.zero.Init(config_dict_or_path=engines.zero_config(3), dtype=torch.bfloat16):
        rope, model = RotaryEmbedding(96), build(pad_token_id=None)
    unpatch()
    assert torch.equal(rope.inv_freq, RotaryEmbedding(96).inv_freq)
    assert patch_info(model).patched


if __name__ == "__main__":
    library = sys.argv[4]
    rank = engines.join(library)
    for engine in ("zero2", "zero3") if library == "deepspeed" else ("ddp", "fsdp2"):
        for patch_first, fused_loss in itertools.product((True, False), repeat=2):
            check(rank, engine, transformers.LlamaForCausalLM, patch_first, fused_loss, checkpointing=patch_first)
        check(rank, engine, transformers.Gemma2ForCausalLM, True, True)
        check(rank, engine, OwnLoopForCausalLM, True, False)
        if VERSION >= (4, 53):
            check_budget(rank, engine)
    if library == "deepspeed":
        check_construction_in_half_precision()
    dist.destroy_process_group()
    print("matched")
