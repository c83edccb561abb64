"""Double-sparse factors in the place of a base model's layers."""

from functools import partial
from pathlib import Path

import torch

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .base import BaseModel
from .factor_files import find_factors, read_factors
from .names import refuse_leftovers
from .published import InModel


def _check_other_weights(base: BaseModel, whole: InModel, path: str | Path) -> None:
    """They are taken from the base model. A whole model may have rounded them, but if it was trained they are lost."""
    shapes = base.architecture.tensor_shapes()
    with about(path):
        refuse_leftovers(whole.readers, shapes)
    for name in sorted(whole.readers.keys() & shapes.keys()):
        theirs, ours = whole.readers[name]().to_dense(), base.weight(name, *shapes[name])
        rounded = (ours.to(dtype).to(theirs.dtype) for dtype in (theirs.dtype, torch.float16, torch.bfloat16))
        if not any(map(theirs.equal, rounded)):
            raise BadInput(
                f"{path}: its {name} is not the base model's. Is it from another model? If it was trained "
                "after compression, give its save_pretrained folder as --base_model too"
            )


def with_factors(base: BaseModel, tensors_path: str | Path | None, tensor_type: str | None = None) -> BaseModel:
    if tensors_path is None:
        if tensor_type is not None:
            raise BadInput("--tensor_type needs --tensors_path")
        return base
    if tensors_path == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the tensors path is empty")
    factors = find_factors(Path(tensors_path).expanduser(), base.architecture.projections(), tensor_type)
    if both := base.adapted & factors.keys():
        raise BadInput(
            f"the factors would replace {min(both)}, and with it the adapter's change. If they were made from the "
            "merged model, convert that first, and give the checkpoint as --base_model"
        )
    if isinstance(first := next(iter(factors.values())), InModel):
        _check_other_weights(base, first, tensors_path)
    return base.with_layers({name: partial(read_factors, place) for name, place in factors.items()})
