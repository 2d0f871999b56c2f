"""Rows that are conversations: the answer split off, and the rest put through the chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safeops._hf import generation
from safeops.errors import InputError, UnsupportedError

Messages = list[dict[str, Any]]


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) and "role" in m for m in value)


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def media(messages: Messages) -> list[str]:
    """The types of the parts that are not text, such as "image"."""
    kinds = (part.get("type", "text") for message in messages for part in _parts(message) if isinstance(part, Mapping))
    return [kind for kind in kinds if kind.startswith(("image", "audio", "video", "input_"))]


def as_text(value: Any) -> Any:
    """An input that is text, or messages of text alone. Otherwise None."""
    return value if isinstance(value, str) or (is_chat(value) and not media(value)) else None


def _plain_text(turn: Mapping[str, Any]) -> str | None:
    parts = [part.get("text") if isinstance(part, Mapping) else part for part in _parts(turn)] or [turn.get("content")]
    is_plain = not turn.get("tool_calls") and all(isinstance(part, str) for part in parts)
    return "".join(map(str, parts)) if is_plain else None


def text_of(row: int, turn: Mapping[str, Any]) -> str:
    """An answer's text, to be scored against."""
    if (text := _plain_text(turn)) is None:
        raise InputError(
            f"Row {row} ends with an assistant turn that is not plain text, so it cannot be the reference.\n"
            "Remove that turn, and pass references."
        )
    return text


def completion_of(where: str, messages: Messages) -> str:
    """The text of a reference that is given as messages."""
    if len(messages) > 1 or messages[0]["role"] != "assistant" or (text := _plain_text(messages[0])) is None:
        raise InputError(
            f"{where} holds messages that are not one assistant turn of plain text.\n"
            "Keep only the answer there, and put earlier turns in the prompt."
        )
    return text


@dataclass(frozen=True, kw_only=True)
class Chat:
    wraps_text: bool = False
    """Whether a string is taken for a user's message."""
    is_undecided: bool = False
    """Whether the caller has not said."""
    system: str | None = None
    continues: bool = False
    template_kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, chat: bool | None, system: object, template_kwargs: object, continues: bool) -> "Chat":
        if not isinstance(system, str | None):
            raise InputError(f"system is a {type(system).__name__}. Pass the text of the system message.")
        if not isinstance(template_kwargs, Mapping | None):
            raise InputError(f"chat_template_kwargs is a {type(template_kwargs).__name__}. Pass a dict.")
        kwargs = dict(template_kwargs or {})
        continues = bool(kwargs.pop("continue_final_message", continues))
        for name, is_used in (("chat_template_kwargs", kwargs), ("continue_final_message", continues)):
            if is_used and (release := generation.release_needed_for(name)):
                raise UnsupportedError(f"This transformers would ignore {name}.\nUpgrade it to {release} or later.")
        if not isinstance(chat, bool | None):
            raise InputError(f"chat is {chat!r:.40}. Pass True or False.")
        wraps = bool(chat or system is not None or kwargs)
        if wraps and chat is False:
            raise InputError(
                "system and chat_template_kwargs need the chat template, which chat=False (--no-chat) turns off.\n"
                "Leave one of them out."
            )
        undecided = chat is None and not wraps
        return cls(wraps_text=wraps, is_undecided=undecided, system=system, continues=continues, template_kwargs=kwargs)

    def split(self, row: int, messages: Messages) -> tuple[Messages, Mapping[str, Any] | None]:
        """The turns of the prompt, and a final assistant turn that must stay out of it."""
        has_answer = messages[-1]["role"] == "assistant"
        if self.continues and not has_answer:
            raise InputError(
                f"Row {row} does not end with an assistant turn for continue_final_message=True to continue.\n"
                "Add the start of the answer, or leave the option out."
            )
        turns, answer = (messages[:-1], messages[-1]) if has_answer and not self.continues else (messages, None)
        if not turns:
            raise InputError(f"Row {row} has only an assistant turn.\nPut the user's message before it.")
        if self.system is None:
            return turns, answer
        if turns[0]["role"] == "system":
            raise InputError(f"Row {row} has a system message already.\nRemove it, or leave system out.")
        content = [{"type": "text", "text": self.system}] if _parts(turns[0]) else self.system
        return [{"role": "system", "content": content}, *turns], answer

    def apply(self, row: int, owner: Any, turns: Messages, **kwargs: Any) -> Any:
        """The result of the template that `owner`, a tokenizer or a processor, has."""
        kwargs = {"continue_final_message" if self.continues else "add_generation_prompt": True} | {
            **self.template_kwargs,
            **kwargs,
        }
        if not hasattr(owner, "apply_chat_template") or not (kwargs.get("chat_template") or owner.chat_template):
            raise InputError(f"Row {row} is a chat, but the tokenizer has no chat template.\nPass plain text.")
        try:
            return owner.apply_chat_template(turns, **kwargs)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"The chat template rejects row {row}: {error}\nChange that row's messages.") from error
