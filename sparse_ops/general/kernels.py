"""The three things that take time: products, sums and formulas. Each runs natively, or as its specification does.

`use_backend(Reference())` and `use_backend(Native(isa))` choose, as they do for a Llama. Off the CPU it is always
the specification, whose float64 `matmul` is the device's own.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import ops
from ..backends.native import Native
from ..backends.native.assembler import Op, buffer, lone_instruction
from ..errors import BadInput
from . import arithmetic, formulas, recycling
from .versions import rules

AXES = 4  # that a formula's operands may have, once those that can are merged


broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)  # torch's takes longer than a small product


def check_subnormals() -> None:
    """A Llama's arithmetic stays out of that range, but a general model's plain Add and Mul cannot."""
    if math.ulp(0.0) * 2 == 0:
        raise BadInput(
            "this thread flushes subnormal numbers to zero, which changes results; "
            "call torch.set_flush_denormal(False) first"
        )


def native_for(x: Tensor) -> Native | None:
    if not x.is_cpu:
        return None
    backend = ops(x)
    backend = getattr(backend, "beneath", backend)  # the training back end leaves this choice to the one before it
    return backend if isinstance(backend, Native) else None


def _run(native: Native, op: Op, sizes: tuple[int, ...], tensors: Sequence[Tensor], *tables: array) -> None:
    """The core checks the sizes and strides against the bytes that lie from each tensor's first element on."""
    buffers = [field for table in tables for field in buffer(table)] if tables else []
    for x in tensors:
        size = x.nbytes if x.is_contiguous() else x.untyped_storage().nbytes() - 4 * int(x.storage_offset())
        buffers += x.data_ptr(), size
    native.run(lone_instruction(op, sizes, 4), array("q", buffers), (0, 0, 0, 0, 0))


def _check(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype != torch.float32 or x.device != tensors[0].device or x.layout != torch.strided:
            raise BadInput(f"an operand is {x.dtype} on {x.device}, but must be dense float32 on {tensors[0].device}")


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where each has two axes or more."""
    _check(a, b)
    (rows, length), columns = a.shape[-2:], b.shape[-1]
    if length != b.shape[-2] or length > arithmetic.MAX_WIDTH:
        raise BadInput(
            f"cannot multiply {list(a.shape)} by {list(b.shape)}: the widths must agree, and be 2^22 at most"
        )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not (a.numel() and b.numel()):
        return a.new_zeros(*batch, rows, columns)
    if rules() is not arithmetic or not (native := native_for(a)):
        return rules().product(a, b)
    y = recycling.empty((*batch, rows, columns), a)
    if len(batch) > 2:
        a, b = (x.expand(*batch, -1, -1).flatten(0, -4) for x in (a, b))
    outer, inner = math.prod(batch[:-1]), batch[-1] if batch else 1
    strides = a.expand(outer, inner, -1, -1).stride() + b.expand(outer, inner, -1, -1).stride()
    _run(native, Op.PRODUCT, (outer, inner, rows, length, columns), (a, b, y), array("q", strides))
    return y


def total(x: Tensor, squared: bool = False) -> Tensor:
    """[outer, terms, inner] to [outer, inner]."""
    _check(x)
    if not x.numel():
        return x.new_zeros(x.shape[0], x.shape[2])
    if rules() is not arithmetic or not (native := native_for(x)):
        return rules().total(x, squared)
    outer, terms, inner = x.shape
    _run(native, Op.TOTAL, (outer, terms, inner, squared), (x.contiguous(), y := x.new_empty(outer, inner)))
    return y


def evaluate(formula: Callable[..., Any], *arguments: Tensor | float) -> Any:
    """Tensors, which broadcast, come first, and then numbers. It gives a tensor for each result of the formula."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    _check(*tensors)
    program = formulas.record(formula, len(tensors))
    if settings := array("d", map(float, arguments[len(tensors) :])):
        program = program._replace(numbers=settings + program.numbers[len(settings) :])
    results = run_program(program, tensors)
    return results[0] if len(results) == 1 else results


def _merged(shape: Sequence[int], order: Sequence[int], strides: Sequence[Sequence[int]]) -> list[list[int]]:
    """Each axis as its size and then the tensors' strides. Neighbours become one where every tensor allows it."""
    axes: list[list[int]] = []
    for axis in order:
        size, steps = shape[axis], [each[axis] for each in strides]
        if axes and axes[-1][1:] == [step * size for step in steps]:
            size *= axes.pop()[0]
        axes.append([size, *steps])
    return axes


@lru_cache(maxsize=4096)
def _layout(*given: tuple[tuple[int, ...], tuple[int, ...]]) -> tuple[Any, ...]:
    """From each input's shape and strides: the result's, and the axes to go through, or None if they are too many.

    The result lies in memory as the largest input does, so that a transposed one is still read in order.
    """
    shape = broadcast_shapes(*(own for own, _ in given))
    strides = [
        [0] * (len(shape) - len(own)) + [step * (size > 1) for size, step in zip(own, steps, strict=True)]
        for own, steps in given
    ]
    order = [axis for axis, size in enumerate(shape) if size > 1]
    if (model := next((x for x in strides if all(x[axis] for axis in order)), None)) is not None:
        order.sort(key=lambda axis: -model[axis])
    result, step = [1] * len(shape), 1
    for axis in reversed(order):
        result[axis], step = step, step * shape[axis]
    axes = _merged(shape, order, strides)
    padded = [[1] + [0] * len(given)] * (AXES - len(axes)) + axes
    return shape, result, list(zip(*padded, strict=True)) if len(axes) <= AXES else None


def run_program(program: formulas.Bytecode, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not (native := native_for(tensors[0])):
        return formulas.evaluate(program, tensors)
    shape, strides, axes = _layout(*[(x.shape, x.stride()) for x in tensors])
    if axes is None and 0 not in shape:
        return run_program(program, [x.expand(shape).contiguous() for x in tensors])
    results = [recycling.empty(shape, tensors[0]) for _ in program.outputs]
    if results[0].numel():
        slots = zip((*program.inputs, *program.outputs), [*axes[1:], *[(0,) * AXES] * len(results)], strict=True)
        operands = array("q", [x for number, (slot, steps) in enumerate(slots, 3) for x in (number, slot, *steps)])
        sizes = (*axes[0], program.registers, program.constants, len(tensors), len(results))
        _run(native, Op.EVALUATE, sizes, [*tensors, *results], program.code, program.numbers, operands)
    return [y.as_strided_(shape, strides) for y in results]
