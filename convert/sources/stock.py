"""Runs our blocks beside those that stock transformers builds from the same config, so that no setting is ignored.

Both get the same seeded weights. A model's own could hide a difference behind a flat attention or a dead layer, or
feign one with their outliers. These have a low rank, so even a large model takes little memory and time.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ...sparse_ops import BadInput, DenseLinear, DoubleSparseLegacy, SparsifiedLinear, arithmetic, seeded
from ...sparse_ops.batch import Batch
from ...sparse_ops.model.architecture import (
    EMBEDDING,
    HEAD,
    LOCAL_ROTARY,
    ROTARY,
    STACKS,
    Architecture,
    BlockLayout,
    Projection,
)
from ...sparse_ops.model.modules import RMSNorm
from ...sparse_ops.model.settings import Settings
from ..checkpoint.assemble import assemble, tensors_of
from ..families.parts import FULL, SLIDING, with_experts
from .experts import as_held

TOKENS, RANK = 32, 8
WINDOW = 11  # in the place of any other, so that these few tokens pass it
CLOSE_CALLS = 3  # tokens for which rounding may choose another expert
TOLERANCE = 0.01  # of the logits' norm; rounding alone gives about a twentieth of it
PEAK = 1.5  # the size of queries and keys, at which a few keys get most of the attention


class Weights(NamedTuple):
    """Of a model with one block."""

    factors: dict[str, tuple[Tensor, Tensor]]  # of its large layers
    tensors: dict[str, Tensor]  # all the rest, as we hold it


def _unlike_stock(finding: str) -> BadInput:
    return BadInput(f"its config has a setting that samebits does not support: {finding}")


def runnable(stock_config: Any) -> Any:
    """A copy without the settings that change no logit, but can keep the stock model from running."""
    config = copy.deepcopy(stock_config)
    config.pad_token_id = None  # it matters only to training, and must not lie past the embedding
    config.return_dict, config.output_hidden_states, config.output_attentions = True, False, False
    config.output_router_logits = False
    return config


def attention_for(model: Architecture) -> str:
    """The fastest of transformers' that computes it all: sdpa has no cap and no sinks."""
    return "eager" if model.score_cap or model.sinks else "sdpa"


def stock_skeleton(stock_config: Any) -> Any:
    """The stock model with its RoPE frequencies, but no weights."""
    config = runnable(stock_config)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", experts_implementation="eager", trust_remote_code=False
            )
        if hasattr(table := model.model.embed_tokens, "embed_scale"):
            table.embed_scale = torch.tensor(table.scalar_embed_scale)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    except Exception as error:  # a layer can raise anything at a setting that it does not expect
        raise BadInput(f"stock transformers cannot build a model from its config: {error!r}") from error
    return model.eval()


def _check_shapes(model: Architecture, stock: Any) -> None:
    held = as_held({name: torch.empty(x, device="meta") for name, x in model.tensor_shapes().items()}, model)
    ours = {name: tuple(x.shape) for name, x in held.items()}
    theirs = {name: tuple(x.shape) for name, x in stock.named_parameters(remove_duplicate=False)}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise _unlike_stock(f"{name} has the shape {theirs.get(name)} in stock transformers, not {ours.get(name)}")


def _share_frequencies(model: Architecture, stock: Any) -> None:
    """Far positions would turn the last bit of a frequency into a large angle, so these are compared on their own."""
    rotary, ours = stock.model.rotary_emb, model.rotaries()
    names = {"inv_freq": ROTARY, f"{FULL}_inv_freq": ROTARY, f"{SLIDING}_inv_freq": LOCAL_ROTARY}
    for key, name in names.items():
        if (theirs := getattr(rotary, key, None)) is not None:
            frequencies = ours[f"model.{name}"].frequencies
            if frequencies.shape != theirs.shape or not torch.allclose(frequencies, theirs.float(), rtol=1e-3, atol=0):
                raise _unlike_stock("stock transformers has other RoPE frequencies")
            setattr(rotary, key, frequencies)
    if rotary.rope_type == "longrope":  # which would work them out again
        rotary.rope_type = "default"


def _one_block(model: Architecture, block: BlockLayout) -> Architecture:
    """Its experts are narrow, which no stock layer minds."""
    if block.experts:
        block = with_experts(block, block.experts, RANK, block.projections[STACKS[0]].bias)
    window = block.window and WINDOW
    return replace(model, blocks=(replace(block, window=window),), vocabulary=TOKENS, tied=False)


def _seeded_weights(model: Architecture) -> Weights:
    def unit(name: str, *shape: int) -> Tensor:
        return seeded.uniform(shape, name) * math.sqrt(3)

    loudest = max(1.0, *(float(x.amplitude) for x in model.rotaries().values()))
    peak = PEAK / loudest / math.sqrt(model.query_scale or 1)

    def size(name: str) -> float:
        return peak if any(part in name for part in (".q_", ".k_", ".qkv_")) else 2.0 if name in model.routers else 1.0

    factors, tensors = {}, {name: unit(name, model.heads) + 2 for name in model.sink_names()}
    tensors |= {f"{name}.weight": (1 + unit(name, n) / 4) * size(name) for name, n in model.norms().items()}
    for name, (m, n, bias) in (model.projections() | {HEAD: Projection(TOKENS, model.width)}).items():
        if name in model.stacks or name in model.routers:
            tensors[f"{name}.weight"] = unit(name, m, n) * size(name) / math.sqrt(n)
        else:
            a, b = unit(f"{name}.a", m, RANK) * size(name) / math.sqrt(RANK), unit(f"{name}.b", RANK, n) / math.sqrt(n)
            factors[name] = a, b
        tensors |= {f"{name}.bias": unit(name, m) * size(name) / 2} if bias else {}
    table = unit("table", TOKENS, model.width) / (model.embedding_scale or 1) / (model.input_scale or 1)
    table[::4] *= math.sqrt(abs(model.norm_eps))  # only tokens this small show a norm's epsilon
    return Weights(factors, tensors | {f"{EMBEDDING}.weight": table})


def _our_logits(model: Architecture, weights: Weights, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The head's own, and the model's."""
    given, parts = weights.tensors, list(model.settings().items())
    for name, (m, n, _) in model.layers().items():
        if name in weights.factors:
            factors = DoubleSparseLegacy(m, n, RANK, *weights.factors[name])
            parts.append((name, SparsifiedLinear.from_legacy(factors, "cpu", given.get(f"{name}.bias"))))
        else:
            parts.append((name, DenseLinear.from_weight(given[f"{name}.weight"], given.get(f"{name}.bias"))))
    parts += [(name, RMSNorm(given[f"{name}.weight"], model.norm_eps)) for name in model.norms()]
    parts += [(name.removesuffix(".sinks"), Settings(sinks=given[name])) for name in model.sink_names()]
    decoder, head = assemble(model, tensors_of(parts))
    return head(hidden := decoder(ids, Batch(positions))), decoder.logits(head, hidden)


def _give_weights(stock: Any, model: Architecture, weights: Weights, blocks: list[int]) -> None:
    """To those blocks, and to the rest. In float64, which no setting of autocast or of matmul's precision touches."""

    def low_rank(a: Tensor, b: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return lambda x: nn.functional.linear(x @ b.T, a, bias)

    def places(name: str) -> set[str]:
        return {name.replace(".layers.0.", f".layers.{index}.") for index in blocks}

    wide = {name: x.double() for name, x in as_held(weights.tensors, model).items()}
    wide |= {f"{name}.weight": wide[f"{name}.weight"] - model.norm_offset for name in model.norms()}
    for name, (a, b) in weights.factors.items():
        forward = low_rank(a.double(), b.double(), wide.pop(f"{name}.bias", None))
        for place in places(name):
            stock.get_submodule(place).forward = forward
    for name, x in wide.items():
        for parent, _, own in (place.rpartition(".") for place in places(name)):
            setattr(stock.get_submodule(parent), own, nn.Parameter(x, requires_grad=False))


def _stock_logits(stock: Any, ids: Tensor, positions: Tensor) -> list[Tensor]:
    """The head's for each block, as if it were the only one; and then the model's own, which follow the last block."""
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
    if getattr(stock_config, "sliding_window", None):
        (stock_config := copy.deepcopy(stock_config)).sliding_window = WINDOW
    stock = stock_skeleton(stock_config)
    _check_shapes(model, stock)
    _share_frequencies(model, stock)
    ids, positions, ours = torch.arange(TOKENS)[None], _positions(model, TOKENS), dict[int, tuple[Tensor, Tensor]]()
    for index, block in enumerate(model.blocks):
        if index not in ours:
            weights = _seeded_weights(alone := _one_block(model, block))
            _give_weights(stock, alone, weights, alike := [i for i, other in enumerate(model.blocks) if other == block])
            ours |= dict.fromkeys(alike, _our_logits(alone, weights, ids, positions))
    expected = [*(ours[index][0] for index in range(len(ours))), ours[len(ours) - 1][1]]
    for index, (own, theirs) in enumerate(zip(expected, _stock_logits(stock, ids, positions), strict=True)):
        errors = (own - theirs)[0].norm(dim=1).sort().values[: TOKENS - CLOSE_CALLS * bool(model.stacks)]
        if not (error := float(errors.norm() / theirs.norm())) <= TOLERANCE:
            part = f"block {index}" if index < len(model.blocks) else "the head"
            raise _unlike_stock(f"on seeded input, {part} differs from stock transformers' by {error:.0%}")
