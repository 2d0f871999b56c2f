"""Tiny models, ragged batches, and the oracle: stock eager attention, one document at a time."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from safeops._core.calls import parameter_names
from safeops.llama import patch_flash_attn
from tests.support import DEVICE, assert_near, tensor
from tests.versions import VERSION, since

VOCABULARY = 61
CACHE = "cache" if "cache" in parameter_names(LlamaModel.forward) else "past_key_values"
PATHS = {"whole_stack": {"use_cache": False}, "per_layer": {"use_cache": True}}
modern = since(4, 48)


def config(family="Llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 64,
        "initializer_range": 0.2,  # Large enough for attention to matter.
        "pad_token_id": 0,
        "eos_token_id": None,
        "attn_implementation": "eager",
    }
    if VERSION < (4, 45):  # Its attention does not read this, though from 4.43 its rotary module does.
        del settings["head_dim"]
    return getattr(transformers, f"{family}Config")(**settings | changes)


def build(cls=LlamaForCausalLM, **changes):
    torch.manual_seed(0)
    return cls(config(cls.config_class.__name__.removesuffix("Config"), **changes)).to(DEVICE)


UNCOMPILED = {"disable_compile": True} if hasattr(transformers.GenerationConfig(), "disable_compile") else {}


def causal_lm(family):
    if family != "Llama" and (VERSION < (4, 48) or not hasattr(transformers, f"{family}Model")):
        pytest.skip(f"the patch does not serve {family} on this transformers")
    return getattr(transformers, f"{family}ForCausalLM")


def pair(cls=LlamaForCausalLM, **changes):
    """A stock model and a patched copy."""
    stock = build(cls, **changes)
    return stock, patch_flash_attn(copy.deepcopy(stock))


class Batch:
    """Tokens for a grid of document numbers, where 0 is padding."""

    def __init__(self, segments):
        self.segments = tensor(segments)
        self.real = self.segments > 0
        self.mask = self.real.long()
        tokens = torch.randint(1, VOCABULARY - 1, self.real.shape, generator=torch.Generator().manual_seed(1))
        self.ids = tokens.to(DEVICE) * self.mask
        self.labels = self.ids.masked_fill(~self.real, -100)
        self.documents = [
            (row, (numbers == number).nonzero()[:, 0])
            for row, numbers in enumerate(self.segments)
            for number in range(1, max(segments[row]) + 1)
        ]
        self.positions = torch.zeros_like(self.ids)
        for row, columns in self.documents:
            self.positions[row, columns] = columns - columns[0]

    def inputs(self):
        return {"input_ids": self.ids, "attention_mask": self.mask, "labels": self.labels}

    def cu_seq_lens(self):
        length = self.ids.shape[1]
        starts = [row * length + int(columns[0]) for row, columns in self.documents]
        offsets = tensor(sorted([0, *starts, self.ids.numel(), self.ids.numel()]), torch.int32)
        return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    def causal_4d(self):
        length = self.ids.shape[1]
        return torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril() & self.real[:, None, None]


def as_patched(hidden, batch):
    """Stock's hidden states, with the constant that a patched model has at padding."""
    return hidden.where(batch.real[..., None], 2**-10)


def additive(mask, low=None, dtype=torch.float32):
    zeros = torch.zeros(mask.shape, dtype=dtype, device=mask.device)
    return zeros.masked_fill(~mask.bool(), torch.finfo(dtype).min if low is None else low)


def alone(stock, batch, fresh=False):
    """Logits, with zeros at padding, and the mean loss."""
    logits = torch.zeros(*batch.ids.shape, getattr(stock.config, "text_config", stock.config).vocab_size, device=DEVICE)
    total, count = sum(p.sum() for p in stock.parameters() if p.requires_grad) * 0, 0
    for row, columns in batch.documents:
        own = (copy.deepcopy(stock) if fresh else stock)(input_ids=batch.ids[row, columns][None]).logits[0]
        logits[row, columns] = own.detach().float()
        total = total + F.cross_entropy(own[:-1].double(), batch.ids[row, columns[1:]], reduction="sum")
        count += len(columns) - 1
    return logits, total / max(count, 1)


def freely(stock, ids, mask, position_ids=None, **arguments):
    """Stock's result for any ids and additive 4-D mask, which up to 4.40 only its layers take."""
    if VERSION >= (4, 41):
        return stock(ids, mask, position_ids, **arguments)

    def with_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.zeros(len(ids), 1, *[ids.shape[1]] * 2, device=DEVICE) + mask}

    with contextlib.ExitStack() as hooks:
        for attention in (layer.self_attn for layer in stock.model.layers):
            if VERSION < (4, 38):
                longer = attention.rotary_emb.register_forward_pre_hook
                hooks.enter_context(longer(lambda _, a, k: (a, {"seq_len": 6000}), with_kwargs=True))
            if mask.ndim == 4:
                hooks.enter_context(attention.register_forward_pre_hook(with_mask, with_kwargs=True))
        return stock(ids, mask if mask.ndim == 2 else None, position_ids, **arguments)


@contextlib.contextmanager
def projected_rows():
    """Collect how many rows each linear layer is given. A hook would itself bring the padded layout."""
    rows = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.linear:
                rows.append((args[0] if args else kwargs["input"]).shape[:-1].numel())
            return function(*args, **(kwargs or {}))

    with Spy():
        yield rows


def gradients(model, loss):
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return found


def assert_as_alone(stock, patched, batch, output, tolerance=1e-4):
    logits, loss = alone(stock, batch)
    assert_near(output.logits, logits, tolerance, "logits")
    assert not output.logits[~batch.real].any()
    assert_near(output.loss, loss, tolerance, "loss")
    expected, actual = gradients(stock, loss), gradients(patched, output.loss)
    assert expected.keys() == actual.keys()
    # Where the true gradient is 0, as for queries over equal tokens, both sides hold only rounding noise.
    scale = max(grad.abs().max().item() for grad in expected.values()) / 100
    for name in expected:
        assert_near(actual[name], expected[name], tolerance, name, scale)


RIGHT = [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]
LEFT = [[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]]
PACKED = [[1, 1, 2, 2, 2, 0], [1, 1, 1, 2, 3, 3]]


class OwnLoop(LlamaModel):
    """Builds a 4-D additive mask and calls the layers itself, handing on no keyword arguments."""

    reentrant = None
    passes_ids = True

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, inputs_embeds=None, **unused):
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        length = x.shape[1]
        if position_ids is None:
            position_ids = torch.arange(length, device=x.device)[None]
        mask = additive(torch.ones(len(x), 1, length, length, device=x.device).tril())
        if attention_mask is not None:
            mask = mask + additive(attention_mask)[:, None, None]  # Overflows to -inf where both hide a key.
        angles = {} if VERSION < (4, 43) else {"position_embeddings": self.rotary_emb(x, position_ids)}

        def step(layer, x, mask, ids):
            out = layer(
                x,
                attention_mask=mask,
                position_ids=ids if self.passes_ids else None,
                **angles,
            )
            return out[0] if isinstance(out, tuple) else out

        for layer in self.layers:
            args = (layer, x, mask, position_ids)
            x = step(*args) if self.reentrant is None else checkpoint(step, *args, use_reentrant=self.reentrant)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x))


class OwnLoopForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super(LlamaForCausalLM, self).__init__(config)
        self.model, self.pretraining_tp = OwnLoop(config), 1
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


class Multimodal(OwnLoopForCausalLM):
    """Expands id -200 into image rows, rebuilds the batch and computes its own loss."""

    def forward(self, input_ids, attention_mask, labels, images):
        rows, targets = [], []
        for ids, real, own, image in zip(input_ids, attention_mask.bool(), labels, images, strict=True):
            ids, own = ids[real], own[real]
            at = int((ids == -200).nonzero())
            rows.append(torch.cat((self.model.embed_tokens(ids[:at]), image, self.model.embed_tokens(ids[at + 1 :]))))
            targets.append(torch.cat((own[:at], own.new_full((len(image),), -100), own[at + 1 :])))
        pad = torch.nn.utils.rnn.pad_sequence
        mask = pad([torch.ones_like(own) for own in targets], batch_first=True)
        hidden = self.model(inputs_embeds=pad(rows, batch_first=True), attention_mask=mask, use_cache=False)[0]
        logits, targets = self.lm_head(hidden), pad(targets, batch_first=True, padding_value=-100)
        return CausalLMOutputWithPast(loss=F.cross_entropy(logits[:, :-1].mT, targets[:, 1:]), logits=logits)
