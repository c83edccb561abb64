"""Where weights come from. A source gives each layer as floats, as two factors, or as integers that are ready."""

from collections.abc import Callable
from pathlib import Path

from ...sparse_ops import BadInput
from .base import BaseModel
from .floats import open_floats

# Each gives None for what is not of its kind. Plain floats are tried after them all.
SOURCES: list[Callable[[str | Path], BaseModel | None]] = []


def open_source(name: str | Path) -> BaseModel:
    """From a hub name or a path."""
    if name == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the base model's name is empty")
    return next(base for source in (*SOURCES, open_floats) if (base := source(name)) is not None)
