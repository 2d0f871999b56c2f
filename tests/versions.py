"""Which transformers the tests run on."""

import pytest

from safeops._core.calls import transformers_version

VERSION = transformers_version()
IS_LEGACY = VERSION < (4, 38)
"""Whether it has rotary tables."""


def since(*version):
    return pytest.mark.skipif(version > VERSION, reason=f"needs transformers {version[0]}.{version[1]} or later")
