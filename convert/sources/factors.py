"""Double-sparse factors in the place of a base model's layers."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...sparse_ops import BadInput, DoubleSparseLegacy
from ...sparse_ops.errors import about
from .base import BaseModel
from .experts import each_expert, expert_name
from .factor_files import FactorFiles, find_factors, read_factors, short_name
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


def _read_stack(places: dict[str, FactorFiles], m: int, n: int) -> list[DoubleSparseLegacy]:
    found = []
    for name, place in places.items():
        with about(short_name(name)):
            found.append(read_factors(place, m // len(places), n))
    return found


def with_factors(base: BaseModel, tensors_path: str | Path | None, tensor_type: str | None = None) -> BaseModel:
    if tensors_path is None:
        if tensor_type is not None:
            raise BadInput("--tensor_type needs --tensors_path")
        return base
    if tensors_path == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the tensors path is empty")
    model = base.architecture
    plain = [name for name in model.projections() if name not in model.stacks and name not in model.routers]
    factors = find_factors(Path(tensors_path).expanduser(), dict.fromkeys([*plain, *each_expert(model)]), tensor_type)
    if both := base.adapted & factors.keys():
        raise BadInput(
            f"the factors would replace {min(both)}, and with it the adapter's change. If they were made from the "
            "merged model, convert that first, and give the checkpoint as --base_model"
        )
    if isinstance(first := next(iter(factors.values())), InModel):
        _check_other_weights(base, first, tensors_path)
    layers: dict[str, Any] = {name: partial(read_factors, factors[name]) for name in plain if name in factors}
    for stack, layout in model.stacks.items():
        names = [expert_name(stack, expert) for expert in range(layout.count)]
        if not (missing := [name for name in names if name not in factors]):
            layers[stack] = partial(_read_stack, {name: factors[name] for name in names})
        elif len(missing) < len(names):
            raise BadInput(f"{short_name(missing[0])} has no factors; all of a layer's experts must, or none")
    return base.with_layers(layers)
