"""Reads a receipt's JSON strictly: a field that a reader could see and a replay would skip is refused."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from ..sparse_ops import BadInput
from .hub import read_json


def read_record(path: Path) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise BadInput(f"{path} has the key '{key}' {count} times, and only one of them would be compared")

    content = read_json(path)
    json.loads(path.read_bytes(), object_pairs_hook=once_each)
    return content


def check_fields(content: Any, types: Mapping[str, Any], subject: str = "it") -> None:
    """Exactly these keys, each of exactly its type, so that `true` is no number."""
    if not isinstance(content, dict):
        raise BadInput(f"{subject} is not a JSON object")
    for key, kind in types.items():
        if key not in content or type(content[key]) not in (get_args(kind) or [kind]):
            raise BadInput(f"{subject} has no '{key}', or one of the wrong type")
    if unknown := content.keys() - types.keys():
        raise BadInput(f"{subject} has the key '{min(unknown)}', which this samebits cannot check")
