"""Where, and by how much, two nested results differ."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .leaves import Kind, leaves

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Difference:
    path: str  # within the result, such as `[0].logits`
    summary: str
    element: tuple[int, ...] | None = None  # the first that differs; None if the shapes or types do
    expected: float | None = None
    actual: float | None = None
    ulps: int | None = None

    def __str__(self) -> str:
        return f"{self.path} {self.summary}".strip()


def copied(found: dict[str, Any]) -> dict[str, Any]:
    """Leaves, with the tensors copied to the CPU so that nothing later can change them."""
    return {
        path: leaf.detach().to_dense().to("cpu", copy=True).contiguous() if isinstance(leaf, Tensor) else leaf
        for path, leaf in found.items()
    }


def snapshot(value: Any) -> dict[str, Any]:
    return copied(leaves(value))


def first_nan(found: dict[str, Any]) -> str | None:
    """The path of the first leaf that is or holds a NaN."""
    return next((path for path, x in found.items() if (x.isnan().any() if isinstance(x, Tensor) else x != x)), None)


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _bits(x: Tensor) -> Tensor:
    return x.view(INTEGERS[x.element_size()])


def _ordinals(x: Tensor) -> Tensor:
    """Integers that count the representable values in order."""
    if not x.is_floating_point():
        return x.long()
    bits = _bits(x).long()
    magnitude = bits & (2 ** (8 * x.element_size() - 1) - 1)
    return torch.where(bits < 0, -magnitude, magnitude)


def largest_errors(expected: Tensor, actual: Tensor) -> tuple[float, float, int]:
    """Absolute, relative to the expected value, and in ULPs. A NaN on either side gives NaN."""
    expected, actual = _real(expected), _real(actual)
    if not expected.numel():
        return 0.0, 0.0, 0
    a, b = expected.double(), actual.double()
    gaps = torch.where(a == b, 0.0, (a - b).abs())
    relative = torch.where(gaps == 0, 0.0, gaps / a.abs())
    low, high = _ordinals(expected).flatten(), _ordinals(actual).flatten()
    far = (low.double() - high.double()).abs() >= 2.0**62  # where int64 would overflow
    return float(gaps.max()), float(relative.max()), int(torch.where(far, 2**62, (low - high).abs()).max())


def _tensor_difference(
    path: str, expected: Tensor, actual: Tensor, rtol: float | None, atol: float | None
) -> Difference | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        tolerant = rtol is not None or atol is not None
        if expected.shape != actual.shape or not (
            tolerant and expected.is_floating_point() and actual.is_floating_point()
        ):
            return Difference(
                path, f"was {expected.dtype} {list(expected.shape)} and is {actual.dtype} {list(actual.shape)}"
            )
    expected, actual = _real(expected), _real(actual)
    if (rtol is None and atol is None) or not expected.is_floating_point():
        wrong = _bits(expected) != _bits(actual)
    else:
        wrong = ~torch.isclose(actual.double(), expected.double(), rtol or 0, atol or 0)
    if not wrong.any():
        return None
    element = (
        tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)) if wrong.ndim else ()
    )
    one, other = expected[element], actual[element]
    ulps = abs(int(_ordinals(one)) - int(_ordinals(other.to(one.dtype))))
    extent = f"{ulps} ULPs; {int(wrong.sum())} of {wrong.numel()} differ"
    summary = f"element {list(element)} is {other.item()!r}, not {one.item()!r} ({extent})"
    return Difference(path, summary, element, one.item(), other.item(), ulps)


def _shown(leaf: Any) -> str:
    return "a tensor" if isinstance(leaf, Tensor) else repr(leaf) if isinstance(leaf, Kind) else reprlib.repr(leaf)


def first_difference(
    expected: dict[str, Any], actual: dict[str, Any], rtol: float | None = None, atol: float | None = None
) -> Difference | None:
    """Between two `snapshot`s: bitwise, unless there is a tolerance."""
    for path in expected | actual:
        if path not in expected or path not in actual:
            return Difference(path, "is missing" if path in expected else "is new")
        one, other = expected[path], actual[path]
        if type(one) is type(other) and isinstance(one, float | complex):
            one, other = torch.from_numpy(np.array(one)), torch.from_numpy(np.array(other))
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            if difference := _tensor_difference(path, one, other, rtol, atol):
                return difference
        elif type(one) is not type(other) or one != other:
            return Difference(path, f"was {_shown(one)} and is {_shown(other)}")
    return None
