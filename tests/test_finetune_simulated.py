"""The README's fine-tuning example takes its CUDA path: bfloat16, `varlen` and the compiled kernels."""

import re

import pytest
import torch

from tests.llama.models import modern
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.hub, pytest.mark.simulated, modern]

# Of different lengths, since a batch without padding would be left to SDPA.
TEXTS = [
    "The river rose after three days of rain, and the town moved uphill. By the end of the week the water had reached "
    "the school, the market and the old stone bridge, and nobody could say when it would fall.",
    "Water boils at a lower temperature on a mountain, because the air above it presses less hard. That is why an egg "
    "takes longer to cook there.",
    "The train was late again, so we walked home.",
]


def test_it_gives_stocks_losses_through_varlen_and_the_compiled_kernels(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    arguments = ("--text", tmp_path / "a.txt", "--steps", 2, "--batch-size", 3)
    # Triton compiles a kernel at its first launch, so a cache that began empty lists what the example launched.
    # transformers would also fetch GPU binaries from the Hub, which the simulator cannot run.
    env = {"TRITON_CACHE_DIR": str(tmp_path), "USE_HUB_KERNELS": "0"}
    output = run_python(ROOT / "examples" / "finetune.py", *arguments, timeout=900, **env)
    print(output)
    table = {name: cells for name, *cells in (re.split(r" {2,}", line) for line in output.splitlines())}

    assert table["attention"] == ["sdpa", "varlen"]
    assert {path.stem for path in tmp_path.rglob("*.ptx")} >= {"_softmax_tile", "_gather_rows"}
    stock, patched = ([float(table[f"loss, step {step}"][side]) for step in (1, 2)] for side in (0, 1))
    precision = torch.finfo(torch.bfloat16).eps
    assert patched == pytest.approx(stock, rel=precision)
    assert stock[1] < (1 - 4 * precision) * stock[0]  # So a patched step that learnt nothing would not pass.
    assert all("simulated" in name for name in table["device"])
    assert table["median step, s"] == ["not timed"] * 2
