"""Trains a checkpoint's non-zeros, so that the same options give the same bytes anywhere."""

from .finetuning import finetune
from .receipt import Differs, TrainingReceipt
from .settings import Settings

__all__ = ["Differs", "Settings", "TrainingReceipt", "finetune"]
