"""Finds and reads double-sparse factors in the two layouts that the published tools write."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..sparse_ops import BadInput, DoubleSparseLegacy
from .pickles import read_pickle

LAYER_LIKE = re.compile(r"(self_attn|mlp)\..*|.*_proj")
COMPRESSED_COLUMNS = 2**15
BLOCK_FOLDERS = ("[0-9]", "[0-9][0-9]", "[0-9][0-9][0-9]")


def short_name(layer: str) -> str:
    """`model.layers.7.mlp.up_proj` as its path: `7/mlp.up_proj`."""
    return re.sub(r"^model\.layers\.(\d+)\.", r"\1/", layer)


def layer_name(short: str) -> str:
    block, _, name = short.partition("/")
    return f"model.layers.{block}.{name}"


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: entry.name.zfill(6) if entry.name.isdigit() else entry.name)


def find_factors(root: Path, layers: Collection[str] | None, tensor_type: str | None = None) -> dict[str, Path]:
    """Each layer's folder (legacy) or file (compressed). What looks like one but is not in `layers` is an error."""
    if not root.is_dir():
        raise BadInput(f"{root} is not a folder" if root.exists() else f"{root} does not exist")
    folders = [entry for entry in _entries(root) if entry.is_dir()]
    if len(folders) == 1 and any(entry.name.isdigit() and entry.is_dir() for entry in _entries(folders[0])):
        return find_factors(folders[0], layers, tensor_type)

    found = {}
    for entry in (entry for block in folders for entry in _entries(block)):
        short, kind = f"{entry.parent.name}/{entry.name}", "legacy" if entry.is_dir() else "compressed"
        if (
            (entry.parent.name.isdigit() and LAYER_LIKE.fullmatch(entry.name))
            if layers is None
            else layer_name(short) in layers
        ):
            if tensor_type not in (None, kind):
                raise BadInput(f"{short}: it is in the {kind} layout, but --tensor_type is {tensor_type}")
            found[layer_name(short)] = entry
        elif layers and (LAYER_LIKE.fullmatch(entry.name) or (entry.is_dir() and entry.parent.name.isdigit())):
            names = [short_name(layer) for layer in layers]
            raise BadInput(f"{short}: it matches no layer of the model, whose layers are {names[0]} to {names[-1]}")
    if not found:
        raise BadInput(f"{root} holds no matching layer; expected paths such as 0/mlp.up_proj/a or 0/mlp.up_proj")
    return found


def _read_factor(folder: Path, name: str) -> Tensor:
    present = [path for path in (folder / name, folder / f"{name}.pt") if path.exists()]
    if len(present) > 1:
        raise BadInput(f"there are both {name} and {name}.pt; keep one")
    factor = read_pickle(present[0] if present else folder / name)
    if not isinstance(factor, Tensor) or factor.ndim != 2:
        raise BadInput(f"{name} is not a matrix")
    return factor


def _unpack(fields: dict[str, Any], name: str, rows: int, columns: int, listed_rows: int) -> Tensor:
    """Each entry has its column in the low 16 bits and a float16 in the high 16."""
    offsets, entries = fields[f"{name}_row_offsets"].detach(), fields[f"{name}_col_vals"].detach()
    if columns > COMPRESSED_COLUMNS:
        raise BadInput(
            f"{name} has {columns} columns, and this layout corrupts those past 32,767; use the a and b files"
        )
    if offsets.shape != (listed_rows + 1,) or not 0 <= listed_rows <= rows or offsets.is_floating_point():
        raise BadInput(f"{name} has bad indices: {offsets.numel()} row offsets for {listed_rows} of {rows} rows")
    if entries.numel() and entries.dtype != torch.int32:  # an empty factor's are float32
        raise BadInput(f"{name}_col_vals is {entries.dtype}, not int32")
    entries = entries.to(torch.int32).flatten()
    offsets = torch.cat([offsets, offsets[-1].expand(rows - listed_rows)]).int()
    values = (entries >> 16).to(torch.int16).view(torch.float16).float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        return torch.sparse_csr_tensor(offsets, entries & 0xFFFF, values, (rows, columns), check_invariants=False)


def _read_compressed(path: Path) -> tuple[Tensor, Tensor]:
    module = read_pickle(path)
    try:
        fields = vars(module) | module._parameters | module._buffers
        m, n, k = (int(fields[size]) for size in "mnk")
        return _unpack(fields, "a", m, k, m), _unpack(fields, "b", k, n, int(fields["non_zero_rows"]))
    except (AttributeError, KeyError, TypeError) as error:
        raise BadInput(f"{path} is not a compressed SparsifiedLinear ({type(error).__name__}: {error})") from error


def write_factors(folder: Path, a: Tensor, b: Tensor) -> None:
    """In the legacy layout."""
    folder.mkdir(parents=True)
    for name, factor in (("a", a), ("b", b)):
        with warnings.catch_warnings(), (folder / name).open("wb") as stream:
            warnings.filterwarnings("ignore", "Sparse")
            csr = factor.cpu().contiguous().to_sparse_csr()
            torch.save(csr.clone(), stream)  # the columns are a view of storage that also holds the rows


def read_factors(path: Path, m: int | None = None, n: int | None = None) -> DoubleSparseLegacy:
    """The factors of a layer that is m×n, or of whatever shape they make."""
    a, b = (_read_factor(path, "a"), _read_factor(path, "b")) if path.is_dir() else _read_compressed(path)
    return DoubleSparseLegacy(m=m or a.shape[0], n=n or b.shape[1], k=a.shape[1], a=a, b=b)
