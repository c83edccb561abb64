"""`torch.save` files of one layer or a whole model. They hold only tensors and plain values."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ...sparse_ops import BadInput, Damaged
from ...sparse_ops.errors import about
from ...sparse_ops.model.architecture import Projection
from ...sparse_ops.model.modules import Linear
from ..digest import tensor_digest
from ..pickles import read_pickle, write_pickle
from ..versions import read_versions
from .assemble import named_tensors, take_linear
from .config import SamebitsConfig, versions, with_versions
from .layout import NEWEST
from .storage import check_digests

FIELDS: dict[str, dict[str, Any]] = {
    "layer": {"m": int, "n": int},
    "model": {"config": dict, "generation_config": dict | None},
}


def _save(path: Path, kind: str, tensors: dict[str, Tensor], **fields: Any) -> None:
    digests = {name: tensor_digest(tensor) for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_pickle(path, {"samebits": kind, **versions(tensors), **fields, "tensors": tensors, "sha256": digests})


def save_layer(path: Path, layer: Linear) -> None:
    stack = {"experts": layer.experts, "format_version": 2} if layer.experts > 1 else {}
    _save(path, "layer", named_tensors(layer, "layer"), m=layer.m, n=layer.n, **stack)


def save_model(
    path: Path, config: SamebitsConfig, generation: GenerationConfig | None, tensors: dict[str, Tensor]
) -> None:
    settings = None if generation is None else json.loads(generation.to_json_string())
    _save(
        path,
        "model",
        tensors,
        config=json.loads(with_versions(config, tensors).to_json_string()),
        generation_config=settings,
    )


def is_artifact(content: Any) -> bool:
    return isinstance(content, dict) and str(content.get("samebits")) in FIELDS


def read_artifact(path: Path) -> dict[str, Any]:
    """The saved dictionary, with its tensors checked."""
    content = read_pickle(path)
    with about(path):
        if not is_artifact(content):
            raise BadInput("samebits did not write this file; factors go through `samebits convert` first")
        read_versions(content, NEWEST)
        for key, kind in (FIELDS[content["samebits"]] | {"tensors": dict, "sha256": dict}).items():
            if key not in content or not isinstance(content[key], kind):
                raise Damaged(f"it is damaged: its '{key}' is missing or of the wrong type")
        for name, x in content["tensors"].items():
            if not (isinstance(x, Tensor) and x.layout == torch.strided and x.nbytes <= x.untyped_storage().nbytes()):
                raise Damaged(f"it is damaged: {name} is not a plain tensor")
        content["tensors"] = {name: tensor.clone() for name, tensor in content["tensors"].items()}
        check_digests(content["tensors"], content["sha256"])
    return content


def layer_from(content: dict[str, Any]) -> Linear:
    shape = Projection(content["m"], content["n"], "layer.bias" in content["tensors"])
    if type(experts := content.get("experts", 1)) is not int or experts < 1 or shape.m % experts:
        raise Damaged("it is damaged: its 'experts' is not a number that divides its rows")
    return take_linear(content["tensors"], "layer", shape, experts=experts)
