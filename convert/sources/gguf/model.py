"""A GGUF model as a source."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ....sparse_ops.formats.codes import Codes
from ... import hub
from ...checkpoint.config import from_stock, parse_base_config
from ...checkpoint.layout import architecture
from ..base import HEAD, BaseModel
from ..weights import Readers
from .families import FAMILIES
from .files import Stored, read_headers
from .names import file_names
from .settings import FACTORS, LONGROPE, config_settings
from .tensors import FLOATS, KEPT, read_codes, read_floats
from .tokenizer import generation_settings, read_tokenizer, token_settings


def _halves(x: Tensor, head_dim: int | None) -> Tensor:
    """llama.cpp's RoPE turns a Llama's neighbouring rows together, where ours pairs the halves of a head."""
    return x if head_dim is None else x.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _floats(tensor: Stored, head_dim: int | None, offset: float) -> Tensor:
    """A file's norms include the offset."""
    floats = _halves(read_floats(tensor), head_dim)
    return floats.float() - offset if offset else floats


def _codes(tensor: Stored, head_dim: int | None, *shape: int) -> Codes:
    with about(f"{tensor.path}: {tensor.name}"):
        found = read_codes(tensor)
    by_row = {name: x for name in ("codes", "terms", "blocks") if torch.is_tensor(x := getattr(found, name))}
    return replace(found, **{name: _halves(x, head_dim) for name, x in by_row.items()})  # type: ignore[arg-type]


def read_gguf(paths: list[Path]) -> BaseModel:
    header, tensors = read_headers(paths)
    with about(paths[0]):
        stock = parse_base_config(config_settings(header, tensors) | token_settings(header))
        model, tokenizer = architecture(from_stock(stock)), read_tokenizer(header)
        rename, norms = file_names(family := header["general.architecture"], model), model.norms()
        readers: Readers = {}
        layers, widened = {}, Counter[str]()
        has_lists = stock.rope_parameters.get("rope_type") == "longrope" and {*LONGROPE.values()} <= tensors.keys()
        for used in LONGROPE.values() if has_lists else [FACTORS]:
            tensors.pop(used, None)
        for ours, shape in model.tensor_shapes().items():
            if ours == HEAD and model.tied:
                continue
            theirs, layer = rename(ours), ours.rpartition(".")[0]
            if theirs not in tensors and ours.endswith("o_proj.bias"):  # a config gives all four biases, or none
                readers[ours] = partial(torch.zeros, shape)
                continue
            if (tensor := tensors.pop(theirs, None)) is None:
                raise BadInput(f"it has no tensor {theirs}")
            count = model.experts_in(layer)
            if tensor.shape != (stored := (count, shape[0] // count, *shape[1:]) if layer in model.stacks else shape):
                raise BadInput(f"{theirs} is {list(tensor.shape)}, but its settings imply {list(stored)}")
            is_interleaved = FAMILIES[family].is_llama and layer.endswith((".q_proj", ".k_proj"))
            tensor, head_dim = replace(tensor, shape=shape), model.head_dim if is_interleaved else None
            readers[ours] = partial(_floats, tensor, head_dim, model.norm_offset * (layer in norms))
            if tensor.kind in KEPT and len(shape) == 2:
                layers[layer] = partial(_codes, tensor, head_dim)
            elif tensor.kind not in FLOATS:
                widened[tensor.kind.name] += 1
        if tensors:
            raise BadInput(f"the tensor {min(tensors)} has no place in the model that its settings describe")
        generation, unused = generation_settings(header)
        base = BaseModel(
            stock,
            readers,
            hub.parse_generation_config(generation, paths[0]),
            tuple(paths),
            lambda: tokenizer,
            layers,
        )
    for kind, count in widened.items():
        base.note(f"widened, since no kernel reads their codes: {count} tensors of the type {kind}")
    if unused:
        base.note(f"sampling settings of the source that are not carried over: {', '.join(unused)}")
    return base
