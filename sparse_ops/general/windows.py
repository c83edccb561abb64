"""Sliding windows over [batch, channels, *space], and the convolutions that are products of them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import BadInput
from . import operations as exact

PATCH_ELEMENTS = 2**22  # unfolded at once, unless one image has more


@dataclass(frozen=True)
class Window:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def counts(self, space: Sequence[int]) -> list[int]:
        counts = [
            (size - span) // stride + 1 for size, span, stride in zip(space, self.spans, self.strides, strict=True)
        ]
        if min(counts) < 1:
            raise BadInput(f"a window of {self.spans} does not fit in {list(space)}")
        return counts

    def taps(self, x: Tensor) -> Iterator[Tensor]:
        """For each place in the kernel, in row order, a view of what it meets in every window."""
        counts = self.counts(x.shape[2:])
        for place in itertools.product(*map(range, self.kernel)):
            axes = zip(place, self.dilations, counts, self.strides, strict=True)
            yield x[:, :, *(slice(i * gap, i * gap + (count - 1) * step + 1, step) for i, gap, count, step in axes)]


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """On the last axes. A negative amount crops."""
    amounts = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
    for part in ([max(0, amount) for amount in amounts], [min(0, amount) for amount in amounts]):
        x = pad(x, part, value=value) if any(part) else x
    return x


def _unfold(x: Tensor, window: Window) -> Tensor:
    counts, steps = window.counts(x.shape[2:]), x.stride()[2:]
    strides = [step * by for each in (window.dilations, window.strides) for step, by in zip(steps, each, strict=True)]
    patches = x.as_strided([*x.shape[:2], *window.kernel, *counts], [*x.stride()[:2], *strides])
    return patches.reshape(*x.shape[:2], math.prod(window.kernel), *counts)


def _fold(patches: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """Where windows overlap, they are added one tap at a time."""
    y = patches.new_zeros(tuple(shape))
    for tap, part in zip(window.taps(y), patches.unbind(2), strict=True):
        tap.add_(part)
    return y


# `unfold(x, window)` gives [batch, channels, taps, *windows]. `fold(patches, shape, window)` is its adjoint.
unfold = exact.linear_map(_unfold, _fold)
fold = exact.linear_map(_fold, lambda gradient, _, shape, window: _unfold(gradient, window))


def window_maxima(x: Tensor, window: Window) -> Tensor:
    if exact.tracked(x):
        return exact.largest(unfold(x, window), 2).squeeze(2)
    first, *others = window.taps(x)
    y = first.clone()
    for tap in others:
        torch.maximum(y, tap, out=y)
    return y.add_(0)  # which turns -0 to +0


def convolve(
    x: Tensor, weight: Tensor, window: Window, groups: int, matmul: Callable[[Tensor, Tensor], Tensor] = exact.matmul
) -> Tensor:
    """x is already padded. Each patch has its own grid, so no image affects another."""
    if x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise BadInput(f"a weight of {list(weight.shape)} in {groups} groups does not fit {x.shape[1]} channels")
    counts, filters = window.counts(x.shape[2:]), weight.reshape(groups, len(weight) // groups, -1)
    shape = (groups, filters.shape[2], math.prod(counts))
    step = max(1, len(x) if exact.tracked(x, weight) else PATCH_ELEMENTS // math.prod(shape))
    parts = [matmul(filters, unfold(part, window).reshape(len(part), *shape)) for part in x.split(step)]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(len(x), len(weight), *counts)


def convolve_transposed(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """The whole result, before any cropping. `weight` is [inputs, outputs / groups, *kernel]."""
    batch, space, channels = len(x), x.shape[2:], weight.shape[1] * groups
    filters = weight.reshape(groups, len(weight) // groups, -1).mT
    patches = exact.matmul(filters, x.reshape(batch, groups, x.shape[1] // groups, math.prod(space)))
    whole = [(size - 1) * stride + span for size, stride, span in zip(space, window.strides, window.spans, strict=True)]
    return fold(patches.view(batch, channels, math.prod(window.kernel), *space), (batch, channels, *whole), window)
