"""Inputs for an ONNX model: from a file, or seeded to fit its graph."""

import math
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..convert.onnx.importer.guards import Shapes
from ..convert.onnx.importer.importing import Input, OnnxModule
from ..convert.onnx.operators.table import cast
from ..sparse_ops import BadInput, seeded, stable_randn
from ..sparse_ops.model.modules import Embedding
from .inputs import SEEDED_TOKENS

RESHAPES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def read_feeds(path: Path) -> dict[str, Tensor]:
    if path.suffix not in (".npz", ".safetensors"):
        raise BadInput(f"{path} must be a .npz or .safetensors file, with an entry for each input")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (SafetensorError, BadZipFile, ValueError, TypeError, EOFError) as error:
        raise BadInput(f"{path} cannot be read as named tensors: {error}") from error


def _table_rows(module: OnnxModule, name: str) -> int:
    """Of the smallest table that the input indexes, or else 2."""
    same, rows, stored = {name}, [], module.initializers
    for node in module.graph:
        if node.op_type in RESHAPES and node.inputs[0] in same:
            same.update(node.outputs)
        elif isinstance(node.function, Embedding) and node.inputs[0] in same:
            rows.append(node.function.num_embeddings)
        elif node.op_type == "Gather" and node.inputs[1] in same and node.inputs[0] in stored:
            rows.append(stored[node.inputs[0]].shape[node.attributes.get("axis", 0)])
    return min(rows, default=2)


def _shape(x: Input, batch: int, length: int, named: dict[str, int]) -> tuple[int, ...]:
    def size(axis: int, name: str) -> int:
        wanted = 0 if "past" in name and "+" not in name else length if axis else batch
        return named.setdefault(name, wanted) if name else wanted

    if x.shape is None or x.dtype is None:
        raise BadInput(f"the model does not give the type and shape of its input '{x.name}'; pass --inputs")
    return tuple(size(axis, dim) if isinstance(dim, str) else dim for axis, dim in enumerate(x.shape))


def _shapes(module: OnnxModule, batch: int, length: int) -> Shapes:
    named: dict[str, int] = {}
    shapes = tuple(_shape(x, batch, length, named) for x in module.inputs)
    # A length that was asked for is kept, so that the module refuses it.
    if module.guards is not None and length == SEEDED_TOKENS and not module.guards.allow(shapes):
        return tuple(map(tuple, module.guards.example))
    return shapes


def seeded_feeds(module: OnnxModule, batch: int, length: int, seed: int) -> dict[str, Tensor]:
    """A free first axis is the batch, a past is empty, and any other has `length`. Masks are full.

    A captured model that does not hold for the usual length gets its example's shapes.
    """
    feeds: dict[str, Tensor] = {}
    for index, (x, shape) in enumerate(zip(module.inputs, _shapes(module, batch, length), strict=True)):
        own_seed = f"{seed}/{index}" if index else seed
        assert x.dtype is not None
        if "mask" in x.name:
            values = torch.ones(shape)
        elif x.dtype.is_floating_point:
            values = stable_randn(shape, own_seed)
        elif "position" in x.name and shape:
            values = torch.arange(math.prod(shape)).view(shape) % shape[-1]
        else:
            values = seeded.integers(shape, _table_rows(module, x.name), own_seed)
        feeds[x.name] = cast(values, x.dtype)
    return feeds
