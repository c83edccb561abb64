"""The record of a fine-tuning, from which anyone can repeat it and find the first step that differs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from ...sparse_ops.general.versions import rules
from ..receipts import GENERAL, TRAINING, check_fields, read_receipt, write_receipt
from .settings import Settings

NAME = "finetune.json"
HASHES = {"model_hash": str, "text_hash": str, "teacher_hash": str | None, "output_hash": str}
# Spelled out, so that a setting that is added later is not asked of older receipts.
SETTINGS = dict.fromkeys(("steps", "seed", "batch", "context"), int) | {"optimizer": str}
RATES = dict.fromkeys(("learning_rate", "clip", "dropout"), int | float)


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
    general_arithmetic_version: int = field(default_factory=lambda: rules().VERSION)

    @property
    def job(self) -> dict[str, Any]:
        """All that the result depends on."""
        sources = {"model": self.model_hash, "text": self.text_hash, "base model": self.teacher_hash}
        versions = TRAINING.versions | dict.fromkeys(GENERAL, self.general_arithmetic_version)
        return sources | asdict(self.settings) | versions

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
        write_receipt(path, TRAINING, asdict(self))

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = read_receipt(Path(path), TRAINING)
        with about(f"{path} is not a whole receipt"):
            check_fields(content, HASHES | {"settings": dict, "steps": list} | dict.fromkeys(GENERAL, int))
            check_fields(content["settings"], SETTINGS | RATES, "its 'settings'")
            receipt = cls(Settings(**content.pop("settings")), **content)
            if len(receipt.steps) != receipt.settings.steps:
                raise BadInput("it does not list every step")
            for number, step in enumerate(receipt.steps, 1):
                check_fields(step, {"loss": int | float, "weights_hash": str}, f"step {number}")
        return receipt
