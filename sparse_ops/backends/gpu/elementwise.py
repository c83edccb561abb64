"""The operations that need no reduction, each as one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from ... import arithmetic
from ...errors import BadInput
from ...formats import dense, packed
from ...formats.dense import Dense8, Dense16
from ...formats.packed import Packed
from .launch import await_turn, launch
from .scalars import capped, exp, flush, polynomial

WORD = tl.constexpr(packed.WORD)
GROUP = tl.constexpr(dense.GROUP)
DENSE_8 = tl.constexpr(Dense8.TAG)
TURN = tl.constexpr(arithmetic.TURN)
COS_TERMS = tl.constexpr(tuple(arithmetic.COS_TERMS))
SIN_TERMS = tl.constexpr(tuple(arithmetic.SIN_TERMS))
FLAT = 1024  # elements for one program of an elementwise kernel


@triton.jit
def _places(count: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    await_turn(OVERLAP)
    places = tl.program_id(0).to(tl.int64) * FLAT + tl.arange(0, FLAT)
    return places, places < count


def _flat(kernel: triton.JITFunction, y: Tensor, *arguments: Tensor | int | None) -> Tensor:
    launch(kernel, (triton.cdiv(y.numel(), FLAT),), y, y.numel(), *arguments, FLAT=FLAT, num_warps=8)
    return y


@triton.jit
def _add(y: tl.tensor, count: tl.tensor, a: tl.tensor, b: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    tl.store(y + places, flush(tl.load(a + places, inside) + tl.load(b + places, inside)), inside)


def add(a: Tensor, b: Tensor) -> Tensor:
    return _flat(_add, a.new_empty(a.shape), a, b)


@triton.jit
def _scale(
    y: tl.tensor, count: tl.tensor, x: tl.tensor, factor: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    tl.store(y + places, flush(tl.load(x + places, inside) * tl.load(factor)), inside)


def scale(x: Tensor, factor: Tensor) -> Tensor:
    return _flat(_scale, x.new_empty(x.shape), x, factor)


@triton.jit
def _cap(
    y: tl.tensor, count: tl.tensor, x: tl.tensor, limit: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    tl.store(y + places, capped(tl.load(x + places, inside), tl.load(limit)), inside)


def cap(x: Tensor, limit: Tensor) -> Tensor:
    return _flat(_cap, x.new_empty(x.shape), x, limit)


@triton.jit
def _gate(
    y: tl.tensor,
    count: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    curve: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    x, up = tl.load(gates + places, inside), tl.load(ups + places, inside)
    z = x
    if curve is not None:
        limit = tl.load(curve + 2)
        x, up = tl.where(x > limit, limit, x), tl.where(up > limit, limit, up)
        z = (x * x * tl.load(curve + 1) + tl.load(curve)) * x
        up = tl.where(up < -limit, -limit, up) + tl.load(curve + 3)
    e = exp(-tl.abs(z))
    tl.store(y + places, flush(tl.div_rn(tl.where(z < 0, x * e, x), e + 1.0) * up), inside)


def gate(x: Tensor, up: Tensor, curve: Tensor | None = None) -> Tensor:
    return _flat(_gate, x.new_empty(x.shape), x, up, curve)


@triton.jit(do_not_specialize=["chosen"])
def _mix_experts(
    y: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    routes: tl.tensor,
    n: tl.tensor,
    chosen: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    x, shares = x + places // n * chosen * n + places % n, routes + (places // n * 2 + 1) * chosen
    total = flush(tl.load(x, inside) * tl.load(shares, inside))
    for j in range(1, chosen):
        total = flush(total + flush(tl.load(x + j * n, inside) * tl.load(shares + j, inside)))
    tl.store(y + places, total, inside)


def mix(x: Tensor, routes: Tensor) -> Tensor:
    n = x.shape[-1] // (chosen := routes.shape[-1] // 2)
    return _flat(_mix_experts, x.new_empty(*x.shape[:-1], n), x, routes, n, chosen)


@triton.jit
def _rotary(
    y: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    amplitude: tl.tensor,
    half: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    position = tl.load(positions + places // (2 * half), inside).to(tl.float32)
    turns = (position * tl.load(frequencies + places % half)).to(tl.float64) * (1 / TURN)
    angle = (turns - ((turns + 6755399441055744.0) - 6755399441055744.0)) * TURN  # 1.5 × 2^52 rounds, as in `nearest`
    square = angle * angle
    cos, sin = polynomial(square, COS_TERMS, 11), polynomial(square, SIN_TERMS, 11) * angle
    wave = tl.where(places // half % 2 == 0, cos, sin).to(tl.float32)
    tl.store(y + places, flush(wave * tl.load(amplitude)), inside)


def rotary(positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
    y = frequencies.new_empty(*positions.shape, 2 * len(frequencies))
    return _flat(_rotary, y, positions, frequencies, amplitude, len(frequencies))


@triton.jit
def _rotate(
    y: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    cos_sin: tl.tensor,
    n: tl.tensor,
    head_dim: tl.tensor,
    half: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    column, given = places % head_dim, tl.load(x + places, inside)
    is_first, turns = column < half, inside & (column < 2 * half)
    cos_sin += places // n * 2 * half + column % half
    own = given * tl.load(cos_sin, turns)
    other = tl.load(x + tl.where(is_first, places + half, places - half), turns) * tl.load(cos_sin + half, turns)
    tl.store(y + places, flush(tl.where(turns, tl.where(is_first, own - other, own + other), given)), inside)


def rotate(x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
    return _flat(_rotate, x.new_empty(x.shape), x, cos_sin, x.shape[-1], head_dim, cos_sin.shape[-1] // 2)


def dense_operands(matrix: Packed) -> tuple[Tensor, Tensor | None]:
    if matrix.TAG not in (Dense16.TAG, Dense8.TAG):
        raise BadInput(f"the GPU's dense kernels do not take the format {type(matrix).__name__}")
    return matrix.values, matrix.tensors.get("multipliers")


@triton.jit
def multipliers_at(
    multipliers: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    groups = tl.cdiv(n, WORD) * (WORD // GROUP)
    return tl.load(multipliers + rows * groups + columns // GROUP, inside, 0).to(tl.int32)


@triton.jit
def dense_integers(
    values: tl.tensor,
    multipliers: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    TAG: tl.constexpr,
) -> tl.tensor:
    """Entries of a dense matrix, as int32."""
    integers = tl.load(values + rows * n + columns, inside, 0).to(tl.int32)
    if TAG == DENSE_8:
        integers *= multipliers_at(multipliers, rows, columns, n, inside)
    return integers


@triton.jit
def _embed(
    y: tl.tensor,
    count: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    multipliers: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TAG: tl.constexpr,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    rows = tl.load(ids + places // n, inside, 0).to(tl.int64)
    known = inside & (rows >= 0) & (rows < m)  # under torch.compile nobody has checked
    integers = dense_integers(values, multipliers, rows, places % n, n, known, TAG)
    tl.store(y + places, integers.to(tl.float32) * tl.load(scales + rows, known, float("nan")), inside)


def embed(ids: Tensor, matrix: Packed) -> Tensor:
    y = matrix.scales.new_empty(*ids.shape, matrix.columns)
    return _flat(_embed, y, ids, *dense_operands(matrix), matrix.scales, matrix.rows, matrix.columns, matrix.TAG)
