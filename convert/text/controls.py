"""Tokenises a chat so that only its template can write control tokens. Typed in a message, they stay text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ...sparse_ops import BadInput
from .spelling import safe_length

TRUSTED_ROLES = ("system", "assistant")  # which may hold tags such as <think>, though no special token


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_string(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _alias(token: int) -> str:
    """No message can hold one, since a lone U+FDD0 is refused wherever aliases are used."""
    return f"\ufdd0{token}\ufdd0"


class Controls:
    """A tokenizer's special tokens, and the added ones that its chat template writes."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, template = tokenizer, str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.items()
        special = {x.content: token for token, x in added if x.special}
        tags = {x.content: token for token, x in added if x.content in template and re.fullmatch(r"\S{3,}", x.content)}
        self.ids = special | tags
        self._special, self._all = _any_of(special), _any_of(self.ids)
        self._special_texts = tuple(special)
        self._counted = {*self.ids.values()} - {tokenizer.unk_token_id}

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[Any, int]]:
        """The same tokenizer, but it knows the control tokens only by their aliases; and the true id of each."""
        if not self.tokenizer.is_fast:
            raise BadInput("a message holds a control token, which this kind of tokenizer cannot spell as text")
        content = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        added = {x["id"]: x for x in content["added_tokens"]}
        for token in self.ids.values():
            added[token] |= {"content": _alias(token), "normalized": False}
        twin = Tokenizer.from_str(json.dumps(content))
        return twin, {twin.token_to_id(x["content"]): token for token, x in added.items()}

    def _count(self, ids: list[int]) -> int:
        return sum(token in self._counted for token in ids)

    def encode(
        self, render: Callable[[Any, Any], str], messages: list[dict[str, Any]], tools: Any
    ) -> tuple[str, list[int]]:
        """The text that `render(messages, tools)` gives, and its ids."""
        mark = (
            f"x{hashlib.sha256(json.dumps([messages, tools]).encode()).hexdigest()[:16]}x"  # so it is in none of them
        )
        typed: list[str] = []

        def hide(value: Any, pattern: re.Pattern[str]) -> Any:
            def note(found: re.Match[str]) -> str:
                typed.append(found[0])
                return f"{mark}{len(typed) - 1}x"

            def hide_in(text: str) -> str:
                """What comes next might complete a token that this text ends by beginning."""
                cut = safe_length(text := pattern.sub(note, text), self._special_texts)
                return text[:cut] + re.sub(".", note, text[cut:], count=1)

            return _each_string(value, hide_in)

        def restore(text: str) -> str:
            return re.sub(rf"{mark}(\d+)x", lambda found: typed[int(found[1])], text)

        hidden = [hide(x, self._special if x["role"] in TRUSTED_ROLES else self._all) for x in messages]
        text = render(hidden, hide(tools, self._all))
        written = self._count([self.ids[x] for x in self._all.findall(text)])
        if not typed:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            if self._count(ids) <= written:  # more, if the tokenizer's normaliser makes one of other characters
                return text, ids
        twin, true_ids = self._twin
        if "\ufdd0" not in text:
            aliased = restore(self._all.sub(lambda found: _alias(self.ids[found[0]]), text))
            ids = [true_ids.get(token, token) for token in twin.encode(aliased, add_special_tokens=False).ids]
            if self._count(ids) <= written:
                return restore(text), ids
        raise BadInput("a message holds a control token, which this tokenizer cannot spell as text; remove it")
