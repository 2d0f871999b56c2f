"""transformers swaps in kernels from the Hub for norms, activations and rotation. Local stand-ins play them here."""

import collections
import copy

import pytest
import torch
import transformers

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import PACKED, PATHS, Batch, assert_as_alone, build
from tests.support import DEVICE

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "kernels_mode"), reason="swaps no kernels")

CALLS = collections.Counter()


# Each differs from what it replaces, so a patch that passed one by would give another result.
class Norm(torch.nn.Module):
    def forward(self, hidden_states):
        CALLS["norm"] += 1
        return self.weight * torch.nn.functional.layer_norm(hidden_states, self.weight.shape)


class Activation(torch.nn.Module):
    def forward(self, input):
        CALLS["activation"] += 1
        return input.tanh()


class Rotation(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        CALLS["rotation"] += 1
        assert cos.shape == (len(cos), *q.shape[2:])
        return tuple(x * cos[:, None] + x.flip(-1) * sin[:, None] for x in (q, k))


class Repository:
    def __init__(self, layer):
        self.layer_name, self.load = layer.__name__, lambda: layer

    def __deepcopy__(self, memo):
        return self


@pytest.fixture
def kernelize(monkeypatch):
    """Turns the kernels on as `from_pretrained` does, with rotation swapped only in the given mode."""
    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    both = kernels.Mode.FALLBACK
    mapping = {
        name: {DEVICE.type: {mode: Repository(layer)}}
        for name, layer, mode in (
            ("RMSNorm", Norm, both),
            ("SiLU", Activation, both),
            ("rotary_pos_emb", Rotation, kernels.Mode.INFERENCE),
        )
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        yield lambda model: model.set_use_kernels(True) or model


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("order", ["kernels first", "patch first", "copied"])
def test_the_kernels_stay_through_train_and_eval(kernelize, order, path):
    stock, batch = kernelize(build()), Batch(PACKED)
    patched = kernelize(patch_flash_attn(build())) if order == "patch first" else patch_flash_attn(kernelize(build()))
    patched = copy.deepcopy(patched) if order == "copied" else patched
    for training in (True, False, True):
        stock.train(training), patched.train(training), CALLS.clear()
        out = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path])
        assert collections.Counter(norm=5, activation=2, rotation=0 if training else 2) == CALLS
        assert patch_info(patched).path == path
        assert_as_alone(stock, patched, batch, out)
