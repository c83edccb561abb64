"""Tools: how a model is told of them, how it writes a call, and how the calls are read back."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ...sparse_ops import BadInput

MOST_TOOLS = 128
INSTRUCTIONS = """You can call these functions:
{}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>. If no function helps, answer as usual."""


@dataclass(frozen=True)
class Style:
    """The marks around a model's calls. Each call is a JSON object with a `name`, and its arguments under `key`."""

    sign: str  # which a chat template in this style holds
    opening: tuple[str, ...]
    between: tuple[str, ...] | None  # None if it makes one call at a time
    closing: tuple[str, ...]
    key: str = "arguments"

    @property
    def trigger(self) -> str:
        return self.opening[0] if self.opening else '{"name"'


TAGGED = Style("<tool_call>", ("<tool_call>",), ("</tool_call>", "<tool_call>"), ("</tool_call>",))
STYLES = (
    TAGGED,  # Qwen, SmolLM, Hermes
    Style("[TOOL_CALLS]", ("[TOOL_CALLS]", "["), (",",), ("]",)),  # Mistral
    Style('"parameters": ', (), None, (), "parameters"),  # Llama 3
)


def template_style(tokenizer: Any) -> Style | None:
    """None if its template has no tools, or writes calls in a way that we cannot read."""
    template = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
    if not re.search(r"\btools\b", template) or '"name"' not in template.replace("\\", ""):
        return None
    if "<function=" in template or "<arg_key>" in template:  # the same tags, but no JSON between them
        return None
    return next((style for style in STYLES if style.sign in template), None)


def check_tools(tools: Any) -> dict[str, dict[str, Any]]:
    """The functions, by name."""
    if not isinstance(tools, list) or not 0 < len(tools) <= MOST_TOOLS:
        raise BadInput(f"tools must be a list of 1 to {MOST_TOOLS} functions")
    types = {"name": str, "description": str | None, "parameters": dict | None, "strict": bool | None}
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool != {"type": "function", "function": function}:
            raise BadInput(f'tools[{index}] must be {{"type": "function", "function": {{"name": …}}}}')
        if odd := [key for key, x in ({"name": None} | function).items() if not isinstance(x, types.get(key, ()))]:
            raise BadInput(f"tools[{index}].function.{odd[0]} is missing, unknown or of the wrong type")
        if not re.fullmatch(r"[\w.-]{1,64}", function["name"], re.ASCII) or function["name"] in functions:
            raise BadInput(f"tools[{index}] needs a name of its own, of up to 64 letters, digits, _, . and -")
        functions[function["name"]] = function
    return functions


def in_plain_turns(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, role: str
) -> list[dict[str, Any]]:
    """The same chat for a template that knows no tools. `role` describes them first, and calls are `TAGGED`."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [turns.pop()["content"]] if before.get("role") == "tool" else []
            results = [*earlier, f"<tool_response>\n{message['content']}\n</tool_response>"]
            message = {"role": "user", "content": "\n".join(results)}
        elif calls := message.get("tool_calls"):
            written = (f"<tool_call>\n{json.dumps(x['function'], ensure_ascii=False)}\n</tool_call>" for x in calls)
            message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *written]))}
        turns.append(message)
    if tools:
        told = INSTRUCTIONS.format("\n".join(json.dumps(x["function"], ensure_ascii=False) for x in tools))
        own = [turns.pop(0)["content"]] if turns[0]["role"] == role else []
        turns.insert(0, {"role": role, "content": "\n\n".join([*own, told] if role == "system" else [told, *own])})
    return turns


def read_calls(text: str, style: Style, names: list[str], tokens: list[int]) -> list[dict[str, Any]]:
    """Of a text that the calls' grammar has accepted, in OpenAI's form. `tokens` give each call an id."""
    calls, place = [], 0
    while (place := text.find("{", place)) >= 0:
        try:
            call, place = json.JSONDecoder().raw_decode(text, place)
        except (ValueError, RecursionError):
            return []
        if list(call) != ["name", style.key] or call["name"] not in names:
            return []
        function = {"name": call["name"], "arguments": json.dumps(call[style.key], ensure_ascii=False)}
        key = hashlib.sha256(f"{tokens} {place}".encode()).hexdigest()[:9]  # Mistral's template wants nine
        calls.append({"id": key, "type": "function", "function": function})
    return calls
