"""The input shapes for which a captured graph is its module. They are kept in the file's metadata.

A condition is Python's syntax for arithmetic on `size[input][axis]`. It is interpreted here, and never executed.
"""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self

from onnx import ModelProto

from ....sparse_ops import BadInput

Shapes = tuple[tuple[int, ...], ...]
Axis = tuple[int, int]  # which input, and which of its axes

KEY = "samebits.guards"
SIZE = re.compile(r"size\[(\d+)\]\[(\d+)\]")
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, so that no file can ask for an integer that fills the memory
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: operator.not_,
    ast.And: lambda *parts: all(parts),
    ast.Or: lambda *parts: any(parts),
    **{f.__name__: f for f in (abs, float, max, min, round)},
    **{f"math.{f.__name__}": f for f in (math.ceil, math.floor, math.sqrt, math.trunc)},
}


def size_of(axis: Axis) -> str:
    return f"size[{axis[0]}][{axis[1]}]"


def _applied(function: Callable[..., Any], *operands: ast.expr) -> Callable[[Shapes], Any]:
    parts = list(map(_reader, operands))
    return lambda shapes: function(*[part(shapes) for part in parts])


def _reader(node: ast.expr) -> Callable[[Shapes], Any]:
    match node:
        case ast.Constant(int() | float() as number):
            return lambda _: number
        case ast.Subscript(ast.Subscript(ast.Name("size"), ast.Constant(int(index))), ast.Constant(int(axis))):
            return lambda shapes: shapes[index][axis]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _applied(FUNCTIONS[type(op)], left, right)
        case ast.UnaryOp(op, operand):
            return _applied(FUNCTIONS[type(op)], operand)
        case ast.BoolOp(op, values):
            return _applied(FUNCTIONS[type(op)], *values)
        case ast.Call(function, arguments, []):
            return _applied(FUNCTIONS[ast.unparse(function)], *arguments)
    raise KeyError(type(node).__name__)


@lru_cache(maxsize=2**14)
def _parsed(condition: str) -> Callable[[Shapes], Any]:
    return _reader(ast.parse(condition, mode="eval").body)


def holds(condition: str, shapes: Shapes) -> bool:
    try:
        return bool(_parsed(condition)(shapes))
    except (SyntaxError, LookupError, TypeError, RecursionError) as error:
        raise BadInput(f"its guard '{condition}' is not arithmetic on the sizes of its inputs") from error
    except (ArithmeticError, ValueError):  # such as a division by a size of 0
        return False


@dataclass(frozen=True)
class Guards:
    regions: list[list[str]]  # all the conditions of one of them must hold; the first is the exporter's own
    example: list[list[int]]  # shapes that they allow

    @classmethod
    def read(cls, model: ModelProto) -> Self | None:
        if (text := next((x.value for x in model.metadata_props if x.key == KEY), None)) is None:
            return None
        try:
            guards = cls(**json.loads(text))
            shapes = tuple(tuple(map(operator.index, shape)) for shape in guards.example)
            ranks = [len(x.type.tensor_type.shape.dim) for x in model.graph.input]
            verdicts = [[holds(condition, shapes) for condition in region] for region in guards.regions]
            if list(map(len, shapes)) != ranks or not any(map(all, verdicts)):
                raise ValueError("its example does not fit")
        except (ValueError, TypeError) as error:
            raise BadInput(f"its metadata {KEY} is damaged ({error}); capture and save the module again") from error
        return guards

    def write(self, model: ModelProto) -> None:
        model.metadata_props.add(key=KEY, value=json.dumps(asdict(self)))

    def allow(self, shapes: Shapes) -> bool:
        return any(all(holds(condition, shapes) for condition in region) for region in self.regions)

    def check(self, names: Sequence[str], shapes: Shapes) -> None:
        if not self.allow(shapes):
            broken = next(condition for condition in self.regions[0] if not holds(condition, shapes))
            needed = SIZE.sub(lambda size: f"{names[int(size[1])]}.shape[{size[2]}]", broken)
            found = ", ".join(f"{name} is {list(shape)}" for name, shape in zip(names, shapes, strict=True))
            raise BadInput(
                f"{found}, but the model was captured for {needed}, and its code may take another path elsewhere; "
                "call make_reproducible again with an example of this shape"
            )
