"""Python runs this as it starts, because the launcher puts this folder on PYTHONPATH."""

import os

# As with real GPUs, an empty list hides them from a child process.
if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
    from tools.simcuda import _install

    _install.when_imported()
