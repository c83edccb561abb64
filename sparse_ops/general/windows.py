"""Sliding windows over [batch, channels, *space], and the convolutions that are products of them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import BadInput
from . import operations as exact
from . import recycling
from .deferred import computed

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
    if math.prod(window.kernel) > 1:
        patches = recycling.empty(patches.shape, x).copy_(patches)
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
    window.counts(x.shape[2:])
    axes = zip(window.spans, window.strides, window.dilations, strict=True)
    for axis, (span, step, gap) in enumerate(axes, 2):  # one at a time, which takes fewer comparisons
        first, *others = x.unfold(axis, span, step)[..., ::gap].unbind(-1)
        x = computed(reduce(exact.larger, others or [first], first))
    return x


def convolve(
    x: Tensor, weight: Tensor, window: Window, groups: int, matmul: Callable[[Tensor, Tensor], Tensor] = exact.matmul
) -> Tensor:
    """x is already padded. The batch counts as one more axis of space, so that the filters are read once for all."""
    if x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise BadInput(f"a weight of {list(weight.shape)} in {groups} groups does not fit {x.shape[1]} channels")
    counts, filters = window.counts(x.shape[2:]), weight.reshape(groups, len(weight) // groups, -1)
    if not len(x):
        return x.new_zeros(0, len(weight), *counts)
    each = groups * filters.shape[2] * math.prod(counts)
    is_whole = exact.tracked(x, weight) or math.prod(window.kernel) == 1
    wider = Window(*([1, *sizes] for sizes in (window.kernel, window.strides, window.dilations)))
    parts = [
        matmul(filters, unfold(part.transpose(0, 1)[None], wider).reshape(groups, filters.shape[2], -1))
        for part in x.split(len(x) if is_whole else max(1, PATCH_ELEMENTS // each))
    ]
    y = (
        torch.cat(parts, 2, out=recycling.empty((*filters.shape[:2], len(x) * math.prod(counts)), x))
        if parts[1:]
        else parts[0]
    )
    return y.view(len(weight), len(x), *counts).transpose(0, 1)


def convolve_transposed(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """The whole result, before any cropping. `weight` is [inputs, outputs / groups, *kernel]."""
    batch, space, channels = len(x), x.shape[2:], weight.shape[1] * groups
    filters = weight.reshape(groups, len(weight) // groups, -1).mT
    patches = exact.matmul(filters, x.reshape(batch, groups, x.shape[1] // groups, math.prod(space)))
    whole = [(size - 1) * stride + span for size, stride, span in zip(space, window.strides, window.spans, strict=True)]
    return fold(patches.view(batch, channels, math.prod(window.kernel), *space), (batch, channels, *whole), window)
