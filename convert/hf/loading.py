"""The two ways to get an exact model: from files that samebits wrote, or from a Llama in memory."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...sparse_ops import BadInput
from ...sparse_ops.devices import find_device
from ...sparse_ops.errors import about
from ...sparse_ops.formats import Packed
from ...sparse_ops.parallel.ranks import join_ranks
from ..building import convert_layers
from ..checkpoint import artifacts
from ..checkpoint.assemble import tensors_of
from ..checkpoint.config import stored_config
from ..hub import parse_generation_config
from ..sources.base import BaseModel
from ..sources.factor_files import layer_name
from ..sources.factors import with_factors
from ..sources.memory import from_memory
from .model import SamebitsForCausalLM
from .options import warn_unless_float32


def _load_file(path: Path) -> Any:
    content = artifacts.read_artifact(path)
    with about(path):
        if content["samebits"] == "layer":
            return artifacts.layer_from(content)
        generation = content["generation_config"] and parse_generation_config(content["generation_config"], path)
        return SamebitsForCausalLM(stored_config(content["config"]), content["tensors"], generation or None)


def layer_files(folder: Path) -> list[Path]:
    """Those of a --save_per_layer folder, or of the folder named after the factors inside it."""
    if not folder.is_dir() or (folder / "config.json").exists():
        return []
    files = [file for pattern in ("[0-9]*/[!.]*_proj", "*/[0-9]*/[!.]*_proj") for file in folder.glob(pattern)]
    if len(sets := {file.parent.parent for file in files if file.is_file()}) > 1:
        raise BadInput(f"{folder} holds several sets of layers; name one, such as {min(sets)}")
    return sorted((file for file in files if file.is_file()), key=lambda file: (file.parent.name.zfill(6), file.name))


def load(
    checkpoint: str | Path,
    device: torch.device | str = "cpu",
    dtype: Any = None,
    tensor_parallel: bool = False,
    revision: str | None = None,
) -> Any:
    """Opens whatever samebits wrote, after checking each tensor against its SHA-256.

    A checkpoint (folder or hub name) or a --torch_pt_path file gives a transformers model. A --save_per_layer
    file gives a `SparsifiedLinear`, and their folder a dict of them by module name.
    With `tensor_parallel`, each of torchrun's processes reads its share of a checkpoint, and all run rank 0's inputs.
    """
    path, device = Path(checkpoint).expanduser(), find_device(device)
    if revision is not None and path.exists():
        raise BadInput(f"{checkpoint} is a path here, which has no revision")
    files = layer_files(path)
    if tensor_parallel and (files or path.is_file()) and join_ranks().size > 1:
        raise BadInput(f"{path} cannot be split between processes; that needs a checkpoint folder")
    if files or path.is_file():
        warn_unless_float32(dtype)
    if path.is_file():
        return _load_file(path).to(device)
    if files:
        return {layer_name(f"{file.parent.name}/{file.name}"): _load_file(file).to(device) for file in files}
    plan = "auto" if tensor_parallel else None
    return SamebitsForCausalLM.from_pretrained(
        checkpoint, device_map=device, dtype=dtype, tp_plan=plan, revision=revision
    )


def load_model(
    checkpoint: str | Path, device: torch.device | str = "cpu", tensor_parallel: bool = False
) -> SamebitsForCausalLM:
    """`load`, where only a whole model will do. A name that is no path here is not looked for on the hub."""
    model = load(Path(checkpoint), device, tensor_parallel=tensor_parallel)
    if not isinstance(model, SamebitsForCausalLM):
        raise BadInput(f"{checkpoint} holds single layers, not a whole model")
    return model


def build_model(base: BaseModel, bits: int = 16, like: Mapping[str, Packed] | None = None) -> SamebitsForCausalLM:
    tensors = tensors_of(convert_layers(base, bits, like=like))
    return SamebitsForCausalLM(base.config, tensors, base.generation_config)


def patch_model(
    model: Any, tensors_path: str | Path | None = None, bits: int = 16, max_context: int | None = None
) -> SamebitsForCausalLM:
    """Turns a transformers model into the model that `convert` and `load` would give, in place, and returns it.

    On an error the model is left as it was.
    """
    base = with_factors(from_memory(model).for_context(max_context), tensors_path)
    exact = build_model(base, bits).to(model.device)
    for note in base.notes:
        warnings.warn(note, stacklevel=2)
    model.__class__, model.__dict__ = type(exact), exact.__dict__
    return model
