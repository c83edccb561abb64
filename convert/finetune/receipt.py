"""The record of a fine-tuning, from which anyone can repeat it and find the first step that differs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from ...sparse_ops.general import arithmetic
from ..hub import read_json
from ..versions import read_versions
from .settings import Settings

NAME = "finetune.json"
VERSIONS = {"finetune_version": 1, "general_arithmetic_version": arithmetic.VERSION}


class Differs(Exception):
    """A run that does not repeat its receipt."""


@dataclass
class TrainingReceipt:
    settings: Settings
    model_hash: str
    text_hash: str  # of its token ids
    teacher_hash: str | None
    steps: list[dict[str, Any]] = field(default_factory=list)  # `loss` before each update, and `weights_hash` after
    output_hash: str | None = None  # the new checkpoint's model hash

    @property
    def job(self) -> dict[str, Any]:
        """All that the result depends on."""
        sources = {"model": self.model_hash, "text": self.text_hash, "base model": self.teacher_hash}
        return sources | asdict(self.settings) | VERSIONS

    def check_against(self, claimed: Self) -> None:
        """As far as this run has come."""
        if key := next((key for key, value in self.job.items() if claimed.job[key] != value), None):
            raise Differs(f"the {key} differs: the receipt has {claimed.job[key]}")
        for number, (ours, theirs) in enumerate(zip(self.steps, claimed.steps, strict=False), 1):
            if ours != theirs:
                raise Differs(f"step {number} differs: it gave {ours}, and the receipt has {theirs}")
        if self.output_hash not in (None, claimed.output_hash):
            raise Differs(f"the result differs: the receipt has {claimed.output_hash}")

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(VERSIONS | asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = read_json(Path(path))
        if "finetune_version" not in content:
            raise BadInput(f"{path} is not the receipt of a fine-tuning")
        with about(path):
            read_versions(content, VERSIONS)
        content = {key: value for key, value in content.items() if key not in VERSIONS}
        try:
            receipt = cls(Settings(**content.pop("settings")), **content)
            if not isinstance(receipt.steps, list) or len(receipt.steps) != receipt.settings.steps:
                raise BadInput("it does not list every step")
        except (KeyError, TypeError, BadInput) as error:
            raise BadInput(f"{path} is not a whole receipt: {error}") from error
        return receipt
