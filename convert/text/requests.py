"""What is asked of a model, and the token ids and grammar that it comes to."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from ...sparse_ops import BadInput, Sampler
from .channels import ANSWER_HEADER, has_channels
from .chats import check_messages, render_chat
from .controls import Controls
from .grammars import Grammars, Matcher
from .spelling import spell
from .tokens import DATE_FORMAT, check_unicode, reads_date, token_ids
from .tools import TAGGED, Style, check_tools, template_style

MOST_STOPS, STOP_LENGTH, MOST_LOGPROBS = 16, 256, 20


def _named(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


@dataclass(frozen=True)
class Request:
    """It has a `prompt` to continue, as text or token ids, or `messages` to answer."""

    prompt: str | Sequence[int] | None = None
    messages: list[dict[str, Any]] | None = None
    max_new_tokens: int | None = None  # None is up to the end of the context
    sampler: Sampler = field(default_factory=Sampler)
    stop: str | Sequence[str] = ()
    schema: dict[str, Any] | None = None  # of the JSON that the answer must be
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    date: str | None = None  # for a chat template that prints it; None is now
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each new one
    prompt_logprobs: bool = False  # and beside the prompt's
    receipt: bool = False
    owner: str = ""  # only requests of one owner share cached prefixes

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise BadInput("a request takes either a prompt or messages")
        if isinstance(self.prompt, bytes) or not isinstance(self.date, str | None):
            raise BadInput("a prompt must be a string or token ids, and a date a string")
        if self.max_new_tokens is not None and (type(self.max_new_tokens) is not int or self.max_new_tokens < 0):
            raise BadInput(f"max_new_tokens is {self.max_new_tokens!r}; it must be a whole number, 0 or more")
        if self.receipt and self.max_new_tokens == 0:
            raise BadInput("a receipt needs at least one new token")
        if len(self.stops) > MOST_STOPS or not all(type(x) is str and 0 < len(x) <= STOP_LENGTH for x in self.stops):
            raise BadInput(f"stop takes up to {MOST_STOPS} strings, each of 1 to {STOP_LENGTH} characters")
        if self.logprobs not in (None, *range(MOST_LOGPROBS + 1)) or (self.prompt_logprobs and self.logprobs is None):
            raise BadInput(f"logprobs is {self.logprobs!r}; it must be from 0 to {MOST_LOGPROBS}")
        if self.schema is not None and not isinstance(self.schema, dict):
            raise BadInput("a schema must be a JSON object")
        if self.messages is None and (self.tools is not None or self.date is not None):
            raise BadInput("tools and a date go with messages, not with a prompt")
        try:
            parts = [self.messages, self.tools, self.schema, self.stops]
            check_unicode(json.dumps(parts, allow_nan=False, ensure_ascii=False), "the request")
        except BadInput:
            check_messages(self.messages) if self.messages else None  # which says where, if it is in a message
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"messages, tools and a schema must be plain JSON: {error}") from error
        for name in ("prompt", "messages", "stop", "schema", "tools", "tool_choice"):  # the caller's may change
            value = getattr(self, name)
            object.__setattr__(self, name, value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value))

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def callable(self) -> tuple[list[dict[str, Any]], bool]:
        """The functions that may be called, and whether one must be."""
        known = {} if self.tools is None else check_tools(self.tools)
        named: Any = [_named(name) for name in known]
        match self.tool_choice:
            case "none":
                return [], False
            case "auto" | "required" as mode:
                chosen = named
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(chosen)},
            }:
                pass
            case one:
                mode, chosen = "required", [one]
        if any(x not in named for x in chosen) or (mode == "required" and not chosen):
            raise BadInput("tool_choice must be none or auto; or, with tools, required or a choice among them")
        return [function for name, function in known.items() if _named(name) in chosen], mode == "required"


@dataclass(frozen=True)
class Prepared:
    request: Request
    ids: list[int]
    text: str | None  # the rendered prompt, unless it came as ids
    date: str | None  # if the chat template reads it
    limit: int
    style: Style | None  # if a tool may be called
    matcher: Matcher | None
    is_lazy: bool  # the matcher holds only once the model begins a call
    in_channels: bool = False


class Language:
    """A checkpoint's tokenizer, with its model's number of tokens and its end tokens. Threads may share it."""

    def __init__(self, tokenizer: Any, size: int, ends: list[int]) -> None:
        self.tokenizer, self.size, self.ends = tokenizer, size, ends
        self.special = {token: x.content for token, x in tokenizer.added_tokens_decoder.items() if x.special}
        self.grammars = Grammars(tokenizer, size, ends)
        self.token_bytes = lru_cache(maxsize=None)(self._token_bytes)

    @cached_property
    def _controls(self) -> Controls:
        return Controls(self.tokenizer)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _token_bytes(self, token: int) -> bytes:
        """As it stands in the middle of a text."""
        before = self.tokenizer("a", add_special_tokens=False).input_ids
        text = spell(self.tokenizer, [*before, token])[len(spell(self.tokenizer, before)) :]
        return self.grammars.tokens.decode_bytes([token]) if "\ufffd" in text else text.encode()

    def _chat(self, request: Request, context: int) -> tuple[str, list[int], str | None]:
        try:
            now = datetime.strptime(request.date, DATE_FORMAT) if request.date is not None else datetime.now()
        except ValueError as error:
            raise BadInput(f"the date must be like 2027-01-31 23:59:00: {error}") from error

        if request.date is not None and not reads_date(self.tokenizer):
            raise BadInput("the model's chat template does not read the date, so leave it out")

        def render(messages: list[dict[str, Any]], tools: Any) -> str:
            text = render_chat(self.tokenizer, now, messages, tools)
            if len(text) > 16 * context and len(text) > self._longest_token * context:  # without tokenising it
                raise BadInput(f"the prompt's {len(text)} characters cannot fit the context of {context} tokens")
            return text

        text, ids = self._controls.encode(render, check_messages(request.messages), request.tools)
        return text, ids, now.strftime(DATE_FORMAT) if reads_date(self.tokenizer) else None

    def _prompt(self, request: Request, context: int) -> tuple[str | None, list[int], str | None]:
        if request.prompt is None:
            return self._chat(request, context)
        if isinstance(request.prompt, str):
            return request.prompt, token_ids(self.tokenizer, request.prompt, context + 1).tolist(), None
        return None, list(request.prompt), None

    def prepare(self, request: Request, context: int, limit_text: str | None = None) -> Prepared:
        """All that can be refused is refused here. The `context` is for the prompt and the new tokens."""
        limit_text = limit_text or f"the context limit of {context}"
        request.sampler.check_vocabulary(self.size)
        functions, must_call = request.callable()
        if must_call and request.schema is not None:
            raise BadInput("a schema has no use where tool_choice demands a call")
        text, ids, date = self._prompt(request, context)
        is_lazy = not must_call and request.schema is None
        in_channels = request.messages is not None and has_channels(self.special, str(text))
        if in_channels and not is_lazy:  # the grammar has no room for a header, or for reasoning
            text, ids = f"{text}{ANSWER_HEADER}", ids + self.tokenizer.encode(ANSWER_HEADER, add_special_tokens=False)
        if not ids:
            raise BadInput("the prompt is empty")
        if odd := [x for x in ids if type(x) is not int or not 0 <= x < self.size]:
            raise BadInput(f"the prompt's token id {odd[0]!r} is not an int within the vocabulary of {self.size}")
        if (room := context - len(ids)) < (request.max_new_tokens != 0):
            raise BadInput(f"the prompt leaves no room in {limit_text}")
        if (limit := room if request.max_new_tokens is None else request.max_new_tokens) > room:
            raise BadInput(f"a prompt of {len(ids)} tokens and {limit} new ones pass {limit_text}")
        style = (template_style(self.tokenizer) or TAGGED) if functions else None
        parallel = request.parallel_tool_calls and request.tool_choice not in [_named(x["name"]) for x in functions]
        matcher = None
        if functions or request.schema is not None:
            matcher = self.grammars.matcher(request.schema, functions, style or TAGGED, parallel)
        return Prepared(request, ids, text, date, limit, style, matcher, is_lazy, in_channels and is_lazy)
