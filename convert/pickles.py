"""`torch.save` files. Reading one runs nothing that it names."""

import pickletools
import warnings
from pathlib import Path
from typing import Any

import torch

from ..sparse_ops import BadInput
from .hub import refuse_gguf, refuse_lfs_pointer


class Inert:
    """Stands in for any class or function in a pickle, and keeps only the attributes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def _plain_dict(*_: Any) -> dict[Any, Any]:
    """Stands in for `defaultdict`: torch's loader fills only the kinds of dictionary that it knows."""
    return {}


def is_mapped(path: Path) -> bool:
    """A zip archive is mapped into memory. The format from before torch 1.6 has to be read whole."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def is_pickle(path: Path) -> bool:
    """Whether it begins as either of torch's formats does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(512)
    return b"/data.pkl" in start or torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in start


def _named_globals(path: Path) -> list[str]:
    if is_mapped(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:  # three pickles about the format come before the content's
        codes = [code for _ in range(4) for code in pickletools.genops(file) if code[0].name == "GLOBAL"]
    return [str(name).replace("__builtin__", "builtins").replace(" ", ".") for _, name, _ in codes]


def read_pickle(path: Path) -> Any:
    if not path.is_file():
        raise BadInput(f"{path} is missing")
    try:
        # What torch itself allows, such as the functions that rebuild tensors, goes before these.
        stand_ins: list[Any] = [(_plain_dict if x.endswith("defaultdict") else Inert, x) for x in _named_globals(path)]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            return torch.load(path, weights_only=True, map_location="cpu", mmap=is_mapped(path))
    except Exception as error:  # a broken pickle can raise nearly anything
        refuse_lfs_pointer(path)
        refuse_gguf(path)
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__
        raise BadInput(
            f"{path} is not a whole, plain torch.save file ({cause}). "
            "If torch can load it, save only its tensors again, with torch.save's defaults"
        ) from error


def write_pickle(path: Path, value: Any) -> None:
    """Through a stream: given a path, torch records its name, and hides why a write failed."""
    with path.open("wb") as stream:
        try:
            torch.save(value, stream)
        except RuntimeError as error:  # from closing the archive after a failed write
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
