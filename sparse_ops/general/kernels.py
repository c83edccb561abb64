"""The three things that take time: products, sums and formulas. Each runs natively, or as its specification does.

`use_backend(Reference())` and `use_backend(Native(isa))` choose, as they do for a Llama. Off the CPU it is always
the specification, whose float64 `matmul` is the device's own.
"""

import math
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend import ops
from ..errors import BadInput
from ..native import Native
from . import _core, arithmetic, formulas  # type: ignore[attr-defined]


def check_subnormals() -> None:
    """A Llama's arithmetic stays out of that range, but a general model's plain Add and Mul cannot."""
    if math.ulp(0.0) * 2 == 0:
        raise BadInput(
            "this thread flushes subnormal numbers to zero, which changes results; "
            "call torch.set_flush_denormal(False) first"
        )


def _native(x: Tensor) -> tuple[str, int] | None:
    """The instruction set and the thread count."""
    if not x.is_cpu:
        return None
    backend = ops(x)
    backend = getattr(backend, "beneath", backend)  # the training back end leaves this choice to the one before it
    if not isinstance(backend, Native):
        return None
    return "portable" if backend.isa == "neon" else backend.isa, torch.get_num_threads()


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
    a, b = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b.mT))
    sides = ((x.data_ptr(), x.stride(0), x.shape[1], x.stride(1), x.stride(2)) for x in (a, b))
    _core.product(*native, len(a), length, *sides, y.data_ptr())
    return y


def total(x: Tensor, squared: bool = False) -> Tensor:
    """[outer, terms, inner] to [outer, inner]."""
    _check(x)
    if not x.numel():
        return x.new_zeros(x.shape[0], x.shape[2])
    if not (native := _native(x)):
        return arithmetic.total(x, squared)
    x, y = x.contiguous(), x.new_empty(x.shape[0], x.shape[2])
    _core.total(*native, x.data_ptr(), tuple(x.shape), squared, y.data_ptr())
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


def _evaluate(native: tuple[str, int], program: formulas.Program, tensors: list[Tensor]) -> list[Tensor]:
    tensors = list(torch.broadcast_tensors(*tensors))
    shape, count = tensors[0].shape, tensors[0].numel()
    results = [tensors[0].new_empty(shape) for _ in program.outputs]
    if count:
        columns = count if all(x.is_contiguous() or not any(x.stride()) for x in tensors) else shape[-1]
        held = [x.reshape(-1, columns) for x in (*tensors, *results)]
        places = zip(held, (*program.inputs, *program.outputs), strict=True)
        operands = array("q", [field for x, slot in places for field in (x.data_ptr(), *x.stride(), slot)])
        _core.evaluate(
            *native,
            (program.code.buffer_info()[0], len(program.code) // 5),
            (program.numbers.buffer_info()[0], program.constants),
            (operands.buffer_info()[0], len(tensors), len(results)),
            program.registers,
            count,
            columns,
        )
    return results
