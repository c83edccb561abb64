"""New tokens as text, a piece at a time."""

from collections.abc import Collection, Sequence
from typing import Any

CONTEXT = 8  # tokens of a prompt. Whether a token starts with a space can depend on those before it.


def spell(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class Speller:
    """Its pieces are whole characters. The `silent` tokens have no text."""

    def __init__(self, tokenizer: Any, silent: Collection[int], prompt: Sequence[int]) -> None:
        self.tokenizer, self.silent = tokenizer, silent
        self._spelled, self._waiting = [x for x in prompt[-CONTEXT:] if x not in silent], list[int]()

    def _piece(self) -> str:
        return spell(self.tokenizer, self._spelled + self._waiting)[len(spell(self.tokenizer, self._spelled)) :]

    def add(self, token: int) -> str:
        if token in self.silent:
            return ""
        self._waiting.append(token)
        if not (piece := self._piece()) or piece.endswith("\ufffd"):
            return ""
        self._spelled, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        """What was still waiting for the end of a character."""
        piece, self._waiting = self._piece(), []
        return piece


def first_mark(text: str, marks: Sequence[str]) -> tuple[int, str] | None:
    """The one that is complete first, so that the cuts between pieces do not matter; and where it starts."""
    found = [(place + len(mark), place, mark) for mark in marks if (place := text.find(mark)) >= 0]
    return min(found)[1:] if found else None


def safe_length(text: str, marks: Sequence[str]) -> int:
    """Of the text's start, in which none of the marks can be beginning."""
    starts, first = {mark[0] for mark in marks}, max(0, len(text) - max(map(len, marks), default=0))
    places = (i for i in range(first, len(text)) if text[i] in starts)
    return next((i for i in places if any(mark.startswith(text[i:]) for mark in marks)), len(text))
