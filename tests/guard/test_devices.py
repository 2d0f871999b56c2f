"""What the guard adds to torch's error about tensors on two devices."""

import re

import pytest
import torch
from torch import nn

from safeops.guard import guard_indices
from tests.support import DEVICE

THERE = DEVICE if DEVICE.type == "cuda" else torch.device("meta")


class Shifted(nn.Module):
    def __init__(self, shift=None):
        super().__init__()
        self.shift = shift

    def forward(self, batch, scale=1):
        return batch["x"] * scale + (torch.ones(2) if self.shift is None else self.shift)


def added(model, *args, **kwargs):
    with pytest.raises(RuntimeError) as stock:
        model(*args, **kwargs)
    with guard_indices(), pytest.raises(RuntimeError) as guarded:
        model(*args, **kwargs)
    assert guarded.type is stock.type
    assert str(guarded.value).startswith(str(stock.value))
    return str(guarded.value).removeprefix(str(stock.value))


def test_a_plain_attribute_that_stayed_behind():
    text = added(nn.Sequential(Shifted(torch.ones(2))).to(THERE), {"x": torch.ones(2, device=THERE)})
    assert re.match(rf"\nThis is in Sequential\.0, at {re.escape(__file__)}:\d+\.\n", text)
    assert f"argument batch['x'] is on {THERE}.\nIts attribute shift is on cpu." in text
    assert (text.count("This is in"), "register_buffer" in text) == (1, True)


def test_a_keyword_argument_and_a_tensor_made_inside():
    batch = {"x": torch.ones(2, device=THERE)}
    assert "argument scale is on cpu" in added(Shifted(), batch, scale=torch.ones(2))
    assert "made or fetched inside" in added(Shifted(), batch, scale=torch.tensor(2.0))


def test_other_errors_gain_nothing():
    assert added(nn.Linear(3, 2), torch.ones(2)) == added(nn.Conv1d(1, 1, 1), torch.ones(1, 1, 1).double()) == ""


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a real or simulated GPU")
@pytest.mark.parametrize("layer", [nn.Linear(1, 1), nn.Conv1d(1, 1, 1)], ids=["linear", "convolution"])
def test_a_batch_that_stayed_on_the_host(layer):
    text = added(nn.Sequential(nn.ReLU(), layer.to(DEVICE)), torch.ones(1, 1, 1))
    assert "This is in Sequential.1," in text
    assert "Its argument input is on cpu.\nIts parameters weight and bias are on cuda:0." in text


@pytest.mark.simulated
def test_a_layer_on_the_other_gpu():
    model = nn.Sequential(nn.Linear(1, 1, device="cuda:0"), nn.Linear(1, 1, device="cuda:1"))
    assert "input is on cuda:0.\nIts parameters weight and bias are on cuda:1." in added(model, torch.ones(1).cuda())
