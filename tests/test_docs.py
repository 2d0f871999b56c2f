"""Every Python block in the README and the docs runs. A page's first is complete; later ones are given a model."""

import contextlib
import re

import pytest
import torch

from safeops import MaskError
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.evaluation import models as generators
from tests.llama.models import LEFT, Batch, build, gradients, modern
from tests.llama.test_shared_prefixes import grouped
from tests.support import ROOT, assert_near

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


@pytest.mark.parametrize("prepare", [patch_flash_attn, lambda model: model], ids=["patched", "stock"])
def test_the_recipe_for_log_probabilities_gives_those_of_the_logits(prepare):
    (recipe,) = (block for block in BLOCKS.values() if "def token_log_probs" in block)
    exec(recipe, names := {})
    stock, model, batch = build(), prepare(build()), grouped()
    is_scored = batch.real & (batch.real.cumsum(1) > 4)
    actual = names["token_log_probs"](model, batch.ids, batch.mask, is_scored, temperature=0.7)
    every = (stock(batch.ids, batch.mask).logits[:, :-1] / 0.7).log_softmax(-1)
    expected = every.gather(-1, batch.ids[:, 1:, None])[..., 0].masked_fill(~is_scored[:, 1:], 0)
    assert_near(actual, expected)
    weights = torch.randn_like(expected)
    found = gradients(model, (weights * actual).sum())
    for name, gradient in gradients(stock, (weights * expected).sum()).items():
        assert_near(found[name], gradient, name=name)
    assert patch_info(model).tokens_computed == (22 if prepare is patch_flash_attn else 0)


def test_links_from_the_readme_lead_somewhere():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - set(targets) == {"docs/index.md"}
