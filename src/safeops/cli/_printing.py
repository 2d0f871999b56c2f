"""Text on its way to a terminal."""


def printable(text: str) -> str:
    """Names from users' files must not act as terminal commands."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
