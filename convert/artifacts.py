"""`torch.save` files of one layer or a whole model. They hold only tensors and plain values."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..sparse_ops import BadInput
from ..sparse_ops.errors import about
from ..sparse_ops.modules import Linear
from .assemble import named_tensors, take_linear
from .checkpoint import check_digests
from .config import SamebitsConfig, check_versions, versions
from .digest import tensor_digest
from .pickles import read_pickle

FIELDS = {"layer": {"m", "n"}, "model": {"config", "generation_config"}}


def _save(path: Path, kind: str, tensors: dict[str, Tensor], **fields: Any) -> None:
    digests = {name: tensor_digest(tensor) for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:  # torch takes a path for an archive's name, and hides the cause of an OSError
        torch.save({"samebits": kind, **versions(), **fields, "tensors": tensors, "sha256": digests}, stream)


def save_layer(path: Path, layer: Linear) -> None:
    _save(path, "layer", named_tensors(layer, "layer"), m=layer.m, n=layer.n)


def save_model(
    path: Path, config: SamebitsConfig, generation: GenerationConfig | None, tensors: dict[str, Tensor]
) -> None:
    settings = None if generation is None else json.loads(generation.to_json_string())
    _save(path, "model", tensors, config=json.loads(config.to_json_string()), generation_config=settings)


def read_artifact(path: Path) -> dict[str, Any]:
    """The saved dictionary, with its tensors checked."""
    content = read_pickle(path)
    with about(path):
        if not isinstance(content, dict) or content.get("samebits") not in ("layer", "model"):
            raise BadInput("samebits did not write this file; factors go through `samebits convert` first")
        check_versions(content)
        if missing := (FIELDS[content["samebits"]] | {"tensors", "sha256"}) - content.keys():
            raise BadInput(f"it has no '{min(missing)}'")
        content["tensors"] = {name: tensor.clone() for name, tensor in content["tensors"].items()}
        check_digests(content["tensors"], content["sha256"])
    return content


def layer_from(content: dict[str, Any]) -> Linear:
    return take_linear(content["tensors"], "layer", content["m"], content["n"], "layer.bias" in content["tensors"])
