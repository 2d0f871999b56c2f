"""What a chat template writes around a message, found by rendering one."""

import contextlib
from collections.abc import Mapping
from typing import Any

from safeops.evaluation.data._chat import Messages

_MARK = "safeopsmark"


def message(role: str, text: str, in_parts: bool) -> dict[str, Any]:
    """A processor's template loops over the parts of a message."""
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def _around_mark(owner: Any, turns: Messages, **kwargs: Any) -> tuple[str, str] | None:
    with contextlib.suppress(Exception):  # A template is a program, and may refuse these turns with anything.
        before, mark, after = owner.apply_chat_template(turns, tokenize=False, **kwargs).rpartition(_MARK)
        return (before, after) if mark else None
    return None


def signs(owner: Any, tokenizer: Any) -> list[str]:
    """Strings, any of which shows that a text has been through the template."""
    turns = [message("user", _MARK, owner is not tokenizer)]
    if (around := _around_mark(owner, turns, add_generation_prompt=True)) is None:
        return []
    tokens = tokenizer.get_added_vocab().keys() - {tokenizer.bos_token, tokenizer.eos_token}
    written = [token for token in tokens if token.strip() and any(token in side for side in around)]
    return [around[1].strip() or around[0].strip(), *written]


def end_of_turn(owner: Any, tokenizer: Any, kwargs: Mapping[str, Any]) -> int | None:
    """The added token that follows an assistant's text. In some templates that is the start of the next turn."""
    roles = {"user": "Hello.", "assistant": _MARK}
    turns = [message(role, text, owner is not tokenizer) for role, text in roles.items()]
    sides = (_around_mark(owner, chat, **kwargs) for chat in (turns, [*turns, turns[0]]))
    after = next((side[1].lstrip() for side in sides if side and side[1].strip()), "")
    added = tokenizer.get_added_vocab()
    found = max((token for token in added if token.strip() and after.startswith(token)), key=len, default=None)
    return None if found is None else int(added[found])
