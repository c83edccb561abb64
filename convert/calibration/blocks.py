"""Stock transformers' blocks in float32, one at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...sparse_ops import DenseLinear
from ...sparse_ops.arithmetic import TINY
from ...sparse_ops.model.architecture import EMBEDDING, HEAD
from ..checkpoint.config import stock_config
from ..sources.base import BaseModel
from ..sources.stock import stock_skeleton
from .floats import product

BATCH_TOKENS = 2048
HUGE = 32  # a token's peak, over the median token's
# Layers that share an input, each with the point (see `watching`) at which it should match the dense model.
# Those that write to the residual stream are matched after the addition, so they also undo the error already in it.
STAGES = (
    {name: name for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")},
    {"self_attn.o_proj": ">post_attention_layernorm"},
    {name: name for name in ("mlp.gate_proj", "mlp.up_proj")},
    {"mlp.down_proj": ""},
)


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


class _Enough(Exception):
    """Ends a forward pass once all that was wanted has been seen."""


class FloatModel:
    def __init__(self, base: BaseModel, device: torch.device) -> None:
        self.base, self.device, self.config = base, device, stock_config(base.config)
        self.config._attn_implementation = "sdpa"  # which is causal when it is given no mask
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
        return [table[batch].to(self.device, torch.float32) for batch in batches(ids)]

    def block(self, index: int, quick: bool = False) -> nn.Module:
        """The weights of a `quick` one must not be changed."""
        with torch.device("meta"):
            block = type(self.skeleton.layers[index])(self.config, index)
        weights = {name: self._weight(f"model.layers.{index}.{name}", *x.shape) for name, x in block.named_parameters()}
        block.load_state_dict(weights, assign=True)
        for module in block.modules():
            if type(module) is nn.Linear:
                module.__class__ = QuickLinear if quick and self.device.type == "cpu" else FloatLinear
        return block.requires_grad_(False).eval()

    def head(self) -> nn.Sequential:
        """The last norm and `lm_head`."""
        vocabulary, width = self.config.vocab_size, self.config.hidden_size
        norm, linear = copy.deepcopy(self.skeleton.norm), FloatLinear(width, vocabulary, False, "meta")
        norm.weight = nn.Parameter(self._weight("model.norm.weight", width))
        linear.weight = nn.Parameter(self.table(HEAD))
        return nn.Sequential(norm, linear).requires_grad_(False)

    def run(self, block: nn.Module, x: Tensor) -> Tensor:
        return block(x, position_embeddings=self.rotary(x, torch.arange(x.shape[1], device=self.device)[None]))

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
