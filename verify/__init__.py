"""Evidence: hashes, independent runs of one model, and measurements."""

from typing import Any

from .checkpoints import verify_checkpoint
from .guard.changes import VerificationError, Verify
from .hashes import get_hash, hash_tensors
from .verdict import Verdict

__all__ = ["InputObserver", "Verdict", "VerificationError", "Verify", "get_hash", "hash_tensors", "verify_checkpoint"]


def __getattr__(name: str) -> Any:
    if name != "InputObserver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .guard.observer import InputObserver  # only on demand: torch.onnx is slow to import

    return InputObserver
