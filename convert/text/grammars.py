"""JSON schemas and tool calls as masks over the vocabulary, through llguidance."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...sparse_ops import BadInput
from .tools import Style

# One layout. Where any white space may come, a small model can write it until its tokens run out.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


# Left to itself, it would spell forced text as the tokenizer does, control tokens included.
OPTIONS = '%llguidance {"no_forcing": true}'
EXACT = 2**53 - 1  # llguidance holds numbers as doubles
LOWER, UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def _enforceable(value: Any, strict: bool, key: str = "", is_data: bool = False) -> Any:
    """Refuses what llguidance would take and then not keep to. Bounds such as int64's are drawn in."""
    if key in ("default", "examples") and not is_data and not isinstance(value, dict):
        return value
    if isinstance(value, list):
        return [_enforceable(x, strict, "", is_data) for x in value]
    if isinstance(value, dict):
        least = value.get("minProperties")
        if strict and type(least) is int and least > max(1, len(value.get("required") or ())):
            raise BadInput("the schema's minProperties cannot be enforced, since a key could repeat; use required")
        return {name: _enforceable(x, strict, name, is_data or name in ("const", "enum")) for name, x in value.items()}
    if type(value) in (int, float) and abs(value) > EXACT:
        if is_data or key not in (LOWER if value < 0 else UPPER):
            raise BadInput(f"the schema's number {value} is past 2^53, so it cannot be enforced; make it a string")
        return EXACT if value > 0 else -EXACT
    return value


def _json(schema: dict[str, Any], strict: bool = True) -> str:
    """Unless it is `strict`, keywords that cannot be enforced are only for the model to read."""
    if "x-guidance" in schema:
        raise BadInput("a schema may not have the key x-guidance")
    if wrapper := schema.keys() & {"schema", "json_schema"}:
        raise BadInput(f"the schema is wrapped in another object; give what is under '{min(wrapper)}'")
    options = LAYOUT if strict else LAYOUT | {"lenient": True, "coerce_one_of": True}
    return f"%json {json.dumps(_enforceable(schema, strict) | {'x-guidance': options})}"


def _cause(error: str) -> str:
    """Without the place in our grammar, and the advice on options that are not the caller's."""
    cause = re.sub(r"^at \d+\(\d+\): |<non-verbose/>", "", re.split(r"\n *\d+ \||Enable '", error)[0])
    return "nothing can satisfy it" if "NoExtension" in cause else " ".join(cause.split())[:300]


class Matcher:
    """How far one text has come in a grammar."""

    def __init__(self, inner: Any, size: int) -> None:
        self._inner, self._size = inner, size

    def copy(self) -> "Matcher":
        return Matcher(self._inner.deep_copy(), self._size)

    def _check(self) -> None:
        if self._inner.is_error():
            raise BadInput(f"the schema cannot be followed: {_cause(self._inner.get_error())}")

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._inner.compute_logit_bias(), np.uint8)[: self._size] != 0
        self._check()
        return mask

    def add(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()

    def try_all(self, tokens: list[int]) -> bool:
        return self._inner.try_consume_tokens(tokens) == len(tokens)

    @property
    def is_whole(self) -> bool:
        return self._inner.is_accepting()

    @property
    def has_ended(self) -> bool:
        return self._inner.is_stopped()


class Grammars:
    def __init__(self, tokenizer: Any, size: int, ends: Sequence[int]) -> None:
        self.tokenizer, self.size, self.ends = tokenizer, size, [token for token in ends if 0 <= token < size]

    @cached_property
    def tokens(self) -> Any:
        """llguidance's tokenizer. It needs an end token, so a model without one gets one past its vocabulary."""
        from llguidance.hf import from_tokenizer

        spare = max(self.size, len(self.tokenizer))
        try:
            return from_tokenizer(self.tokenizer, spare + 1, self.ends or spare)
        except ValueError as error:
            raise BadInput(f"schemas and tools cannot be used with this tokenizer: {error}") from error

    def _marks(self, marks: Sequence[str]) -> str:
        def literal(mark: str) -> str:
            first, *rest = self.tokens.tokenize_str(mark, parse_special=True)
            return f"<[{first}]>" if not rest and self.tokens.is_special_token(first) else json.dumps(mark)

        return " GAP? ".join(map(literal, marks))

    def _calls(self, functions: list[dict[str, Any]], style: Style, parallel: bool) -> list[str]:
        more = f"(GAP? {self._marks(style.between)} GAP? call)*" if parallel and style.between else ""
        opening = style.opening and f"{self._marks(style.opening)} GAP?"
        closing = style.closing and f"GAP? {self._marks(style.closing)}"
        rules = [f"calls: {opening or ''} call {more} {closing or ''}", r"GAP: /[ \n]/"]
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(functions))))
        for index, function in enumerate(functions):
            head = json.dumps({"name": function["name"], style.key: 0}).removesuffix("0}")
            schema = {"type": "object"} | (function.get("parameters") or {"additionalProperties": False})
            rules.append(f'call{index}: {json.dumps(head)} arguments{index} "}}"')
            rules.append(f"arguments{index}: {_json(schema, bool(function.get('strict')))}")
        return rules

    def matcher(
        self, schema: dict[str, Any] | None, functions: list[dict[str, Any]], style: Style, parallel: bool
    ) -> Matcher:
        """For an answer in the schema, or calls of the functions, or either."""
        from llguidance import LLMatcher, LLParserLimits

        starts = ["answer"] * (schema is not None) + ["calls"] * bool(functions)
        rules = [f"start: {' | '.join(starts)}", *([] if schema is None else [f"answer: {_json(schema)}"])]
        rules += self._calls(functions, style, parallel) if functions else []
        inner = LLMatcher(
            self.tokens, "\n".join([OPTIONS, *rules]), log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        (matcher := Matcher(inner, self.size)).allowed()  # which refuses what is wrong with it
        return matcher
