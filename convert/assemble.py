"""Named tensors to modules, and back."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..sparse_ops import BadInput, DenseLinear, SparsifiedLinear
from ..sparse_ops.decoder import MLP, Attention, Block, Decoder, HeadNorm
from ..sparse_ops.errors import about
from ..sparse_ops.modules import Embedding, Linear, Matrix, RMSNorm
from ..sparse_ops.packed import Packed
from ..sparse_ops.split import SplitMatrix
from ..sparse_ops.watched import plain
from .config import SamebitsConfig, block_shapes, has_bias, head_norms, head_shape, rotary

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
    values, scales = _take(tensors, f"{name}.values"), _take(tensors, f"{name}.scales")
    mask, multipliers = (_take(tensors, x) if x in tensors else None for x in (f"{name}.mask", f"{name}.multipliers"))
    with about(name):
        return Matrix(Packed.checked(columns, values, scales, mask, multipliers))


def take_linear(
    tensors: dict[str, Tensor], name: str, m: int, n: int, biased: bool, take: TakeMatrix = take_matrix
) -> Linear:
    """Takes the layer's tensors out of `tensors`."""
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


def assemble(
    config: SamebitsConfig, tensors: dict[str, Tensor], take: TakeMatrix = take_matrix
) -> tuple[Decoder, Linear]:
    """The decoder and `lm_head`, on the CPU. Empties `tensors`, all of which must agree with the config."""

    def agreeing(name: str, module: M) -> M:
        for key, tensor in named_tensors(module, name).items():
            stored = _take(tensors, key)
            if stored.dtype != tensor.dtype or not torch.equal(stored, tensor):
                raise BadInput(f"the tensor {key} disagrees with the config")
        return module

    def norm(name: str, kind: type[RMSNorm] = RMSNorm, width: int = config.hidden_size) -> RMSNorm:
        weight = tensors.get(f"{name}.weight")
        if weight is None or weight.shape != (width,):
            raise BadInput(f"the tensor {name}.weight is missing, or is not {width} long")
        return agreeing(name, kind(weight, config.rms_norm_eps))

    def block(index: int) -> Block:
        prefix = f"model.layers.{index}"
        q, k, v, o, gate, up, down = (
            take_linear(tensors, f"{prefix}.{name}", m, n, has_bias(config, f"{prefix}.{name}"), take)
            for name, (m, n) in block_shapes(config).items()
        )
        norms = (norm(f"{prefix}.{name}", HeadNorm, head_shape(config)[0]) for name in head_norms(config))
        attention = Attention(index, head_shape(config)[0], q, k, v, o, *norms)
        first, second = norm(f"{prefix}.input_layernorm"), norm(f"{prefix}.post_attention_layernorm")
        return Block(first, attention, second, MLP(gate, up, down))

    table = (config.vocab_size, config.hidden_size)
    embedding = head = take_linear(tensors, "model.embed_tokens", *table, biased=False, take=take)
    if not config.tie_word_embeddings:
        head = take_linear(tensors, "lm_head", *table, biased=False, take=take)
    blocks = [block(index) for index in range(config.num_hidden_layers)]
    waves = agreeing("model.rotary_emb", rotary(config))
    decoder = Decoder(Embedding(embedding.matrices()[0]), waves, blocks, norm("model.norm"))
    if tensors:
        raise BadInput(f"the tensor {min(tensors)} has no place in the model that the config describes")
    return decoder, head
