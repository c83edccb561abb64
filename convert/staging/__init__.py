"""Output that appears whole or not at all, and destroys only what an earlier output wrote."""

from .inputs import reading
from .outputs import check_file, staged_file, staged_folder

__all__ = ["check_file", "reading", "staged_file", "staged_folder"]
