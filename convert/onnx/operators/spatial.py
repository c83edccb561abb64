"""Convolutions and pooling, in any number of dimensions."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops.general import operations as exact
from ....sparse_ops.general import windows
from ....sparse_ops.general.windows import Window, padded
from .table import in_float32, operator

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[int]


def _window(kernel: Sizes, strides: Sizes, dilations: Sizes) -> Window:
    return Window(kernel, strides or [1] * len(kernel), dilations or [1] * len(kernel))


def _halves(totals: Sizes, more_after: bool) -> tuple[Sizes, Sizes]:
    fewer, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (fewer, more) if more_after else (more, fewer)


def _margins(x: Tensor, window: Window, auto_pad: AutoPad, pads: Sizes) -> tuple[Sizes, Sizes]:
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
        return _halves([max(0, (size - 1) // step * step + span - size) for size, step, span in axes], "UP" in auto_pad)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(window.kernel)
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _overhang(x: Tensor, window: Window, before: Sizes, after: Sizes, ceil_mode: int) -> Sizes:
    """What a last, partial window needs beyond the padding. It must start before the right padding does."""
    extra = []
    for size, left, right, step, span in zip(x.shape[2:], before, after, window.strides, window.spans, strict=True):
        more = -(size + left + right - span) % step
        extra.append(more if ceil_mode and right + more < span else 0)
    return extra


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else exact.add(y, bias.reshape(-1, *[1] * (y.ndim - 2)))


@operator("Conv")
@in_float32
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(weight.shape[2:], strides, dilations)
    return _biased(windows.convolve(padded(x, *_margins(x, window, auto_pad, pads)), weight, window, group), bias)


@operator("ConvInteger")
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    """Bytes' products add up exactly in float64. The padding stands for the zero point."""
    x, weight = (
        values.double() if zero is None else values.double() - zero.reshape(-1, *[1] * (values.ndim - 1))
        for values, zero in ((x, x_zero), (weight, weight_zero))
    )
    window = _window(weight.shape[2:], strides, dilations)
    whole = padded(x, *_margins(x, window, auto_pad, pads))
    return windows.convolve(whole, weight, window, group, torch.matmul).long().int()


@operator("ConvTranspose")
@in_float32
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window, none = _window(weight.shape[2:], strides, dilations), [0] * (x.ndim - 2)
    y = padded(windows.convolve_transposed(x, weight, window, group), none, output_padding or none)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[2 - x.ndim :] or [
            size * step for size, step in zip(x.shape[2:], window.strides, strict=True)
        ]
        spare = [size - want for size, want in zip(y.shape[2:], wanted, strict=True)]
        before = [max(0, amount) for amount in _halves(spare, auto_pad == "SAME_UPPER")[0]]
        after: Sizes = [total - left for total, left in zip(spare, before, strict=True)]
    else:
        before, after = map(list, _margins(x, window, auto_pad, pads))
    return _biased(padded(y, [-amount for amount in before], [-amount for amount in after]), bias)


@operator("AveragePool")
@in_float32
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    window = _window(kernel_shape, strides, dilations)
    before, after = _margins(x, window, auto_pad, pads)
    extra = _overhang(x, window, before, after, ceil_mode)

    def sums(values: Tensor, margin: int) -> Tensor:
        whole = padded(padded(values, before, after, margin), [0] * len(extra), extra)
        return exact.total(windows.unfold(whole, window), [2]).squeeze(2)

    return exact.divide(sums(x, 0), sums(x.new_ones(1, 1, *x.shape[2:]), count_include_pad))


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    window = _window(kernel_shape, strides, dilations)
    before, after = _margins(x, window, auto_pad, pads)
    after = [sum(pair) for pair in zip(after, _overhang(x, window, before, after, ceil_mode), strict=True)]
    whole = padded(x, before, after, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    if outputs == 1:
        return (windows.window_maxima(whole, window),)
    order = [0, 1, *(reversed(range(2, x.ndim)) if storage_order else range(2, x.ndim))]
    places = torch.arange(x.numel(), device=x.device).view(x.permute(order).shape).permute(order)
    winners = windows.unfold(whole.detach(), window).argmax(2, keepdim=True)
    places = windows.unfold(padded(places, before, after), window).gather(2, winners).squeeze(2)
    return windows.window_maxima(whole, window), places
