"""A GGUF model as a source."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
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
from .files import Stored, read_headers
from .settings import FACTORS, config_settings
from .tensors import FLOATS, KEPT, read_codes, read_floats
from .tokenizer import generation_settings, read_tokenizer, token_settings


def _halves(x: Tensor, head_dim: int | None) -> Tensor:
    """llama.cpp's RoPE turns a Llama's neighbouring rows together, where ours pairs the halves of a head."""
    return x if head_dim is None else x.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _floats(tensor: Stored, head_dim: int | None) -> Tensor:
    return _halves(read_floats(tensor), head_dim)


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
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[stock.model_type.upper()], len(model.blocks))
        readers: Readers = {}
        layers, widened = {}, Counter[str]()
        tensors.pop(FACTORS, None)
        for ours, shape in model.tensor_shapes().items():
            if ours == HEAD and model.tied:
                continue
            theirs = str(names.get_name(ours, (".weight", ".bias")))
            if theirs not in tensors and ours.endswith("o_proj.bias"):  # a config gives all four biases, or none
                readers[ours] = partial(torch.zeros, shape)
                continue
            if (tensor := tensors.pop(theirs, None)) is None:
                raise BadInput(f"it has no tensor {theirs}")
            if tensor.shape != shape:
                raise BadInput(f"{theirs} is {list(tensor.shape)}, but its settings imply {list(shape)}")
            is_interleaved = stock.model_type == "llama" and (".q_proj." in ours or ".k_proj." in ours)
            readers[ours] = partial(_floats, tensor, head_dim := model.head_dim if is_interleaved else None)
            if tensor.kind in KEPT and len(shape) == 2:
                layers[ours.removesuffix(".weight")] = partial(_codes, tensor, head_dim)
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
