"""Stock transformers' blocks in float32, one at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ...sparse_ops import DenseLinear
from ...sparse_ops.arithmetic import TINY, visible_keys
from ...sparse_ops.model.architecture import EMBEDDING, HEAD, STACKS, Architecture
from ..checkpoint.config import stock_config
from ..families.parts import FULL, SLIDING
from ..sources.base import BaseModel
from ..sources.stock import attention_for, stock_skeleton
from .experts import FloatExperts, FloatStack, Routed
from .floats import product

BATCH_TOKENS = 2048
HUGE = 32  # a token's peak, over the median token's


def stages(model: Architecture, index: int) -> list[dict[str, str]]:
    """A block's layers that share an input, but for its experts'. Each has the point (see `watching`) at which it
    should match the dense model.

    Those that write straight to the residual stream are matched after the addition, so they also undo the error
    already in it.
    """
    layout = model.blocks[index]
    is_straight = model.residual_scale is None and "post_feedforward_layernorm" not in layout.norms
    writers = {"self_attn.o_proj": ">post_attention_layernorm", "mlp.down_proj": ""}
    names = (name for name in layout.shapes if name not in STACKS)
    groups = groupby(names, lambda name: (name.partition(".")[0], name in writers))
    return [{name: writers.get(name, name) if is_straight else name for name in group} for _, group in groups]


@dataclass
class Streams:
    """This rank's calibration batches at a block's input, in the fitted model and in the dense one."""

    ours: list[Tensor]
    dense: list[Tensor]  # empty for a method that has no use for them


class FloatLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = product(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _exact_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A token has one scale, so a huge input that meets tiny weights would drown the rest. Columns are evened first.

    An attention sink's huge inputs still would, and later blocks need what they hide. Those few tokens take floats.
    """
    sizes = weight.abs().amax(0).clamp(min=TINY)
    layer = DenseLinear.from_weight(weight / sizes, bias)

    def run(x: Tensor) -> Tensor:
        y, peaks = layer(evened := x * sizes), torch.maximum(evened.amax(-1), -evened.amin(-1))
        if (huge := peaks > HUGE * peaks.median()).any():
            y[huge] = nn.functional.linear(x[huge], weight, bias)
        return y

    return run


class _ExactProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "QuickLinear") -> Tensor:
        ctx.layer = layer
        return layer.exact(x)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.layer.transposed(slope), None


class QuickLinear(nn.Linear):
    """On our 16-bit kernels, which take under half the time of float32 on a CPU, for an error of about 2e-4."""

    @cached_property
    def exact(self) -> Callable[[Tensor], Tensor]:
        return _exact_product(self.weight, self.bias)

    @cached_property
    def transposed(self) -> Callable[[Tensor], Tensor]:
        return _exact_product(self.weight.T, None)

    def forward(self, x: Tensor) -> Tensor:
        return _ExactProduct.apply(x, self)


class Finish(nn.Module):
    """Scales and caps the head's outputs, where the model does."""

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.scale, self.cap = model.logit_scale, model.logit_cap

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.scale is None else x * self.scale
        return x if self.cap is None else (x / self.cap).tanh() * self.cap

    def slope(self, logits: Tensor) -> Tensor | float:
        """Where it gave these."""
        return (self.scale or 1.0) * (1.0 if self.cap is None else 1 - (logits / self.cap).square())


class _Enough(Exception):
    """Ends a forward pass once all that was wanted has been seen."""


class FloatModel:
    def __init__(self, base: BaseModel, device: torch.device) -> None:
        self.base, self.device, self.config = base, device, stock_config(base.config)
        self.layout = base.architecture
        self.config._attn_implementation = attention_for(self.layout)
        self.input_scale = (self.layout.embedding_scale or 1) * (self.layout.input_scale or 1)
        self.skeleton = stock_skeleton(self.config).model
        self.rotary = self.skeleton.rotary_emb.to(device)

    def _weight(self, name: str, *shape: int) -> Tensor:
        return self.base.weight(name, *shape).to(self.device, torch.float32)

    def table(self, name: str) -> Tensor:
        """The embedding's weight, or the head's."""
        name = EMBEDDING if self.config.tie_word_embeddings else name
        return self._weight(f"{name}.weight", self.config.vocab_size, self.config.hidden_size)

    def embed(self, ids: Tensor) -> list[Tensor]:
        """In batches."""
        table = self.base.weight(f"{EMBEDDING}.weight", self.config.vocab_size, self.config.hidden_size)
        return [table[batch].to(self.device, torch.float32) * self.input_scale for batch in batches(ids)]

    def _stack(self, index: int, name: str) -> FloatStack:
        (m, n, biased), name = self.layout.blocks[index].projections[name], f"model.layers.{index}.{name}"
        bias = self._weight(f"{name}.bias", m) if biased else None
        return FloatStack(self.layout.experts_in(name), self._weight(f"{name}.weight", m, n), bias)

    def block(self, index: int, quick: bool = False) -> nn.Module:
        """The weights of a `quick` one must not be changed."""
        with torch.device("meta"):
            block = type(self.skeleton.layers[index])(self.config, index)
        if has_experts := self.layout.blocks[index].experts is not None:
            del block.mlp.experts
        weights = {name: self._weight(f"model.layers.{index}.{name}", *x.shape) for name, x in block.named_parameters()}
        block.load_state_dict(weights, assign=True)
        if has_experts:
            stacks = (self._stack(index, name) for name in STACKS)
            block.mlp.experts = FloatExperts(self.layout.blocks[index].curve, *stacks)
        for module in block.modules():
            if type(module) is nn.Linear:
                module.__class__ = QuickLinear if quick and self.device.type == "cpu" else FloatLinear
        return block.requires_grad_(False).eval()

    def head(self) -> nn.Sequential:
        """The last norm, `lm_head`, and what follows it."""
        vocabulary, width = self.config.vocab_size, self.config.hidden_size
        norm, linear = copy.deepcopy(self.skeleton.norm), FloatLinear(width, vocabulary, False, "meta")
        norm.weight = nn.Parameter(self._weight("model.norm.weight", width))
        linear.weight = nn.Parameter(self.table(HEAD))
        return nn.Sequential(norm, linear, Finish(self.layout)).requires_grad_(False)

    def run(self, block: nn.Module, x: Tensor) -> Tensor:
        window, length, mask = self.layout.blocks[block.self_attn.layer_idx].window, x.shape[1], None  # type: ignore[index,union-attr]
        if self.config._attn_implementation != "sdpa" or (window or length) < length:  # sdpa is causal by itself
            hidden = ~visible_keys(x.new_ones(length, dtype=torch.bool), length, window)
            mask = x.new_zeros(1, 1, length, length).masked_fill_(hidden, -math.inf)
        kind = [SLIDING if window else FULL] * (FULL in self.config.rope_parameters)
        angles = self.rotary(x, torch.arange(length, device=self.device)[None], *kind)
        return block(x, attention_mask=mask, position_embeddings=angles)

    def routed(self, block: nn.Module, ours: list[Tensor], dense: list[Tensor]) -> Routed:
        """From the block's inputs in the fitted model, and any inputs of its mixture in the dense one."""
        router = self.layout.blocks[block.self_attn.layer_idx].experts.router  # type: ignore[index,union-attr]
        inputs = torch.cat([self.tap(block, x, [">mlp"])[0] for x in ours])
        return Routed.of(block.get_submodule(router), inputs, torch.cat(dense) if dense else inputs)

    def hidden(self, ids: Tensor) -> list[Tensor]:
        """What `head` takes, in batches."""
        stream = self.embed(ids)
        for index in range(self.config.num_hidden_layers):
            block = self.block(index)
            stream = [self.run(block, x) for x in stream]
        return stream

    def tap(self, block: nn.Module, x: Tensor, points: Sequence[str]) -> list[Tensor]:
        """Runs the block only as far as `points`, and gives the values there as [tokens, width]."""
        with watching(block, points, stop=True) as seen, suppress(_Enough):
            self.run(block, x)
        return [seen[point].flatten(0, 1) for point in points]


@contextmanager
def watching(block: nn.Module, points: Sequence[str], stop: bool = False) -> Iterator[dict[str, Tensor]]:
    """A point is `name` for a submodule's output, and `>name` for its input. The block's own name is empty."""
    seen: dict[str, Tensor] = {}

    def note(point: str, value: Any) -> None:
        seen[point] = value
        if stop and len(seen) == len(set(points)):
            raise _Enough

    with ExitStack() as hooks:
        for point in set(points):
            module = block.get_submodule(point.removeprefix(">"))
            if point.startswith(">"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, x, at=point: note(at, x[0])))
            else:
                hooks.enter_context(module.register_forward_hook(lambda _, x, y, at=point: note(at, y)))
        yield seen


def batches(ids: Tensor) -> tuple[Tensor, ...]:
    return ids.split(max(1, BATCH_TOKENS // ids.shape[1])) if len(ids) else ()
