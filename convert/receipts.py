"""Reads and writes receipts of every kind, strictly: a field that a replay would skip is refused."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ..sparse_ops import BadInput, arithmetic
from ..sparse_ops.errors import about
from ..sparse_ops.general import arithmetic as general
from .hub import read_json
from .versions import read_versions


class ReceiptKind(NamedTuple):
    subject: str
    command: str  # which replays it
    versions: dict[str, int]  # their keys tell the kinds apart


CHECKPOINT = ReceiptKind(
    "a checkpoint", "verify CKPT", {"receipt_version": 1, "arithmetic_version": arithmetic.VERSION}
)
GENERATION = CHECKPOINT._replace(versions=CHECKPOINT.versions | {"receipt_version": 2})
GENERAL = {"general_arithmetic_version": general.VERSION}
GRAPH = ReceiptKind("an ONNX model", "verify MODEL.onnx", {"receipt_version": 1} | GENERAL)
TRAINING = ReceiptKind("a fine-tuning", "finetune", {"finetune_version": 1} | GENERAL)


def write_receipt(path: Path, kind: ReceiptKind, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(kind.versions | fields, indent=1) + "\n", encoding="utf-8")


def read_receipt(path: Path, kind: ReceiptKind) -> dict[str, Any]:
    """Its fields. Of its versions, only that of the general arithmetic changes what a replay does, and is kept."""

    def once_each(pairs: list[tuple[str, Any]]) -> None:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise BadInput(f"{path} has the key '{key}' {count} times, and only one of them would be compared")

    content = read_json(path)
    json.loads(path.read_bytes(), object_pairs_hook=once_each)
    if not kind.versions.keys() <= content.keys() and content.get("receipt_version", 1) in (1, 2):
        other = next((x for x in (CHECKPOINT, GRAPH, TRAINING) if x.versions.keys() <= content.keys()), None)
        hint = f", but of {other.subject}; replay it with `samebits {other.command} --replay`" if other else ""
        hint = hint or "; save only what is under its key 'receipt'" * ("receipt" in content)
        raise BadInput(f"{path} is not the receipt of {kind.subject}{hint}")
    with about(path):
        read_versions(content, kind.versions)
    return {key: value for key, value in content.items() if key not in kind.versions.keys() - GENERAL}


def check_fields(content: Any, types: Mapping[str, Any], subject: str = "it") -> None:
    """Exactly these keys, each of exactly its type, so that `true` is no number."""
    if not isinstance(content, dict):
        raise BadInput(f"{subject} is not a JSON object")
    for key, kind in types.items():
        if key not in content or type(content[key]) not in (get_args(kind) or [kind]):
            raise BadInput(f"{subject} has no '{key}', or one of the wrong type")
    if unknown := content.keys() - types.keys():
        raise BadInput(f"{subject} has the key '{min(unknown)}', which this samebits cannot check")
