"""Every Python block in the README and the docs runs, given the names that it takes for granted."""

import contextlib
import re

import pytest
import torch
import transformers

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


def evaluation_names(folder):
    pytest.importorskip("accelerate")
    tokenizer, texts = generators.tokenizer(pad=True), generators.sentences(3)
    model = generators.build("t5", pad_token_id=0)
    model.generation_config.max_new_tokens = 4
    return {
        **{"model": model, "tokenizer": tokenizer, "inputs": texts, "references": texts},
        "args": transformers.TrainingArguments(folder, report_to=[]),
        "data": [tokenizer(text, text_target=text) for text in texts],
        "collator": transformers.DataCollatorForSeq2Seq(tokenizer),
    }


def llama_names():
    batch = Batch(LEFT).inputs()
    names = {"patch_flash_attn": patch_flash_attn, "LlamaForCausalLM": transformers.LlamaForCausalLM}
    return {"model": patch_flash_attn(build()), "batch": batch, **batch, **names}


@pytest.mark.parametrize("name", BLOCKS)
def test_it_runs(name, tmp_path, monkeypatch, request):
    block = BLOCKS[name]
    if "torch_geometric" in block:
        pytest.importorskip("torch_geometric")
    if "from trl" in block:
        pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(unpatch)
    names = evaluation_names(tmp_path) if "safeops.evaluation" in block else llama_names()
    shows_an_error = "[:, 1:]" in block
    with pytest.raises(MaskError, match="cached tokens included") if shows_an_error else contextlib.nullcontext():
        exec(block, names)
    if "trainer" in names:
        assert "eval_bleu" in names["trainer"].evaluate()
    if "train_on_worker" in names:
        names["model"].save_pretrained("saved")
        names["train_on_worker"]({"name": "saved"})
        assert patch_info(build()).patched
    torch.compiler.reset()


def test_links_from_the_readme_lead_somewhere():
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - set(targets) == {"docs/index.md"}
