"""Reads `torch.save` files without running anything that they name."""

import warnings
from pathlib import Path
from typing import Any

import torch

from ..sparse_ops import BadInput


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
        with path.open("rb") as stream:
            if stream.read(24) == b"version https://git-lfs.":
                raise BadInput(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`") from error
        lines = str(error).splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "WeightsUnpickler error" in line), lines[0])
        raise BadInput(f"{path} is not a whole, plain torch.save file: {cause}") from error
