"""Packages that one metric or one file format needs. Everything else works without them."""

import importlib

from safeops.errors import UnsupportedError


def require_package(name: str, purpose: str, distribution: str | None = None) -> None:
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"{purpose} needs the package {name}, which does not import: {error}.\n"
            f"Run pip install {distribution or name}."
        ) from error
