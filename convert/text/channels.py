"""gpt-oss answers in several messages, and each one's header names its channel. That of `analysis` is its reasoning."""

from collections.abc import Mapping
from typing import Any

from .spelling import Speller, spell

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
ANSWER_HEADER = f"{CHANNEL}final{MESSAGE}"


def has_channels(special: Mapping[int, str], prompt: str) -> bool:
    """Whether the answer to a rendered chat comes in them."""
    return prompt.endswith(f"{START}assistant") and {CHANNEL, MESSAGE} <= {*special.values()}


class Channels:
    """Takes the headers and the reasoning out of the new tokens."""

    def __init__(self, tokenizer: Any, special: Mapping[int, str]) -> None:
        self.tokenizer, self.special, self._speller = tokenizer, special, Speller(tokenizer, special, ())
        self._header: list[int] | None = None
        self._is_reasoning = False

    def add(self, token: int) -> str | None:
        """What it adds to the reasoning, or None if it is a part of the answer."""
        mark = self.special.get(token)
        if mark in (START, CHANNEL):
            self._header = []
        elif self._header is None:
            return self._speller.add(token) if self._is_reasoning else None
        elif mark == MESSAGE:
            self._is_reasoning, self._header = spell(self.tokenizer, self._header).startswith("analysis"), None
        else:
            self._header.append(token)
        return ""

    def rest(self) -> str:
        return self._speller.rest()
