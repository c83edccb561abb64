"""Operators that make, reshape, cut and join tensors. Each is a line or two of torch, on any device."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.general import operations as exact
from ....sparse_ops.general.windows import padded
from .table import DTYPES, OPERATORS, Ints, cast, ints, operator

OPERATORS.update(
    Identity=lambda x: x,
    Constant=lambda *, value: value,  # the reader turns its other forms into this one
    Shape=lambda x, *, start=0, end=None: x.new_tensor(x.shape[start:end], dtype=torch.int64),
    Size=lambda x: x.new_tensor(x.numel(), dtype=torch.int64),
    Transpose=lambda x, *, perm=None: x.permute(tuple(reversed(range(x.ndim))) if perm is None else perm),
    Flatten=lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Concat=lambda *xs, axis: torch.cat(xs, axis),
    Expand=lambda x, shape: exact.expand(x, torch.broadcast_shapes(x.shape, ints(shape))),
    Tile=lambda x, repeats: exact.moved(x, lambda values: values.repeat(ints(repeats))),
)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = shape.new_zeros((), dtype=torch.float32) if value is None else value
    return value.reshape(()).expand(ints(shape)).clone()


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else DTYPES[dtype])


@operator("Range")
def count_from(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step:
        raise BadInput("its step is 0")
    steps = torch.arange(max(0, int(-((first - last) // step))), device=start.device)
    return cast((steps.double() if start.is_floating_point() else steps) * step + first, start.dtype)


@operator("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@operator("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if any(x.shape[axis] != 1 for axis in ints(axes)):
        raise BadInput(f"the axes {ints(axes)} of {list(x.shape)} are not all of size 1")
    return x.squeeze(ints(axes)) if ints(axes) else x.squeeze()


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    places = ints(axes)
    for axis in sorted(range(x.ndim + len(places))[axis] for axis in places):
        x = x.unsqueeze(axis)
    return x


@operator("Slice")
def cut(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    firsts = ints(starts)
    for first, end, axis, step in zip(
        firsts, ints(ends), ints(axes) or range(len(firsts)), ints(steps) or [1] * len(firsts), strict=True
    ):
        size = x.shape[axis]
        if step < 0:  # torch slices only forwards
            kept = range(size)[max(first, -size) : end : step]
            x, first, end, step = x.flip(axis), size - 1 - kept.start, size - 1 - kept.stop, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(*slice(first, end, min(step, size + 1)).indices(size)),)]
    return x


@operator("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int = 1
) -> tuple[Tensor, ...]:
    size, each = x.shape[axis], -(-x.shape[axis] // outputs)
    return x.split(ints(split) or [max(0, min(each, size - i * each)) for i in range(outputs)], axis)


@operator("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, before, after = ints(pads), [0] * x.ndim, [0] * x.ndim
    for i, axis in enumerate(ints(axes) or range(x.ndim)):
        before[axis], after[axis] = amounts[i], amounts[len(amounts) // 2 + i]
    if mode == "constant":
        if not isinstance(value, Tensor) or not value.numel():
            return padded(x, before, after, value if isinstance(value, float) else 0)
        inside = padded(torch.ones_like(x, dtype=torch.bool), before, after)
        return exact.select(inside, padded(x, before, after), value.reshape(()))
    x = padded(x, [min(0, amount) for amount in before], [min(0, amount) for amount in after])
    for axis, (left, right) in enumerate(zip(before, after, strict=True)):
        if left > 0 or right > 0:
            size = x.shape[axis]
            places = torch.arange(-max(0, left), size + max(0, right), device=x.device)
            if mode == "reflect":
                places = size - 1 - (places % max(2 * size - 2, 1) - (size - 1)).abs()
            places = places % size if mode == "wrap" else places.clamp(0, size - 1)
            x = exact.take(x.movedim(axis, 0), places).movedim(0, axis)
    return x


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (x.triu if upper else x.tril)(0 if k is None else int(k))


def _permuted(x: Tensor, split: Sequence[int], order: Sequence[int], *joined: int) -> Tensor:
    return x.reshape(len(x), *split).permute(0, *order).reshape(len(x), *joined)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    b, c, (h, w) = blocksize, x.shape[1] // blocksize**2, x.shape[2:]
    split, order = ((b, b, c, h, w), (3, 4, 1, 5, 2)) if mode == "DCR" else ((c, b, b, h, w), (1, 4, 2, 5, 3))
    return _permuted(x, split, order, c, h * b, w * b)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    b, c, h, w = blocksize, x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    return _permuted(x, (c, h, b, w, b), (3, 5, 1, 2, 4) if mode == "DCR" else (1, 3, 5, 2, 4), c * b * b, h, w)
