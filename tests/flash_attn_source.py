"""flash-attn's Python files, which hold its real signatures. Run this module to fetch them.

The package does not import without a GPU build, so tests read it from `build/flash-attn` instead.
"""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "flash-attn"
RELEASES = {
    "2": "flash-attn==2.8.3.post2",
    "4": "flash-attn-4==4.0.0b43",
    "4.0.0b24": "flash-attn-4==4.0.0b24",
    "2.7.4": "flash-attn==2.7.4.post1",
    "2.6.3": "flash-attn==2.6.3",
}
INTERFACES = {
    2: "2/flash_attn/flash_attn_interface.py",
    3: "2/hopper/flash_attn_interface.py",
    4: "4/flash_attn/cute/interface.py",
    "4.0.0b24": "4.0.0b24/flash_attn/cute/interface.py",
    "3 at tag 2.7.4": "2.7.4/hopper/flash_attn_interface.py",
    "3 at tag 2.6.3": "2.6.3/hopper/flash_attn_interface.py",
    "2.6.3": "2.6.3/flash_attn/flash_attn_interface.py",
}


def _path(name):
    import pytest

    if not (FOLDER / name).exists():
        pytest.skip("flash-attn's source is absent; run python -m tests.flash_attn_source")
    return FOLDER / name


def bert_padding():
    spec = importlib.util.spec_from_file_location("bert_padding", _path("2/flash_attn/bert_padding.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def varlen_function(version, body):
    """A function with the real parameters of `flash_attn_varlen_func`, which passes them to `body`."""
    tree = ast.parse(_path(INTERFACES[version]).read_text())
    function = next(node for node in tree.body if getattr(node, "name", "") == "flash_attn_varlen_func")
    for parameter in function.args.args:
        parameter.annotation = None
    return eval(f"lambda {ast.unparse(function.args)}: body(**locals())", {"body": body})


if __name__ == "__main__":
    python_only = {
        **os.environ,
        "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE",
        "FLASH_ATTENTION_FORCE_BUILD": "TRUE",
    }
    for name, requirement in RELEASES.items():
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--no-build-isolation",
            "--upgrade",
        ]
        # A wheel without the CUDA extension must not reach pip's cache.
        pip += ["--no-cache-dir", "--no-compile", "--target", str(FOLDER / name), requirement]
        subprocess.run(pip, env=python_only, check=True)
