"""llama.cpp's GGUF files."""

from pathlib import Path

from ..base import BaseModel
from .finding import find_files


def open_gguf(name: str | Path) -> BaseModel | None:
    if not (paths := find_files(name)):
        return None
    from .model import read_gguf  # nothing else needs the gguf package

    return read_gguf(paths)
