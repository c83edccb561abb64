"""Finds and reads double-sparse factors in the layouts that the published tools write."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path

from torch import Tensor

from ...sparse_ops import BadInput, DoubleSparseLegacy
from ..pickles import is_pickle, read_pickle, write_pickle
from ..staging.switching import whole_folder
from .published import InModel, layers_in_model, read_module
from .weights import has_weights

LAYER_LIKE = re.compile(r"(self_attn|mlp)\..*|.*_proj")
TENSOR_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".safetensors", ".npy", ".npz")

FactorFiles = Path | InModel  # a folder with a and b, a pickled module, or a layer of a whole model


def short_name(layer: str) -> str:
    """`model.layers.7.mlp.up_proj` as its path: `7/mlp.up_proj`."""
    return re.sub(r"^model\.layers\.(\d+)\.", r"\1/", layer)


def layer_name(short: str) -> str:
    block, _, name = short.partition("/")
    return f"model.layers.{block}.{name}"


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entries, key=lambda entry: entry.name.zfill(6) if entry.name.isdigit() else entry.name)


def _holds_tensors(entry: Path) -> bool:
    """Unlike a log or a note, which may lie anywhere."""
    return entry.suffix.lower() in TENSOR_SUFFIXES or is_pickle(entry)


def _is_unused_layer(entry: Path) -> bool:
    in_block = entry.parent.name.isdigit() and (entry.is_dir() or _holds_tensors(entry))
    return in_block or bool(LAYER_LIKE.fullmatch(entry.name)) or ("_proj" in entry.name and _holds_tensors(entry))


def _unmatched(layer: str, layers: Collection[str]) -> BadInput:
    names = [short_name(name) for name in layers]
    return BadInput(f"{layer}: it matches no layer of the model, whose layers are {names[0]} to {names[-1]}")


def _in_model(path: Path, layers: Collection[str] | None, tensor_type: str | None) -> dict[str, FactorFiles]:
    found = layers_in_model(path)
    if tensor_type == "legacy":
        raise BadInput(f"{path} is a whole model in the compressed layout, but --tensor_type is legacy")
    if layers is not None and (odd := found.keys() - set(layers)):
        raise _unmatched(short_name(min(odd)), layers)
    return dict(found)


def _has_blocks(folder: Path) -> bool:
    return any(entry.name.isdigit() and entry.is_dir() for entry in _entries(folder))


def find_factors(root: Path, layers: Collection[str] | None, tensor_type: str | None = None) -> dict[str, FactorFiles]:
    """Where each layer's factors are. What looks like a layer but is not in `layers` is an error."""
    if not root.exists():
        raise BadInput(f"{root} does not exist")
    if root.is_file() or (has_weights(root) and not _has_blocks(root)):
        return _in_model(root, layers, tensor_type)
    folders = [entry for entry in _entries(whole_folder(root)) if entry.is_dir()]
    inside = [folder for folder in folders if _has_blocks(folder) or has_weights(folder)]
    if inside and len(inside) == sum(x.name.isdigit() or x in inside for x in folders):
        if len(inside) > 1:
            raise BadInput(f"{root} holds several sets of factors; name one, such as {inside[0]}")
        return find_factors(inside[0], layers, tensor_type)

    found: dict[str, FactorFiles] = {}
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
        elif layers and _is_unused_layer(entry):
            raise _unmatched(short, layers)
    for entry in _entries(root):
        if layers and "_proj" in entry.name and (entry.is_dir() or _holds_tensors(entry)):
            raise _unmatched(entry.name, layers)
        if entry.name.isdigit() and not entry.exists():
            raise BadInput(f"{entry} is a link that leads nowhere")
    for block in (x for folder in inside for x in _entries(folder) if x.name.isdigit() and any(x.glob("*_proj"))):
        if not (root / block.name).exists():
            raise BadInput(f"{block} holds a block's factors, which would not be used; move it to {root}, or away")
    if not found:
        raise BadInput(f"{root} holds no matching layer; expected paths such as 0/mlp.up_proj/a or 0/mlp.up_proj")
    return found


def _read_factor(folder: Path, name: str) -> Tensor:
    present = [path for path in (folder / name, folder / f"{name}.pt") if path.exists()]
    if len(present) > 1:
        raise BadInput(f"there are both {name} and {name}.pt; keep one")
    factor = read_pickle(present[0] if present else folder / name)
    if not isinstance(factor, Tensor) or factor.ndim != 2 or factor.is_meta:
        raise BadInput(f"{name} is not a matrix")
    return factor


def _read_pair(folder: Path) -> tuple[Tensor, Tensor]:
    pair = _read_factor(folder, "a"), _read_factor(folder, "b")
    for entry in _entries(folder):
        if entry.name not in ("a", "b", "a.pt", "b.pt") and _holds_tensors(entry):
            raise BadInput(f"{entry.name} would not be used, since a layer is only a and b; move it away")
    return pair


def write_factors(folder: Path, a: Tensor, b: Tensor) -> None:
    """In the legacy layout."""
    folder.mkdir(parents=True)
    for name, factor in (("a", a), ("b", b)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            csr = factor.cpu().contiguous().to_sparse_csr()
            write_pickle(folder / name, csr.clone())  # the columns are a view of storage that also holds the rows


def read_factors(source: FactorFiles, m: int | None = None, n: int | None = None) -> DoubleSparseLegacy:
    """The factors of a layer that is m×n, or of whatever shape they make."""
    if isinstance(source, InModel):
        a, b = source.read(n)
    else:
        a, b = _read_pair(source) if source.is_dir() else read_module(source)
    return DoubleSparseLegacy(m=m or a.shape[0], n=n or b.shape[1], k=a.shape[1], a=a, b=b)
