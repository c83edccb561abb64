"""The published kernel's `SparsifiedLinear`, pickled alone or inside a whole model."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ..pickles import read_pickle
from .names import DERIVED, FIELDS
from .weights import Readers, file_readers, model_readers, state_of

COLUMNS = 2**15


def _unpack(fields: Mapping[str, Tensor], name: str, rows: int, columns: int) -> Tensor:
    """Each entry has its column in the low 16 bits and a float16 in the high 16. Rows without an offset are empty."""
    offsets, entries = fields[f"{name}_row_offsets"], fields[f"{name}_col_vals"].to(torch.int32)
    if columns > COLUMNS:
        raise BadInput(
            f"{name} has {columns} columns, and this layout corrupts those past 32,767; use the a and b files"
        )
    if len(offsets) > rows + 1:
        raise BadInput(f"{name} has bad indices: {len(offsets)} row offsets for {rows} rows")
    offsets = torch.cat([offsets, offsets[-1].expand(rows + 1 - len(offsets))]).int()
    values = (entries >> 16).to(torch.int16).view(torch.float16).float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        return torch.sparse_csr_tensor(offsets, entries & 0xFFFF, values, (rows, columns), check_invariants=False)


def _columns_used(entries: Tensor) -> int:
    return int((entries.int() & 0xFFFF).max()) + 1 if len(entries) else 1


def _factors(fields: Mapping[str, Tensor], n: int | None, k: int | None = None) -> tuple[Tensor, Tensor]:
    """A state dict records no sizes. The least that fit give the same product."""
    for name in FIELDS:
        if (x := fields.get(name)) is None:
            raise BadInput(f"it is not a compressed SparsifiedLinear: it has no {name}")
        empty = name.endswith("vals") and not x.numel()  # an empty factor's are float32
        if x.layout != torch.strided or x.ndim != 1 or not (empty or (len(x) and x.dtype == torch.int32)):
            raise BadInput(f"{name} is {x.dtype} {list(x.shape)}, not a vector of int32")
    k = k or max(len(fields["b_row_offsets"]) - 1, _columns_used(fields["a_col_vals"]))
    a = _unpack(fields, "a", len(fields["a_row_offsets"]) - 1, k)
    return a, _unpack(fields, "b", k, n or _columns_used(fields["b_col_vals"]))


def read_module(path: Path) -> tuple[Tensor, Tensor]:
    module = read_pickle(path)
    n, k = (getattr(module, size, None) for size in "nk")
    if not (type(n) is type(k) is int and n > 0 and k > 0):
        raise BadInput(f"{path} is not a compressed SparsifiedLinear: it has no sizes n and k")
    fields = state_of(module)
    if odd := [name for name in fields if name not in FIELDS and not DERIVED.search(name)]:
        raise BadInput(f"{path} has a tensor {odd[0]} beside its factors, which would be lost")
    return _factors(fields, n, k)


@dataclass(frozen=True)
class InModel:
    """One layer of a whole model."""

    readers: Readers  # all of the model's
    layer: str

    def fields(self) -> dict[str, Tensor]:
        return {name: read() for name in FIELDS if (read := self.readers.get(f"{self.layer}.{name}"))}

    def read(self, n: int | None) -> tuple[Tensor, Tensor]:
        return _factors(self.fields(), n)


def layers_in_model(path: Path) -> dict[str, InModel]:
    """From `torch.save` of a model or its state dict, or from its `save_pretrained` folder."""
    readers = model_readers(path) if path.is_dir() else file_readers(path)
    layers = {name.rpartition(".")[0] for name in readers if name.rpartition(".")[2] in FIELDS} - {""}
    if not layers:
        raise BadInput(
            f"{path} is not a folder of factors, nor a whole model with compressed layers (no tensor is a *.a_col_vals)"
        )
    in_order = sorted(layers, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(6), name))
    return {layer: InModel(readers, layer) for layer in in_order}
