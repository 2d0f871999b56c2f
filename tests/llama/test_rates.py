"""A family's declared rates cover every random draw of its model in training."""

import copy

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.test_sweep import SERVED, each_of
from tests.llama.tiny import HOLDERS, IMAGE_TYPES, tiny_model
from tests.support import tensor

WORDS = ("drop", "jitter", "noise", "capacity")


def rates_of(name):
    """Whatever setting sounds like one."""
    if name == "diffllama":  # Its only one is attention_dropout, which it refuses.
        return []
    settings = CONFIG_MAPPING[name]().to_dict().items()
    return [key for key, value in settings if any(word in key for word in WORDS) and type(value) in (int, float)]


@pytest.mark.cpu_only
@each_of({name for name in SERVED.keys() - {*HOLDERS, *IMAGE_TYPES} if not SERVED[name].recurrent})
def test_a_call_that_shares_a_prefix_draws_nothing(name):
    ids, rates = tensor([[*range(1, 21), last] for last in (30, 31, 32)]), rates_of(name)
    for active in (None, *rates):
        stock = tiny_model(name, **{rate: 0.25 if rate == active else 0.0 for rate in rates}).train()
        patched = patch_flash_attn(copy.deepcopy(stock))
        before = torch.get_rng_state()
        stock(input_ids=ids, use_cache=False)
        has_drawn = not torch.equal(before, torch.get_rng_state())
        patched(input_ids=ids, use_cache=False)
        info = patch_info(patched)
        if has_drawn:
            assert info.tokens_computed == info.tokens_given, active
        elif active is None:
            assert info.tokens_computed < info.tokens_given, info
