"""Where weights come from. A source gives each layer as floats, as two factors, or as integers that are ready."""

from collections.abc import Callable
from pathlib import Path

from ...sparse_ops import BadInput
from .base import BaseModel
from .floats import open_floats

# They are tried in turn. Each gives None for what is not of its kind, but for the last, which says what is wrong.
SOURCES: list[Callable[[str | Path], BaseModel | None]] = [open_floats]


def open_source(name: str | Path) -> BaseModel:
    """From a hub name or a path."""
    if name == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the base model's name is empty")
    return next(base for source in SOURCES if (base := source(name)) is not None)
