"""The choice of experts, and how a product's program finds the rows of its own."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_turn, launch
from .scalars import FIXED_ONE, at_least, exp, flush, round_positive


@triton.jit(do_not_specialize=["experts", "chosen", "among"])
def _route(
    logits: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    chosen: tl.tensor,
    among: tl.tensor,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, WIDE)
    await_turn(OVERLAP)
    x = tl.load(logits + token * experts + numbers, numbers < experts, float("-inf"))
    places = tl.full((WIDE,), WIDE, tl.int32)
    for place in range(chosen):
        free = (places == WIDE) & (numbers < experts)
        is_best = free & ~(x < tl.max(tl.where(free, x, float("-inf"))))  # as a NaN is, so that one is always found
        places = tl.where(numbers == tl.min(tl.where(is_best, numbers, WIDE)), place, places)
    fixed = exp(x - tl.max(x)) * FIXED_ONE
    counted = (places < chosen) | ((among == experts) & (numbers < experts))
    total = at_least(tl.sum(tl.where(counted, round_positive(fixed), 0).to(tl.int64)).to(tl.float32), 1.0)
    tl.store(routes + token * 2 * chosen + places, numbers.to(tl.float32), places < chosen)
    tl.store(routes + (token * 2 + 1) * chosen + places, flush(tl.div_rn(fixed, total)), places < chosen)


def route(logits: Tensor, chosen: int, among: int) -> Tensor:
    experts, routes = logits.shape[-1], logits.new_empty(*logits.shape[:-1], 2 * chosen)
    wide = max(32, triton.next_power_of_2(experts))
    launch(_route, (logits.numel() // experts,), logits, routes, experts, chosen, among, WIDE=wide, num_warps=1)
    return routes


class Choice(NamedTuple):
    """What the kernels for a few tokens take, to treat each pair of a token and one of its experts as a token."""

    routes: Tensor | None = None
    chosen: int = 1
    experts: int = 1
    pairs_an_input: int = 1


EVERY_ROW = Choice()


@triton.jit
def chosen_rows(
    routes: tl.tensor, pair: tl.tensor, chosen: tl.tensor, experts: tl.tensor, m: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first row of a pair's expert, and whether the matrix has that one. The routes must be ready."""
    number = tl.load(routes + pair + pair // chosen * chosen)
    known = (number >= 0) & (number < experts)
    return tl.where(known, number, 0.0).to(tl.int32) * m, known
