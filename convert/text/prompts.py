"""A prompt's token ids, which depend on the date if a chat template prints it."""

import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from ...sparse_ops import BadInput
from .tokens import chat_text, check_unicode, token_ids

DATE_FORMAT = "%Y-%m-%d %H:%M:%S"
FIRST_YEAR = 2025  # no receipt is older


@dataclass(frozen=True)
class Prompt:
    text: str
    chat: bool
    date: str | None  # local, if the chat template reads it
    ids: list[int]


def _chat(tokenizer: Any, prompt: str, now: datetime) -> str:
    return chat_text(tokenizer, [{"role": "user", "content": check_unicode(prompt)}], True, now)


def _chat_ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def read_prompt(tokenizer: Any, text: str, chat: bool, date: str | None = None) -> Prompt:
    """At that date and time, or else now."""
    date = date or datetime.now().strftime(DATE_FORMAT)
    if chat:
        ids = _chat_ids(tokenizer, _chat(tokenizer, text, datetime.strptime(date, DATE_FORMAT)))
    else:
        ids = token_ids(tokenizer, text).tolist()
    if not ids:
        raise BadInput("the prompt is empty")
    return Prompt(text, chat, date if chat and "strftime_now" in str(tokenizer.chat_template) else None, ids)


def matches_some_day(tokenizer: Any, prompt: str, ids: list[int]) -> bool:
    """Whether the chat has exactly these ids on some day. Only real days are tried, so no text can pose as a date."""
    spelled, asked = (Counter(re.findall(r"(?=((?:19|20)\d\d))", x)) for x in (tokenizer.decode(ids), prompt))
    recent = range(datetime.now().year + 1, FIRST_YEAR - 1, -1)
    last = None
    for year in dict.fromkeys([*map(int, spelled - asked), *recent]):
        for day in (datetime(year, 1, 1) + timedelta(days) for days in range(366)):
            if (text := _chat(tokenizer, prompt, day)) != last and _chat_ids(tokenizer, text) == ids:
                return True
            last = text
    return False
