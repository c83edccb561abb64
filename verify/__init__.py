"""Evidence: hashes, independent runs of one model, and measurements."""

from typing import Any

from ..convert.text.answers import Reply
from ..convert.text.requests import Request
from .checkpoints import verify_checkpoint
from .engine import Engine
from .guard.changes import VerificationError, Verify
from .hashes import get_hash, hash_tensors
from .verdict import Verdict

__all__ = [
    "Engine",
    "InputObserver",
    "Reply",
    "Request",
    "Verdict",
    "VerificationError",
    "Verify",
    "get_hash",
    "hash_tensors",
    "verify_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name != "InputObserver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .guard.observer import InputObserver  # only on demand: torch.onnx is slow to import

    return InputObserver
