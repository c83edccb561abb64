"""Named tensors to modules, and back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput, DenseLinear, SparsifiedLinear, formats
from ...sparse_ops.arithmetic import Scoring
from ...sparse_ops.errors import about
from ...sparse_ops.formats.packed import check_finite, check_form
from ...sparse_ops.model.architecture import EMBEDDING, HEAD, Architecture, BlockLayout, Projection
from ...sparse_ops.model.decoder import MLP, Attention, Block, Decoder, FusedMLP, HeadNorm
from ...sparse_ops.model.experts import Experts, Mixture, Routing
from ...sparse_ops.model.matrix import Matrix
from ...sparse_ops.model.modules import Embedding, Linear, RMSNorm, Rotary
from ...sparse_ops.model.settings import Cap, Scale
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


def take_linear(
    tensors: dict[str, Tensor], name: str, shape: Projection, take: TakeMatrix = take_matrix, experts: int = 1
) -> Linear:
    """Takes the layer's tensors out of `tensors`."""
    m, n, biased = shape
    bias = _take(tensors, f"{name}.bias") if biased else None
    layer: Linear
    if f"{name}.b.values" in tensors:
        b = take(tensors, f"{name}.b", n)
        layer = SparsifiedLinear(take(tensors, f"{name}.a", b.rows // experts), b, bias, experts)
    else:
        layer = DenseLinear(take(tensors, f"{name}.matrix", n), bias, experts)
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

    def sinks(name: str) -> Tensor:
        check_form(name, found := _take(tensors, name), torch.float32, model.heads)
        check_finite(found, name)
        return found

    def linear(name: str, shape: Projection) -> Linear:
        return take_linear(tensors, name, shape, take, model.experts_in(name))

    def inside(parent: str) -> dict[str, Any]:
        """Takes its children out of `parts`."""
        return parts.pop(parent, {})

    def mlp(name: str, layout: BlockLayout) -> nn.Module:
        own = inside(name)
        if layout.experts is None:
            return (FusedMLP if "gate_up_proj" in own else MLP)(**own, curve=settings[name].curve)
        experts = Experts(**inside(f"{name}.experts"), curve=settings[f"{name}.experts"].curve)
        return Mixture(Routing(layout.experts.chosen, layout.experts.among), experts, **own)

    def block(index: int, layout: BlockLayout) -> Block:
        prefix = f"model.layers.{index}"
        own_sinks = sinks(f"{prefix}.self_attn.sinks") if model.sinks else None
        scoring = Scoring(layout.window, settings[f"{prefix}.self_attn"].cap, own_sinks)
        attention = Attention(index, model.head_dim, scoring, layout.rope, **inside(f"{prefix}.self_attn"))
        return Block(attention, mlp=mlp(f"{prefix}.mlp", layout), **inside(prefix))

    settings: dict[str, Any] = {name: agreeing(name, module) for name, module in model.settings().items()}
    tables = {name: linear(name, shape) for name, shape in model.tables().items()}
    leaves = {name: linear(name, shape) for name, shape in model.projections().items()}
    leaves |= {name: norm(name, width) for name, width in model.norms().items()}  # type: ignore[misc]
    leaves |= {name: x for name, x in settings.items() if isinstance(x, Rotary | Scale | Cap)}  # type: ignore[misc]
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, leaf in leaves.items():
        parts[name.rpartition(".")[0]][name.rpartition(".")[2]] = leaf
    blocks = [block(index, layout) for index, layout in enumerate(model.blocks)]
    decoder = Decoder(Embedding(tables[EMBEDDING].matrices()[0], **inside(EMBEDDING)), layers=blocks, **inside("model"))
    if tensors:
        raise BadInput(f"the tensor {min(tensors)} has no place in the model that the config describes")
    return decoder, tables.get(HEAD, tables[EMBEDDING])
