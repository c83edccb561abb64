"""Elementwise formulas: float32 in, one IEEE float64 operation at a time, and one rounding to float32 at the end.

A formula is written once, over `Term`s, and recorded as a list of instructions. Torch runs the list as `MEANINGS` says,
on any device. The native core runs it over a few cache lines at a time, so a long formula reads memory once.
Several formulas, and float32 operations between them, can be recorded as one.
"""

import inspect
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import arithmetic

Op = IntEnum(
    "Op",
    "ADD SUB MUL DIV LESS EQUAL LEAST MOST LARGER SELECT ABS ROUND ROOT EXPONENT TWO_TO WIDEN NARROW POLY",
    start=0,
)
SINGLE = 32  # added to an operation from ADD to SELECT whose operands are float32

MEANINGS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.SUB: torch.sub,
    Op.MUL: torch.mul,
    Op.DIV: torch.div,
    Op.LESS: lambda a, b: (a < b).to(a.dtype),
    Op.EQUAL: lambda a, b: (a == b).to(a.dtype),
    Op.LEAST: lambda a, b: torch.where(b < a, b, a),
    Op.MOST: lambda a, b: torch.where(a < b, b, a),
    Op.LARGER: lambda a, b: torch.maximum(a, b) + 0.0,
    Op.SELECT: lambda a, b, c: torch.where(a != 0, b, c),
    Op.ABS: torch.abs,
    Op.ROUND: torch.round,
    Op.ROOT: lambda a: a.float().double().sqrt().float().double(),  # float32's root: torch's float64 one can be off
    Op.EXPONENT: lambda a: arithmetic.exponent(a).double(),
    Op.TWO_TO: lambda a: ((a + (2.0**52 + 1023)).view(torch.int64) << 52).view(torch.float64),
    Op.WIDEN: Tensor.double,
    Op.NARROW: Tensor.float,
}


def _binary(op: Op, swapped: bool = False) -> Callable[["Term", "Term | float"], "Term"]:
    return lambda a, b: Term(op, (b, a) if swapped else (a, b), single=a.single)


@dataclass(frozen=True, eq=False)
class Term:
    """A value in a formula. Comparisons give 1 or 0."""

    op: Op | None = None  # None for an argument
    operands: tuple["Term | float", ...] = ()
    terms: tuple[float, ...] = ()
    single: bool = False  # it is float32, and meets only others that are

    __add__, __sub__, __mul__, __truediv__ = map(_binary, (Op.ADD, Op.SUB, Op.MUL, Op.DIV))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(op, True) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV))
    __lt__, __gt__, equals = _binary(Op.LESS), _binary(Op.LESS, True), _binary(Op.EQUAL)
    at_most, at_least = _binary(Op.LEAST), _binary(Op.MOST)  # both keep a NaN
    larger = _binary(Op.LARGER)  # which keeps either's NaN, and gives +0 for any zero

    def __neg__(self) -> "Term":
        return self * -1.0

    def __abs__(self) -> "Term":
        return Term(Op.ABS, (self,))

    def round(self) -> "Term":
        return Term(Op.ROUND, (self,))

    def root(self) -> "Term":
        """To float32's precision."""
        return Term(Op.ROOT, (self,))

    def exponent(self) -> "Term":
        return Term(Op.EXPONENT, (self,))

    def two_to(self) -> "Term":
        """Of an integer from -1022 to 1023."""
        return Term(Op.TWO_TO, (self,))

    def polynomial(self, terms: Sequence[float]) -> "Term":
        """Horner's rule; `terms` starts with the constant."""
        return Term(Op.POLY, (self,), tuple(terms))


def where(condition: Term, a: Term | float, b: Term | float) -> Term:
    return Term(Op.SELECT, (condition, a, b), single=condition.single)


def in_float64(formula: Callable[..., Any], *arguments: Term) -> tuple[Term, ...]:
    """Its results, each rounded to float32."""
    result = formula(*(Term(Op.WIDEN, (x,)) if x.single else x for x in arguments))
    return tuple(Term(Op.NARROW, (y,), single=True) for y in (result if isinstance(result, tuple) else (result,)))


class Bytecode(NamedTuple):
    code: array  # as csrc/general/kernels.h reads it
    numbers: array  # the formula's settings, then its constants, then its polynomials' terms
    constants: int  # how many of the numbers start in registers
    inputs: range
    outputs: list[int]
    registers: int


@cache
def record(formula: Callable[..., Any], tensors: int) -> Bytecode:
    """Of a function whose first `tensors` arguments are tensors. The others are numbers, given at each call."""
    arguments = [Term(single=i < tensors) for i in range(len(inspect.signature(formula).parameters))]
    return bytecode(arguments, tensors, in_float64(formula, *arguments))


def bytecode(arguments: Sequence[Term], tensors: int, results: Sequence[Term]) -> Bytecode:
    steps: dict[Term, None] = {}
    numbers: dict[Any, float] = dict.fromkeys(arguments[tensors:], 0.0)

    def key(x: Term | float) -> Any:
        return x if isinstance(x, Term) else float(x).hex()

    def visit(x: Term | float) -> None:
        if not isinstance(x, Term):
            numbers[key(x)] = x
        elif x.op is not None and x not in steps:
            for operand in x.operands:
                visit(operand)
            steps[x] = None

    for result in results:
        visit(result)
    slots = {x: slot for slot, x in enumerate([*numbers, *arguments[:tensors]])}
    last_reader = {key(x): step for step in steps for x in step.operands}
    code, values, registers = array("q"), array("d", numbers.values()), len(slots)
    free: list[int] = []
    for step in steps:
        assert step.op is not None
        operands = [slots[key(x)] for x in step.operands] + ([len(values), len(step.terms)] if step.terms else [])
        values.extend(step.terms)
        done = [x for x in dict.fromkeys(map(key, step.operands)) if last_reader[x] is step]
        slots[step] = free.pop() if free else registers  # never an operand's, whose elements may be of another size
        free += [slots[x] for x in done if x not in numbers and x not in results]
        registers = max(registers, slots[step] + 1)
        code.extend([step.op + SINGLE * (step.single and step.op != Op.NARROW), slots[step], *operands, 0, 0][:5])
    inputs = range(len(numbers), len(numbers) + tensors)
    return Bytecode(code, values, len(numbers), inputs, [slots[x] for x in results], registers)


def evaluate(program: Bytecode, tensors: Sequence[Tensor]) -> list[Tensor]:
    """In torch. Constants are tensors on the device, since torch may divide by a Python number inexactly."""
    numbers = torch.tensor(program.numbers, dtype=torch.float64, device=tensors[0].device).unbind()
    registers = dict(enumerate([*numbers[: program.constants], *tensors]))
    for first in range(0, len(program.code), 5):
        op, result, a, b, c = program.code[first : first + 5]
        if (op := op % SINGLE) == Op.POLY:
            value = numbers[b + c - 1]
            for term in reversed(numbers[b : b + c - 1]):
                value = (value * registers[a]).add_(term)
        else:
            count = 3 if op == Op.SELECT else 2 if op < Op.SELECT else 1
            value = MEANINGS[Op(op)](*(registers[slot] for slot in (a, b, c)[:count]))
        registers[result] = value
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return [registers[slot].expand(shape).contiguous() for slot in program.outputs]
