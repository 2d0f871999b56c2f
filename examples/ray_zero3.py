"""Train a LLaVA-style model with Ray Train and DeepSpeed ZeRO-3, on two CPU workers.

The model has its own layer loop, which hands each layer a 4-D mask: the input on which the usual
flash-attention monkey patch asks for hundreds of GiB. Each run is checked against one unpatched process.

    pip install "ray[train]" deepspeed
    python examples/ray_zero3.py
"""

import argparse
import copy
import os
import tempfile

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

from safeops.llama import patch_flash_attn, patch_info

IMAGE, WORKERS, STEPS, WIDTH = -200, 2, 3, 64


class OwnLoop(LlamaModel):
    def forward(self, inputs_embeds, attention_mask):
        x, length = inputs_embeds, inputs_embeds.shape[1]
        visible = torch.ones(length, length, dtype=torch.bool).tril() & attention_mask.bool()[:, None, None]
        mask = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(x.dtype).min)
        positions = torch.arange(length)[None]
        angles = {"position_embeddings": self.rotary_emb(x, positions)} if hasattr(self, "rotary_emb") else {}
        for layer in self.layers:
            x = checkpoint(lambda x, layer=layer: layer(x, mask, positions, **angles), x, use_reentrant=True)
            x = x[0] if isinstance(x, tuple) else x
        return self.norm(x)


class Captioner(LlamaForCausalLM):
    def __init__(self, config):
        super(LlamaForCausalLM, self).__init__(config)
        self.model = OwnLoop(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask, images):
        """Each row starts with IMAGE, which stands for its image's rows."""
        words = self.model.embed_tokens(input_ids[:, 1:])
        lengths = (attention_mask.sum(1) - 1).tolist()
        rows = [torch.cat((image, own[:n])) for image, own, n in zip(images, words, lengths, strict=True)]
        targets = [
            F.pad(ids[1 : n + 1], (images.shape[1], 0), value=-100) for ids, n in zip(input_ids, lengths, strict=True)
        ]
        mask = pad_sequence([torch.ones_like(own) for own in targets], batch_first=True)
        logits = self.lm_head(self.model(pad_sequence(rows, batch_first=True), mask))
        return F.cross_entropy(logits[:, :-1].mT, pad_sequence(targets, batch_first=True, padding_value=-100)[:, 1:])


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return Captioner(LlamaConfig(vocab_size=100, initializer_range=0.1, **sizes))


def batch(step, rank):
    generator = torch.Generator().manual_seed(WORKERS * step + rank)
    ids = torch.randint(100, (4, 24), generator=generator).index_fill(1, torch.tensor(0), IMAGE)
    mask = (torch.arange(24) < torch.randint(3, 25, (4, 1), generator=generator)).long()
    return ids, mask, torch.randn(4, 8, WIDTH, generator=generator)


def train_on_worker(config):
    import deepspeed
    import ray.train
    from deepspeed.ops import __compatible_ops__

    model = config["model"]
    if model is None:
        patch_flash_attn()  # Without a model it covers this process only, so it belongs in the worker function.
        model = build()
    __compatible_ops__["deepspeed_shm_comm"] = False  # Skips a long C++ build on a CPU.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    settings = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings | {"zero_optimization": zero})[0]
    rank, losses = ray.train.get_context().get_world_rank(), []
    for step in range(STEPS):
        loss = engine(*batch(step, rank))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if rank == 0:
            torch.save((losses, patch_info(model).path, copy.deepcopy(model.state_dict())), config["result"])


def train_unpatched():
    model, losses = build(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(STEPS):
        each = [model(*batch(step, rank)) for rank in range(WORKERS)]
        (sum(each) / WORKERS).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each[0].item())
    return losses, model.state_dict()


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    expected_losses, expected_weights = train_unpatched()
    ray.init(num_cpus=WORKERS + 1, include_dashboard=False)
    # A model that was patched in the driver stays patched when Ray pickles it to a worker.
    for where, model in (("driver", patch_flash_attn(build())), ("worker", None)):
        with tempfile.TemporaryDirectory() as folder:
            result = os.path.join(folder, "result.pt")
            TorchTrainer(
                train_on_worker,
                train_loop_config={"model": model, "result": result},
                scaling_config=ScalingConfig(num_workers=WORKERS),
                run_config=RunConfig(storage_path=folder),
            ).fit()
            losses, path, weights = torch.load(result)
        torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
        torch.testing.assert_close(dict(weights), dict(expected_weights), rtol=1e-4, atol=1e-5)
        print(f"Patched in the {where}, on the {path} path: losses and weights equal one unpatched process's.")
    ray.shutdown()


if __name__ == "__main__":
    main()
