"""One call of a patched model: check, decide, rewrite, restore. `run.py` reads from top to bottom."""
