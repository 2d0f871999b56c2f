import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from safeops.llama import patch_flash_attn
from tests.llama.models import Batch, alone, gradients
from tests.support import DEVICE, assert_near

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M"
TEXTS = [
    "The river rose after three days of rain, and the town moved uphill.",
    "Water boils at",
    "To be, or not to be",
]


@pytest.fixture(scope="module")
def setting():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    stock = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager").float().to(DEVICE)
    return (
        stock,
        patch_flash_attn(copy.deepcopy(stock)),
        tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE),
    )


def test_left_padded_text_trains_as_if_alone_where_stock_does_not(setting, monkeypatch):
    stock, patched, encoded = setting
    batch = Batch(encoded.attention_mask.tolist())
    batch.ids, batch.labels = encoded.input_ids, encoded.input_ids.masked_fill(~batch.real, -100)
    out = patched.train()(**batch.inputs())
    logits, loss = alone(stock, batch)
    assert_near(out.logits, logits)
    assert_near(out.loss, loss)
    assert stock(**batch.inputs()).loss > loss + 0.1

    # Through 30 trained layers stock's own float32 gradients are off by more than 1e-4, so float64 judges.
    ours, theirs = gradients(patched, out.loss), gradients(stock, loss)
    exact = copy.deepcopy(stock).double()
    exact.config._attn_implementation = "sdpa"  # Eager attention and the norms round to float32.
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda m, x: F.rms_norm(x, x.shape[-1:], m.weight, m.variance_epsilon))
    truth = gradients(exact, alone(exact, batch)[1])

    def worst(found):
        return max((found[name] - true).norm() / true.norm() for name, true in truth.items())

    assert worst(ours) < max(2 * worst(theirs), 1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate(setting, options):
    stock, patched, encoded = setting
    assert torch.equal(*(model.eval().generate(**encoded, max_new_tokens=6, **options) for model in (stock, patched)))
