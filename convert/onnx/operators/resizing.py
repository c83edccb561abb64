"""Resize, an axis at a time. The weights are worked out on the CPU, one IEEE operation at a time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.general import operations as exact
from .indexing import gather
from .table import cast, ints, operator

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _sources(size: int, count: int, scale: Fraction, coordinates: Coordinates) -> Tensor:
    """Where each of `count` outputs lies among `size` inputs. One that lies on an input, or midway, does so exactly."""
    places = torch.arange(count, dtype=torch.float64, device="cpu")

    def unscaled(values: Tensor, by: Fraction) -> Tensor:
        return values * by.denominator / exact.number(by.numerator, values)

    if coordinates == "asymmetric":
        return unscaled(places, scale)
    if coordinates in ("align_corners", "pytorch_half_pixel") and count == 1:
        return places
    if coordinates == "align_corners":
        return places * (size - 1) / exact.number(count - 1, places)
    if coordinates == "half_pixel_symmetric":
        return unscaled(places - (count - 1) / 2, scale) + (size - 1) / 2
    return unscaled(places + 0.5, scale) - 0.5


def _nearest(sources: Tensor, rounding: Rounding) -> Tensor:
    shifted = sources + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (shifted.floor() if rounding in ("floor", "round_prefer_ceil") else shifted.ceil()).long()


def _taps(sources: Tensor, cubic: float | None, narrowing: float) -> tuple[Tensor, Tensor]:
    """Places [count, taps], which may lie outside the input, and their weights."""
    reach = math.ceil((1 if cubic is None else 2) / narrowing)
    places = sources.floor()[:, None] + torch.arange(1 - reach, 1 + reach, device="cpu")
    d = (places - sources[:, None]).abs() * narrowing
    if cubic is None:
        return places.long(), (1 - d).clamp(min=0).float()
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic
    return places.long(), torch.where(d <= 1, near, torch.where(d < 2, far, 0.0)).float()


def _meant(scale: float) -> Fraction:
    """float32 cannot hold 1.1, and taken literally its neighbour would pick the pixel before every tenth one."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == scale else Fraction(scale)


def _plan(shape: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: str) -> list[tuple[int, Fraction]]:
    """Each axis's new size, and its scale."""
    if not ints(sizes):
        if scales is None:
            raise BadInput("it has neither scales nor sizes")
        # The product is rounded to float32, as in ONNX Runtime, so that 10 × 0.7 is 7.
        pairs = zip(shape, scales.tolist(), strict=True)
        return [(int(np.float32(size * scale)), _meant(scale)) for size, scale in pairs]
    plan = [(count, Fraction(count, size)) for size, count in zip(shape, ints(sizes), strict=True)]
    if policy == "stretch":
        return plan
    scale = (min if policy == "not_larger" else max)(scale for _, scale in plan)
    return [(math.floor(size * scale + 0.5), scale) for size in shape]


@operator("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | Sequence[float] | None = None,
    sizes: Tensor | None = None,
    *,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: Sequence[int] = (),
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    opset: int = 11,
) -> Tensor:
    if opset < 11:  # the second input was the scales
        scales, coordinate_transformation_mode, nearest_mode = scales if roi is None else roi, "asymmetric", "floor"
    axes, dtype = axes or range(x.ndim), x.dtype
    given = None if scales is None else torch.as_tensor(scales)
    plan = _plan([x.shape[axis] for axis in axes], given, sizes, keep_aspect_ratio_policy)
    if all(x.shape[axis] == count for axis, (count, _) in zip(axes, plan, strict=True)):
        return x  # whatever the scales, as in ONNX Runtime and torch
    for axis, (count, scale) in sorted(zip((axis % x.ndim for axis in axes), plan, strict=True)):
        if scale == 1:
            continue
        size = x.shape[axis]
        sources = _sources(size, count, scale, coordinate_transformation_mode)
        if mode == "nearest":
            places = _nearest(sources, "ceil" if opset < 11 and scale < 1 else nearest_mode)
            x = gather(x, places.clamp(0, size - 1).to(x.device), axis=axis)
            continue
        places, weights = _taps(
            sources, cubic_coeff_a if mode == "cubic" else None, min(float(scale), 1) if antialias else 1
        )
        if exclude_outside:
            weights = weights * ((places >= 0) & (places < size))
        weights = (weights / exact.total(weights, [1])).view(*weights.shape, *[1] * (x.ndim - axis - 1))
        taps = gather(x.float(), places.clamp(0, size - 1).to(x.device), axis=axis)
        x = exact.total(taps * weights.to(x.device), [axis + 1]).squeeze(axis + 1)
    return cast(x if dtype.is_floating_point or mode == "nearest" else x.round(), dtype)
