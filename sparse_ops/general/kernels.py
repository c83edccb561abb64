"""The three things that take time: products, sums and formulas. Each runs natively, or as its specification does.

`use_backend(Reference())` and `use_backend(Native(isa))` choose, as they do for a Llama. Off the CPU it is always
the specification, whose float64 `matmul` is the device's own.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import ops
from ..backends.native import Native
from ..backends.native.assembler import Op, buffer, lone_instruction
from ..errors import BadInput
from . import arithmetic, formulas


def check_subnormals() -> None:
    """A Llama's arithmetic stays out of that range, but a general model's plain Add and Mul cannot."""
    if math.ulp(0.0) * 2 == 0:
        raise BadInput(
            "this thread flushes subnormal numbers to zero, which changes results; "
            "call torch.set_flush_denormal(False) first"
        )


def _native(x: Tensor) -> Native | None:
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
    native.run(lone_instruction(op, sizes, 3), array("q", buffers), (0, 0, 0, 0, 0))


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
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not (a.numel() and b.numel()):
        return a.new_zeros(*batch, rows, columns)
    if not (native := _native(a)):
        return arithmetic.product(a, b)
    y = a.new_empty(*batch, rows, columns)
    a, b = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) if batch else x[None] for x in (a, b.mT))
    _run(native, Op.PRODUCT, (a.shape[0], length, rows, *a.stride(), columns, *b.stride()), (a, b, y))
    return y


def total(x: Tensor, squared: bool = False) -> Tensor:
    """[outer, terms, inner] to [outer, inner]."""
    _check(x)
    if not x.numel():
        return x.new_zeros(x.shape[0], x.shape[2])
    if not (native := _native(x)):
        return arithmetic.total(x, squared)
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
    native = _native(tensors[0])
    results = _evaluate(native, program, tensors) if native else formulas.evaluate(program, tensors)
    return results[0] if len(results) == 1 else results


def _evaluate(native: Native, program: formulas.Bytecode, tensors: list[Tensor]) -> list[Tensor]:
    tensors = list(torch.broadcast_tensors(*tensors)) if len(tensors) > 1 else tensors
    shape, count = tensors[0].shape, tensors[0].numel()
    results = [tensors[0].new_empty(shape) for _ in program.outputs]
    if count:
        columns = count if all(x.is_contiguous() or not any(x.stride()) for x in tensors) else shape[-1]
        held = [*(x.reshape(-1, columns) for x in tensors), *results]
        strides = [*(x.stride() for x in held[: len(tensors)]), *[(columns, 1)] * len(results)]
        places = enumerate(zip(strides, (*program.inputs, *program.outputs), strict=True), 3)  # after the three tables
        operands = array("q", [field for number, (steps, slot) in places for field in (number, *steps, slot)])
        sizes = (count // columns, columns, program.registers, program.constants, len(tensors), len(results))
        _run(native, Op.EVALUATE, sizes, held, program.code, program.numbers, operands)
    return results
