"""Checks a chat's messages, and puts them in the one form that a template is given."""

from collections.abc import Mapping
from typing import Any

from nntcli.errors import InputError

Message = Mapping[str, Any]
"""A turn of a chat: its `role`, its `content`, and whatever else the template reads."""

MESSAGES_HINT = 'Write a list such as [{"role": "user", "content": "..."}, ...].'


def checked_messages(stated: object, name: str) -> list[Message]:
    """`name` is the key or the argument that gave them."""
    if not (isinstance(stated, list) and stated):
        raise InputError("", f"'{name}' is no list of messages", MESSAGES_HINT)
    return [_message(each, number) for number, each in enumerate(stated, 1)]


def _message(stated: object, number: int) -> Message:
    if not (isinstance(stated, Mapping) and isinstance(stated.get("role"), str)):
        raise InputError("", f"message {number} has no 'role'", MESSAGES_HINT)
    message = {key: value for key, value in stated.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_block, content)):
        content = "".join(block["text"] for block in content)
    if not isinstance(content, str):
        raise InputError("", f"message {number} has no text as its 'content'", MESSAGES_HINT)
    return message | {"content": content}


def _is_text_block(block: object) -> bool:
    return isinstance(block, dict) and isinstance(block.get("text"), str)
