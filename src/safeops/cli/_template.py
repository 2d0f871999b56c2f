"""`--template`: a prompt made from several columns."""

import re
from collections.abc import Sequence

import click

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def unescaped(text: str) -> str:
    """Line breaks and tabs are hard to type in a shell."""
    text.encode()  # Bytes that the shell's locale cannot decode raise a ValueError, which click reports.
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], text)


class Template:
    """Not str.format, whose fields reach attributes and take format codes, and cannot name every column."""

    def __init__(self, text: str) -> None:
        self.fields: list[str] = []
        self._between = [""]
        for part in re.findall(r"\{\{|\}\}|\{[^{}]+\}|[{}]|[^{}]+", text):
            if part in ("{", "}"):
                raise click.BadParameter(f"a {part} is not part of a field such as {{question}}. Write it twice.")
            if part in ("{{", "}}"):
                self._between[-1] += part[0]
            elif part[0] == "{":
                self.fields.append(part[1:-1])
                self._between.append("")
            else:
                self._between[-1] += unescaped(part)
        if not self.fields:
            raise click.BadParameter("it names no column. Put one in braces, as in {question}.")

    def fill(self, values: Sequence[str]) -> str:
        return "".join(before + value for before, value in zip(self._between, [*values, ""], strict=True))
