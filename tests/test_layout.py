"""Rules on the source that import-linter cannot state."""

import ast
import re
import sys

import pytest

from tests.support import ROOT

SOURCE = ROOT / "src" / "safeops"
FILES = sorted(SOURCE.rglob("*.py"))


def private_uses(source, package):
    """Imports of another package's private modules: by a statement, or by a string, formatted or not."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names += [f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.JoinedStr):
            names.append("".join(part.value if isinstance(part, ast.Constant) else "any" for part in node.values))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    return [name for name in names if (match := re.match(r"safeops\.(\w+)\._", name)) and match[1] != package]


@pytest.mark.parametrize(
    "source",
    [
        "from safeops.rope._scaling import Frequencies",
        "from safeops.rope import _scaling",
        "import safeops.rope._scaling",
        "import_module('safeops.rope._scaling')",
        "import_module(f'safeops.{package}._scaling')",
        "import_module(f'safeops.rope._{name}')",
    ],
)
def test_every_spelling_of_a_private_use_is_seen(source):
    assert private_uses(source, "llama")


def test_a_package_uses_another_only_through_what_that_one_declares():
    files = [path for path in FILES if path.parent.name != "_stored"]  # It names modules that pickles name.
    found = {path.name: private_uses(path.read_text(), path.relative_to(SOURCE).parts[0]) for path in files}
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_nothing_is_decided_from_bytecode_or_the_stack():
    reads = re.compile(
        r"\bco_(names|code|consts|varnames)\b|_getframe|currentframe|inspect\.stack|\bf_back\b|import dis\b"
    )
    files = [path for package in ("llama", "_hf") for path in (SOURCE / package).rglob("*.py")]
    assert [path.name for path in files if reads.search(path.read_text())] == []


@pytest.mark.parametrize("root", [SOURCE, ROOT / "kernels"], ids=["safeops", "kernels"])
def test_private_torch_calls_stay_in_their_file(root):
    private = re.compile(
        r"torch\._(?!_version)|\.ops\.\w+\._|\._(forward|backward)_(pre_)?hooks|\._modules\b|\._version\b"
        r"""|(get|set|has)attr\([^()]*, f["']_(global_)?\{"""
    )
    files = [path for path in root.rglob("*.py") if "torch_private" not in path.name]
    assert [path.name for path in files if private.search(path.read_text())] == []


def test_the_patch_names_families_and_versions_only_where_they_are_declared():
    def code(path):
        """Without docstrings and messages, in which a name may serve as an example."""
        nodes = list(ast.walk(ast.parse(path.read_text())))
        short = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        names = [getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes]
        return " ".join([*names, *(text for text in short if " " not in text and "safeops" not in text)])

    files = [path for path in (SOURCE / "llama").rglob("*.py") if path.name != "declared.py"]
    found = [path.name for path in files if re.search(r"(?i)llama|mistral|qwen|gemma|phi3|llava|version", code(path))]
    assert found == []


def test_a_plain_install_has_every_package_that_a_file_imports_at_its_top():
    required = re.search(r"(?s)\ndependencies = (.*?)\n]", (ROOT / "pyproject.toml").read_text())[1]
    known = {*re.findall(r'"(\w+)', required), *sys.stdlib_module_names, "safeops", "safeops_kernels"}
    known |= {"llvmlite", "triton", "torch_geometric"}  # Numba's own, and two that only their users load.
    tops = [node for path in (*FILES, *(ROOT / "kernels").rglob("*.py")) for node in ast.parse(path.read_text()).body]
    names = {node.module for node in tops if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in tops if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in names} - known == set()
