"""Every Python block in the README and the docs runs. A page's first is complete; later ones are given a model."""

import contextlib
import re

import pytest
import torch

from safeops import MaskError
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.evaluation import models as generators
from tests.llama.models import LEFT, Batch, build, modern
from tests.support import ROOT

pytestmark = [pytest.mark.cpu_only, modern]
BLOCKS = {
    f"{page.stem}-{number}": block
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def evaluation_names():
    model = generators.build("t5", pad_token_id=0)
    model.generation_config.max_new_tokens = 4
    return {"model": model, "tokenizer": generators.tokenizer(pad=True)}


def llama_names():
    batch = Batch(LEFT).inputs()
    return {"model": patch_flash_attn(build()), "patch_flash_attn": patch_flash_attn, **batch}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.hub] * ("google-t5/" in block)) for name, block in BLOCKS.items()]
)
def test_it_runs(name, tmp_path, monkeypatch, request):
    block = BLOCKS[name]
    if "torch_geometric" in block:
        pytest.importorskip("torch_geometric")
    if "from trl" in block:
        pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(unpatch)
    names = {} if name.endswith("-0") else evaluation_names() if "safeops.evaluation" in block else llama_names()
    shows_an_error = "[:, 1:]" in block
    with pytest.raises(MaskError, match="cached tokens included") if shows_an_error else contextlib.nullcontext():
        exec(block, names)
    if "trainer" in names:
        assert names["trainer"].evaluate()["eval_bleu"] == pytest.approx(100)
    if "train_on_worker" in names:
        build().save_pretrained("saved")
        names["train_on_worker"]({"name": "saved"})
        assert patch_info(build()).patched
    torch.compiler.reset()


def test_links_from_the_readme_lead_somewhere():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - set(targets) == {"docs/index.md"}
