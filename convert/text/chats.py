"""A conversation in OpenAI's form, as a chat template takes it."""

import json
import re
from datetime import datetime
from typing import Any

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .tokens import chat_text, check_unicode
from .tools import in_plain_turns, template_style

KEYS = {
    "system": {"name"},
    "user": {"name"},
    "assistant": {"name", "tool_calls", "reasoning_content"},
    "tool": {"name", "tool_call_id"},
}


def _text(content: Any) -> str:
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or part.keys() != {"type", "text"} or part["type"] != "text":
                raise BadInput('each part of its content must be {"type": "text", "text": …}, with no other key')
        return "".join(_text(x["text"] if isinstance(x["text"], str) else None) for x in content)
    if not isinstance(content, str):
        raise BadInput("its content must be text, or a list of text parts")
    return check_unicode(content)


def _call(call: Any) -> dict[str, Any]:
    """Templates want the arguments as an object."""
    try:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadInput("each of its tool_calls needs a function, with a name and arguments in JSON") from error
    if not isinstance(name, str) or call.get("type", "function") != "function":
        raise BadInput("each of its tool_calls must be of a function, with a name")
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise BadInput("it must be an object with a role and a content")
    message = {key: x for key, x in given.items() if x is not None and (x != [] or key == "content")}
    if message.get("role") == "assistant":
        message.pop("parsed", None)  # OpenAI's client adds it; it is the content again
        if "content" not in message and "refusal" in message:
            message["content"] = message.pop("refusal")
    role = "system" if message.get("role") == "developer" else message.get("role")
    if not isinstance(role, str) or role not in KEYS:
        raise BadInput(f"its role must be one of {', '.join(KEYS)}")
    if odd := message.keys() - KEYS[role] - {"role", "content"}:
        raise BadInput(f"its key '{min(odd)}' is not supported for the role {role}")
    if odd := {
        key for key in message.keys() & KEYS[role] if not isinstance(message[key], list if key == "tool_calls" else str)
    }:
        raise BadInput(f"its {min(odd)} is of the wrong type")
    if "tool_calls" in message:
        message = {"content": ""} | message | {"tool_calls": list(map(_call, message["tool_calls"]))}
    return message | {"role": role, "content": _text(message.get("content"))}


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """With each content as one string, and without the keys that are null."""
    if not isinstance(messages, list) or not messages:
        raise BadInput("messages must be a list of at least one message")
    checked, called = [], list[Any]()
    for index, message in enumerate(messages):
        with about(f"messages[{index}]"):
            checked.append(message := _message(message))
            called += [call.get("id") for call in message.get("tool_calls", ())]
            if "tool_call_id" in message and message["tool_call_id"] not in called:
                raise BadInput("its tool_call_id is not that of any call before it")
    return checked


def _has_system_role(tokenizer: Any, now: datetime) -> bool:
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    try:
        return "Be brief." in chat_text(tokenizer, turns, True, now)
    except BadInput:
        return False


def render_chat(tokenizer: Any, now: datetime, messages: list[dict[str, Any]], tools: Any) -> str:
    """Up to where the assistant answers. What the template would pass over is refused."""
    if template_style(tokenizer) is None:
        role = "system" if not tools or _has_system_role(tokenizer, now) else "user"
        messages, tools = in_plain_turns(messages, tools, role), None
    if re.search(r"message\.thinking\b", template := str(tokenizer.chat_template)):  # gpt-oss's name for it
        messages = [{key.replace("reasoning_content", "thinking"): x for key, x in one.items()} for one in messages]
    text, place = chat_text(tokenizer, messages, True, now, tools), 0
    for message in messages if len(messages) > 1 else ():
        if message["role"] in ("system", "user"):
            # Some templates take a switch such as /think out of a message, so one of its ends will do.
            ends = (text.find(end.strip(), place) for end in (message["content"][:20], message["content"][-20:]))
            if (found := next((x for x in ends if x >= 0), None)) is None:
                raise BadInput(f"the model's chat template leaves out a message of the role {message['role']}")
            place = found if message["role"] == "user" else place
    for key in ("name", "reasoning_content"):
        if any(key in x and x["role"] != "tool" for x in messages):
            reads = re.search(rf"message(\.|\[['\"]){key}\b", template)
            if not reads:
                raise BadInput(f"the model's chat template has no place for a message's {key}")
    return text
