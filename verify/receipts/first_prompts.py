"""The token ids that a prompt had in a receipt of version 1, where a chat was one turn and the date went unrecorded."""

import re
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

from ...convert.text.tokens import chat_text, check_unicode, reads_date, token_ids

FIRST_YEAR = 2025  # no receipt is older


def _chat(tokenizer: Any, prompt: str, now: datetime) -> str:
    return chat_text(tokenizer, [{"role": "user", "content": check_unicode(prompt)}], True, now)


def _chat_ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _matches_some_day(tokenizer: Any, prompt: str, ids: list[int]) -> bool:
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


def prompt_problem(tokenizer: Any, prompt: str, chat: bool, ids: list[int]) -> str | None:
    today = (
        _chat_ids(tokenizer, _chat(tokenizer, prompt, datetime.now()))
        if chat
        else token_ids(tokenizer, prompt).tolist()
    )
    if today == ids:
        return None
    if not (chat and reads_date(tokenizer)):
        return "this tokenizer does not turn the receipt's prompt into its token ids"
    if _matches_some_day(tokenizer, prompt, ids):
        return None
    return (
        "the chat template prints the date, which 0.1.0 did not record, and no day turns the receipt's prompt into "
        "its token ids; if the template prints the time of day too, generate the receipt again"
    )
