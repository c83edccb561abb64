"""Reads the headers of a GGUF model's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ... import hub


class _Reader(gguf.GGUFReader):
    """The library's own reads past a file's end without a word, and does not name a tensor that it cannot read."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise BadInput(f"the file is cut short, at {len(self.data):,} bytes; fetch it again")
        if isinstance(self.data, np.memmap):  # whose slices take several times as long
            self.data = np.asarray(self.data)  # type: ignore[assignment]
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        tensors = []
        for field in fields:
            with about(field.name):
                if (number := int(field.parts[4][0])) not in gguf.GGML_QUANT_SIZES:
                    raise BadInput(f"its type, number {number}, is unknown to the gguf package")
                super()._build_tensors(start_offs, [field])
            tensors += self.tensors
        self.tensors = tensors


@dataclass(frozen=True)
class Stored:
    """A tensor, which is read each time that it is needed: pages of a mapped file count against the process."""

    path: Path
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    start: int
    size: int

    def read(self) -> np.ndarray:
        """uint8 [rows, bytes]."""
        if len(data := np.fromfile(self.path, np.uint8, self.size, offset=self.start)) < self.size:
            raise BadInput(f"{self.path}: {self.name}: the file is cut short")
        return data.reshape(*self.shape[:-1], -1)


def _read_header(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    if not path.is_file():
        raise BadInput(f"{path} is missing")
    hub.refuse_lfs_pointer(path)
    try:
        with about(path):
            reader = _Reader(path)
            if reader.byte_order != "I":
                raise BadInput("it is big-endian; change that with gguf-convert-endian")
        settings = {name: field.contents() for name, field in reader.fields.items()}
    except BadInput:
        raise
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise BadInput(f"{path} is damaged, or is not a GGUF file: {error}") from error
    tensors = [
        Stored(path, x.name, x.tensor_type, tuple(reversed(x.shape.tolist())), x.data_offset, int(x.n_bytes))
        for x in reader.tensors
    ]
    return settings, tensors


def read_headers(paths: list[Path]) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The model's settings, and its tensors by their names in the files."""
    headers = [_read_header(path) for path in paths]
    tensors: dict[str, Stored] = {}
    for index, (path, (settings, some)) in enumerate(zip(paths, headers, strict=True)):
        number, count = settings.get("split.no", 0), settings.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            raise BadInput(
                f"{path} is part {number + 1} of {count}; the parts' names must end as -00001-of-{count:05}.gguf"
            )
        for tensor in some:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise BadInput(f"{path}: there is more than one {tensor.name}")
    return headers[0][0], tensors
