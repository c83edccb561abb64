"""Evidence: hashes, independent runs of one model, and measurements."""

from .hashes import get_hash, hash_tensors
from .verdict import Verdict, verify_checkpoint

__all__ = ["Verdict", "get_hash", "hash_tensors", "verify_checkpoint"]
