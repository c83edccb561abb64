"""Named tensors to modules, and back."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput, DenseLinear, SparsifiedLinear, formats
from ...sparse_ops.errors import about
from ...sparse_ops.model.architecture import EMBEDDING, HEAD, LAST_NORM, ROTARY, Architecture, BlockLayout, Projection
from ...sparse_ops.model.decoder import MLP, Attention, Block, Decoder, HeadNorm
from ...sparse_ops.model.matrix import Matrix
from ...sparse_ops.model.modules import Embedding, Linear, RMSNorm
from ...sparse_ops.model.watched import plain
from ...sparse_ops.parallel.split import SplitMatrix

Parts = Iterable[tuple[str, nn.Module]]
M = TypeVar("M", bound=nn.Module)
TakeMatrix = Callable[[dict[str, Tensor], str, int], Matrix]  # as `take_matrix`


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Parameters and buffers. A shared one appears once, under its first name."""
    if any(isinstance(x, SplitMatrix) for x in module.modules()):
        raise BadInput("this process holds only its share of the model; load it without tensor_parallel")
    return {name: plain(x) for name, x in (*module.named_parameters(prefix), *module.named_buffers(prefix))}


def tensors_of(parts: Parts) -> dict[str, Tensor]:
    return {key: tensor for name, module in parts for key, tensor in named_tensors(module, name).items()}


def _take(tensors: dict[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise BadInput(f"the tensor {name} is missing")
    return tensors.pop(name).cpu()


def take_matrix(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
    stored = {part: _take(tensors, key) for part, key in formats.stored_names(name, tensors).items()}
    if missing := [part for part in ("values", "scales") if part not in stored]:
        raise BadInput(f"the tensor {name}.{missing[0]} is missing")
    with about(name):
        return Matrix(formats.checked(columns, stored))


def take_linear(tensors: dict[str, Tensor], name: str, shape: Projection, take: TakeMatrix = take_matrix) -> Linear:
    """Takes the layer's tensors out of `tensors`."""
    m, n, biased = shape
    bias = _take(tensors, f"{name}.bias") if biased else None
    layer: Linear
    if f"{name}.b.values" in tensors:
        b = take(tensors, f"{name}.b", n)
        layer = SparsifiedLinear(take(tensors, f"{name}.a", b.rows), b, bias)
    else:
        layer = DenseLinear(take(tensors, f"{name}.matrix", n), bias)
    if layer.m != m:
        raise BadInput(f"{name} has {layer.m} rows, but the config implies {m}")
    return layer


def assemble(model: Architecture, tensors: dict[str, Tensor], take: TakeMatrix = take_matrix) -> tuple[Decoder, Linear]:
    """The decoder and `lm_head`, on the CPU. Empties `tensors`, all of which must agree with the config."""

    def agreeing(name: str, module: M) -> M:
        for key, tensor in named_tensors(module, name).items():
            stored = _take(tensors, key)
            if stored.dtype != tensor.dtype or not torch.equal(stored, tensor):
                raise BadInput(f"the tensor {key} disagrees with the config")
        return module

    def norm(name: str, width: int) -> RMSNorm:
        weight = tensors.get(f"{name}.weight")
        if weight is None or weight.shape != (width,):
            raise BadInput(f"the tensor {name}.weight is missing, or is not {width} long")
        return agreeing(name, (HeadNorm if ".self_attn." in name else RMSNorm)(weight, model.norm_eps))

    def block(index: int, layout: BlockLayout) -> Block:
        prefix = f"model.layers.{index}"
        parts: dict[str, Any] = {
            x: take_linear(tensors, f"{prefix}.{x}", of, take) for x, of in layout.projections.items()
        }
        parts |= {name: norm(f"{prefix}.{name}", width) for name, width in layout.norms.items()}

        def inside(parent: str) -> dict[str, Any]:
            return {name.rpartition(".")[2]: x for name, x in parts.items() if name.rpartition(".")[0] == parent}

        attention = Attention(index, model.head_dim, **inside("self_attn"))
        return Block(self_attn=attention, mlp=MLP(**inside("mlp")), **inside(""))

    tables = {name: take_linear(tensors, name, shape, take) for name, shape in model.tables().items()}
    blocks = [block(index, layout) for index, layout in enumerate(model.blocks)]
    embedding, head = Embedding(tables[EMBEDDING].matrices()[0]), tables.get(HEAD, tables[EMBEDDING])
    decoder = Decoder(embedding, agreeing(ROTARY, model.rotary()), blocks, norm(LAST_NORM, model.width))
    if tensors:
        raise BadInput(f"the tensor {min(tensors)} has no place in the model that the config describes")
    return decoder, head
