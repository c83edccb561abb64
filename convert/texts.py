"""Users' text files, as token ids."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..sparse_ops import BadInput


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: {error}") from error


def _document(line: str) -> str:
    record = json.loads(line)
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise ValueError('it is neither a string nor an object with a "text" string')
    return text


def read_documents(path: Path) -> str:
    """Plain text; or, if the name says JSON Lines, its texts with a blank line between them."""
    text = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return text
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            documents += [_document(line)] if line.strip() else []
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: not a record of JSON Lines: {error}") from error
    return "\n\n".join(documents)


def token_ids(tokenizer: Any, text: str) -> Tensor:
    return torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64)
