"""Text on its way to a terminal."""

import re

# Control characters but tab and line feed, other line breaks, overrides of the text direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from users' files and models must not act as terminal commands. All else stays as it is."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
