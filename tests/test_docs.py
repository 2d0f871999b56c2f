"""Every code block of the README and the manual runs. Those of a page run in order, and share their names and files."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import safeops
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.llama.models import build, gradients, modern
from tests.llama.test_shared_prefixes import grouped
from tests.support import ROOT, assert_near, command, run_python
from tools.simcuda._build import why_unavailable

pytestmark = [pytest.mark.cpu_only, modern]
PAGES = {
    page.relative_to(ROOT).as_posix(): re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
}
READERS_FILES = {
    "train.py": "import torch\ntorch.nn.Embedding(3, 2)(torch.tensor([2])).sum().backward()\n",
    "news.en": "The house is very old.\n",
    "news.de": "Das Haus ist sehr alt.\n",
    "old.de": "Das Haus ist alt.\n",
    "squad.jsonl": json.dumps({"context": "The river rose.", "question": "What rose?", "answers": {"text": ["river"]}}),
}


def case(page):
    code = "".join(block for language, block in PAGES[page] if language != "text")
    is_slow = any(language == "bash" for language, _ in PAGES[page])
    downloads = re.search("google-t5/|HuggingFaceTB/|finetune", code)
    return pytest.param(page, marks=[pytest.mark.hub] * bool(downloads) + [pytest.mark.slow] * is_slow)


def run_line(line):
    match shlex.split(line.rpartition("&&")[2], comments=True):
        case [] | [".venv/bin/pytest", *_]:
            pass  # .ci/run runs the README's test command, with the install before it.
        case [".venv/bin/python", example]:
            run_python(ROOT / example, "--steps", 1, "--batch-size", 2)
        case ["safeops", "run", *arguments]:
            run_python("-m", "safeops", "run", *arguments)
        case ["safeops", *arguments]:
            result = command("", *arguments)
            assert result.exit_code == 0, result.output
        case ["python", "-m", "tools.simcuda", *arguments]:
            if reason := why_unavailable():
                pytest.skip(reason)
            run_python("-m", "tools.simcuda", *arguments)
        case _:
            pytest.fail(f"no way to run {line!r}")


def expecting(output):
    """A block that is followed by an error's text must raise that error."""
    shown = re.match(r"(\w+Error): (.*)\n$", output, re.DOTALL)
    return pytest.raises(getattr(safeops, shown[1]), match=re.escape(shown[2])) if shown else contextlib.nullcontext()


@pytest.mark.parametrize("page", [case(page) for page, blocks in PAGES.items() if blocks])
def test_its_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for name, text in READERS_FILES.items():
        Path(name).write_text(text)
    request.addfinalizer(unpatch)
    request.addfinalizer(torch.compiler.reset)
    names, blocks = {}, PAGES[page]
    for (language, block), (_, following) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        assert language in ("python", "bash", "text")
        if language == "bash":
            for line in block.replace("\\\n", "").splitlines():
                run_line(line)
        elif language == "python":
            for library in re.findall(r"^from (peft|trl|torch_geometric)\b", block, re.M):
                pytest.importorskip(library)
            with expecting(following):
                exec(block, names)
    if "train_on_worker" in names:
        build().save_pretrained("saved")
        names["train_on_worker"]({"name": "saved"})
        assert patch_info(build()).patched


@pytest.mark.parametrize("prepare", [patch_flash_attn, lambda model: model], ids=["patched", "stock"])
def test_the_recipe_for_log_probabilities_gives_those_of_the_logits(prepare):
    (recipe,) = (block for _, block in PAGES["docs/how-to/trl.md"] if "def token_log_probs" in block)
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
    assert PAGES.keys() - set(targets) == {"README.md"}
