"""`torch.save` files. Reading one runs nothing that it names."""

import warnings
from pathlib import Path
from typing import Any

import torch

from ..sparse_ops import BadInput
from .hub import refuse_lfs_pointer


class Inert:
    """Stands in for any class or function in a pickle, and keeps only the attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def read_pickle(path: Path) -> Any:
    if not path.is_file():
        raise BadInput(f"{path} is missing")
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(Inert, name) for name in names]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            return torch.load(path, weights_only=True, map_location="cpu", mmap=True)
    except Exception as error:  # a broken pickle can raise nearly anything
        refuse_lfs_pointer(path)
        lines = str(error).splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "WeightsUnpickler error" in line), lines[0])
        raise BadInput(f"{path} is not a whole, plain torch.save file: {cause}") from error


def write_pickle(path: Path, value: Any) -> None:
    """Through a stream: given a path, torch records its name, and hides why a write failed."""
    with path.open("wb") as stream:
        try:
            torch.save(value, stream)
        except RuntimeError as error:  # from closing the archive after a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
