"""A checkpoint's model whose matrices stay on disk, and are read and checked each time that they are used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops import BadInput, Damaged, formats
from ...sparse_ops.errors import about
from ...sparse_ops.formats import Dense16, Packed
from ...sparse_ops.model.matrix import Matrix
from .. import hub
from ..checkpoint import storage
from ..checkpoint.assemble import take_matrix
from ..checkpoint.config import read_config
from . import SamebitsForCausalLM, load_model


@dataclass(eq=False)
class _Unread(Mapping[str, Tensor]):
    """A matrix's tensors, of which only the scales are held."""

    scales: Tensor
    read: Callable[[], Packed]

    def __getitem__(self, name: str) -> Tensor:
        return self.scales if name == "scales" else self.read().tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.read().tensors)

    def __len__(self) -> int:
        return len(self.read().tensors)


class StreamedMatrix(Matrix):
    """Only `packed`, and what is made from that, describes it."""

    def __init__(self, kind: type[Packed], columns: int, scales: Tensor, read: Callable[[], Packed]) -> None:
        super().__init__(Dense16(columns, {"values": torch.empty(0, dtype=torch.int16), "scales": scales}))
        self._packed = kind(columns, _Unread(self._packed.scales, read))

    def check_edits(self) -> None:
        """Each reading is checked."""


def stream_model(path: str | Path) -> SamebitsForCausalLM:
    """For exporting, in the memory of one layer. A single file is loaded whole."""
    if not ((folder := Path(path).expanduser()) / storage.MANIFEST).exists():
        return load_model(path)
    config, shards = read_config(folder), storage.Shards(folder)

    @lru_cache(maxsize=1)
    def read_matrix(name: str, columns: int) -> Packed:
        stored = {key: shards.read(key) for key in formats.stored_names(name, shards.paths).values()}
        with about(folder):
            return take_matrix(stored, name, columns).packed

    def take(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
        stored = {part: tensors.pop(key) for part, key in formats.stored_names(name, tensors).items()}
        if (scales := stored.get("scales")) is None or scales.ndim != 1:
            raise BadInput(f"the tensor {name}.scales is missing, or is not a vector")
        with about(name):
            return StreamedMatrix(formats.format_of(stored), columns, scales, partial(read_matrix, name, columns))

    bulky = tuple(f".{part}" for kind in formats.FORMATS.values() for part in kind.STORED if part != "scales")
    tensors = {name: torch.empty(0) if name.endswith(bulky) else shards.read(name) for name in shards.paths}
    try:
        model = SamebitsForCausalLM(config, tensors, hub.read_generation_config(folder), take)
    except BadInput as error:
        raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
    model.folder = folder.absolute()
    return model
