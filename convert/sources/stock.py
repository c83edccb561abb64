"""Runs our blocks beside those that stock transformers builds from the same config, so that no setting is ignored.

Both get the same seeded weights. A model's own could hide a difference behind a flat attention or a dead layer, or
feign one with their outliers. These have a low rank, so even a large model takes little memory and time.
"""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ...sparse_ops import BadInput, DenseLinear, DoubleSparseLegacy, SparsifiedLinear, arithmetic, seeded
from ...sparse_ops.batch import Batch
from ...sparse_ops.model.architecture import Architecture, Projection
from ...sparse_ops.model.modules import Embedding, RMSNorm
from ..checkpoint.assemble import assemble, tensors_of

TOKENS, RANK = 32, 8
TOLERANCE = 0.01  # of the logits' norm; rounding alone gives about a twentieth of it
PEAK = 1.5  # the size of queries and keys, at which a few keys get most of the attention

Weights = dict[str, tuple[Tensor, ...]]  # a linear layer's factors and any bias, or another module's weight


def _unlike_stock(finding: str) -> BadInput:
    return BadInput(f"its config has a setting that samebits does not support: {finding}")


def runnable(stock_config: Any) -> Any:
    """A copy without the settings that change no logit, but can keep the stock model from running."""
    config = copy.deepcopy(stock_config)
    config.pad_token_id = None  # it matters only to training, and must not lie past the embedding
    config.return_dict, config.output_hidden_states, config.output_attentions = True, False, False
    return config


def stock_skeleton(stock_config: Any) -> Any:
    """The stock model with its RoPE frequencies, but no weights."""
    config = runnable(stock_config)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", trust_remote_code=False)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    except Exception as error:  # a layer can raise anything at a setting that it does not expect
        raise BadInput(f"stock transformers cannot build a model from its config: {error!r}") from error
    return model.eval()


def _check_shapes(model: Architecture, stock: Any) -> None:
    ours = model.tensor_shapes()
    theirs = {name: tuple(x.shape) for name, x in stock.named_parameters(remove_duplicate=False)}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise _unlike_stock(f"{name} has the shape {theirs.get(name)} in stock transformers, not {ours.get(name)}")


def _share_frequencies(model: Architecture, stock: Any) -> None:
    """Far positions would turn the last bit of a frequency into a large angle, so these are compared on their own."""
    ours, theirs = model.rotary().frequencies, stock.model.rotary_emb.inv_freq
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), rtol=1e-3, atol=0):
        raise _unlike_stock("stock transformers has other RoPE frequencies")
    stock.model.rotary_emb.inv_freq = ours


def _seeded_weights(model: Architecture) -> Weights:
    def unit(name: str, *shape: int) -> Tensor:
        return seeded.uniform(shape, name) * math.sqrt(3)

    peak = PEAK / max(1.0, float(model.rotary().amplitude))

    def size(name: str) -> float:
        return peak if ".q_" in name or ".k_" in name else 1.0

    weights: Weights = {name: ((1 + unit(name, n) / 4) * size(name),) for name, n in model.norms().items()}
    for name, (m, n, bias) in (model.projections() | {"lm_head": Projection(TOKENS, model.width)}).items():
        a, b = unit(f"{name}.a", m, RANK) * size(name) / math.sqrt(RANK), unit(f"{name}.b", RANK, n) / math.sqrt(n)
        weights[name] = (a, b, unit(name, m) * size(name) / 2) if bias else (a, b)
    table = unit("table", TOKENS, model.width)
    table[::4] *= math.sqrt(abs(model.norm_eps))  # only tokens this small show a norm's epsilon
    return weights | {"model.embed_tokens": (table,)}


def _our_logits(model: Architecture, weights: Weights, ids: Tensor, positions: Tensor) -> Tensor:
    parts: dict[str, nn.Module] = {"model.rotary_emb": model.rotary()}
    for name, (weight, *rest) in weights.items():
        if rest:
            factors = DoubleSparseLegacy(len(weight), rest[0].shape[1], RANK, weight, rest[0])
            parts[name] = SparsifiedLinear.from_legacy(factors, "cpu", *rest[1:])  # type: ignore[arg-type]
        elif weight.ndim == 2:
            parts[name] = Embedding(DenseLinear.from_weight(weight).matrix)
        else:
            parts[name] = RMSNorm(weight, model.norm_eps)
    decoder, head = assemble(model, tensors_of(parts.items()))
    return head(decoder(ids, Batch(positions)))


def _give_weights(stock: Any, weights: Weights) -> None:
    """Every block gets block 0's, in float64, which no setting of autocast or of matmul's precision touches."""

    def low_rank(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        return lambda x: nn.functional.linear(x @ b.T, a, bias)

    wide = {name: [x.double() for x in tensors] for name, tensors in weights.items()}
    for name, module in stock.named_modules():
        if tensors := wide.get(re.sub(r"\.\d+\.", ".0.", name)):
            if len(tensors) > 1:
                module.forward = low_rank(*tensors)
            else:
                module.weight = nn.Parameter(tensors[0], requires_grad=False)


def _stock_logits(stock: Any, ids: Tensor, positions: Tensor) -> list[Tensor]:
    """Each block's, as if it were the only one; and then the model's own, which must be the last block's."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def start_anew(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        inputs[:] = inputs or given[:1]
        return inputs[0], *given[1:]

    for block in stock.model.layers:
        block.register_forward_pre_hook(start_anew)
        block.register_forward_hook(lambda _, given, output: outputs.append(stock.lm_head(stock.model.norm(output))))
    try:
        logits = stock(ids, attention_mask=torch.ones_like(ids), position_ids=positions, use_cache=False).logits
    except Exception as error:  # as in `stock_skeleton`
        raise BadInput(f"stock transformers cannot run a model with its config: {error!r}") from error
    return [*outputs, logits]


def _positions(model: Architecture, count: int) -> Tensor:
    """Half are the first ones. The others spread out to the last that the model is made for."""
    near, last = count // 2, min(max(model.max_positions, count), arithmetic.MAX_KEYS) - 1
    far = [near + round((last - near) ** (i / (count - near))) for i in range(1, count - near + 1)]
    return torch.tensor([[*range(near), *far]])


@torch.no_grad()
def check_against_stock(model: Architecture, stock_config: Any) -> None:
    """`model` is ours, and `stock_config` what it was made from."""
    if getattr(stock_config, "sliding_window", None) and not any(x.window for x in model.blocks):
        (stock_config := copy.deepcopy(stock_config)).sliding_window = 2  # if stock does use it, a few tokens show that
    stock = stock_skeleton(stock_config)
    _check_shapes(model, stock)
    _share_frequencies(model, stock)
    one_block = replace(model, blocks=model.blocks[:1], vocabulary=TOKENS, tied=False)  # within a window, all are alike
    weights, ids = (
        _seeded_weights(one_block),
        torch.arange(min(TOKENS, *(x.window or TOKENS for x in model.blocks)))[None],
    )
    positions = _positions(model, ids.shape[1])
    ours = _our_logits(one_block, weights, ids, positions)
    _give_weights(stock, weights)
    for index, theirs in enumerate(_stock_logits(stock, ids, positions)):
        error = float((ours - theirs).norm() / theirs.norm())
        if not error <= TOLERANCE:
            part = f"block {index}" if index < len(model.blocks) else "the head"
            raise _unlike_stock(f"on seeded input, {part} differs from stock transformers' by {error:.0%}")
