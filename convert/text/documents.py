"""Users' text files: plain text, JSON Lines or JSON. Each is read only as far as it is needed."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .tokens import chat_text, check_unicode, open_text, read_pieces, token_ids

CHAT_DATE = datetime(2025, 1, 1)  # for templates that print the date: a file gives the same tokens on every day


def json_values(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    """Each line's JSON value and its place; or the file's, if the first line is only the start of one."""
    first = True
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        whole = first and line.rstrip().endswith(("[", "{", ",")) | line.lstrip().startswith("[")
        try:
            try:
                place, value = f"{path}, line {number}", json.loads(line.rstrip("\n"))
            except json.JSONDecodeError:
                if not whole:
                    raise
                place, value = str(path), json.loads(line + file.read())
        except json.JSONDecodeError as error:
            where = f"line {number + error.lineno - 1}, column {error.colno}"
            raise BadInput(f"{path}, {where}: it is neither JSON Lines nor JSON: {error.msg}") from error
        except UnicodeDecodeError:
            raise
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {number}: it is neither JSON Lines nor JSON: {error}") from error
        first = False
        yield place, value


def is_chat(value: Any) -> bool:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)

    return isinstance(value, list) and len(value) > 0 and all(map(is_turn, value))


def records(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    for place, value in json_values(path, file):
        if isinstance(value, list) and not is_chat(value):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def _document(record: Any, tokenizer: Any, first: bool) -> str:
    fields = record if isinstance(record, dict) else {"text": record, "messages": record}
    if isinstance(fields.get("text"), str) and (fields["text"] or not is_chat(fields.get("messages"))):
        return check_unicode(fields["text"])
    if not is_chat(fields.get("messages")):
        found = f"has the keys {list(record)}" if isinstance(record, dict) else f"is {json.dumps(record)[:40]}"
        raise BadInput(
            f'the record {found}; it must be a string, or have a "text" string, '
            'or "messages" that each have a "role" and a "content"'
        )
    text = chat_text(tokenizer, fields["messages"], False, CHAT_DATE, fields.get("tools"))
    # Most templates begin with the token that the tokenizer itself puts before the whole text.
    doubled = first and tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
    return text.removeprefix(tokenizer.bos_token) if doubled else text


def read_documents(path: Path, tokenizer: Any) -> Iterator[str]:
    """Plain text, in pieces; or, if the name says JSON, its records' texts with a blank line between them."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield from read_pieces(path)
        return
    with open_text(path) as file:
        for index, (place, record) in enumerate(records(path, file)):
            with about(place):
                text = _document(record, tokenizer, first=index == 0)
            yield f"\n\n{text}" if index else text


def file_ids(tokenizer: Any, path: Path, vocabulary: int, limit: int | None = None) -> Tensor:
    """The file's first `limit` tokens, for a model that has `vocabulary` of them."""
    ids = token_ids(tokenizer, read_documents(path.expanduser(), tokenizer), limit)
    if len(ids) and (last := int(ids.max())) >= vocabulary:
        raise BadInput(
            f"{path} has the token {tokenizer.convert_ids_to_tokens(last)!r}, whose id {last} is outside the model's "
            f"vocabulary of {vocabulary}; remove it from the text, or resize the model's embedding"
        )
    return ids
