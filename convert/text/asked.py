"""Prompts and conversations, as users give them in files and on standard input."""

import sys
from pathlib import Path
from typing import Any

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .chats import check_messages
from .documents import is_chat, json_values, records
from .requests import Request
from .tokens import check_unicode, open_text

Asked = dict[str, Any]
TYPES: dict[str, Any] = {"prompt": str, "messages": list, "tools": list, "tool_choice": str | dict, "id": object}


def _asked(record: Any) -> Asked:
    asked = record if isinstance(record, dict) else {"messages" if isinstance(record, list) else "prompt": record}
    asked = {
        "prompt" if key == "text" and "prompt" not in asked else key: x for key, x in asked.items() if x is not None
    }
    for key, x in asked.items():
        if key not in TYPES:
            raise BadInput(f"its key '{key}' is not one of text, {', '.join(TYPES)}; settings go on the command line")
        if not isinstance(x, TYPES[key]):
            raise BadInput(f"its '{key}' is of the wrong type")
    if not asked.keys() & {"prompt", "messages"}:
        raise BadInput("it has no prompt and no messages")
    return asked


def read_asked(path: Path) -> Asked:
    """One conversation: a list of messages, an object that has them, or a message on each line."""
    with open_text(path) as file:
        values = [value for _, value in json_values(path, file)]
    with about(path):
        if len(values) != 1 and not is_chat(values):
            raise BadInput("it must hold one conversation; for several, use --prompts")
        if (asked := _asked(values if is_chat(values) else values[0])).keys() & {"prompt", "id"}:
            raise BadInput('it must hold a list of messages, or an object with "messages" and perhaps "tools"')
        check_messages(asked["messages"])
    return asked


def read_each_asked(path: Path) -> list[tuple[str, Asked]]:
    """With the place of each."""
    found = []
    with open_text(path) as file:
        for place, record in records(path, file):
            with about(place):
                found.append((place, _asked(record)))
    if not found:
        raise BadInput(f"{path} holds no prompts")
    return found


def read_standard_input() -> str:
    """Without the line end that `echo` or an editor puts last."""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return check_unicode(sys.stdin.read(), "standard input").removesuffix("\n")


def as_request(asked: Asked, chat: bool, system: str | None, **settings: Any) -> Request:
    settings |= {key: asked[key] for key in ("tools", "tool_choice") if key in asked}
    if not chat and system is None and "messages" not in asked:
        return Request(asked["prompt"], **settings)
    messages = list(asked.get("messages", []))
    if system is not None:
        if any(isinstance(x, dict) and x.get("role") in ("system", "developer") for x in messages[:1]):
            raise BadInput("the conversation has a system prompt already, so it does not go with --system")
        messages.insert(0, {"role": "system", "content": system})
    turn = [{"role": "user", "content": asked["prompt"]}] if "prompt" in asked else []
    return Request(messages=messages + turn, **settings)
