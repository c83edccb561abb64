"""One weight as two sparse factors, by alternating ADMM (Boža and Macko, arXiv 2409.18850)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..calibration.floats import product
from .selection import largest

DAMPING = 0.01
MASK_STEPS = 2
REFIT_STEPS = 10
PUBLISHED_REFIT_STEPS = 20
CORRELATED_PENALTY = 0.45  # lower converges faster, but near 0.3 some masks stop settling


@dataclass(frozen=True)
class Schedule:
    rounds: int  # the first step's penalty rises cubically over these
    steps: int  # of ADMM, for each factor in each round
    correlated_rounds: int  # the last ones, which use all of H and not only its diagonal
    square_share: float  # the square factor's density, as a multiple of the paper's
    start_share: float  # of its non-zeros, how many the other factor starts with


PUBLISHED = Schedule(rounds=40, steps=5, correlated_rounds=0, square_share=1.0, start_share=0.5)
OURS = Schedule(rounds=46, steps=3, correlated_rounds=9, square_share=1.25, start_share=1.0)

Solve = Callable[[Tensor, float], Tensor]  # (right-hand side, penalty) to the minimiser


def _one_sided(gram: Tensor, damping: float) -> Solve:
    """Solves X·gram + penalty·X = R."""
    inverses: dict[float, Tensor] = {}

    def solve(right: Tensor, penalty: float) -> Tensor:
        if penalty not in inverses:
            shifted = gram.clone()
            shifted.diagonal().add_(penalty + damping)
            inverses[penalty] = torch.cholesky_inverse(torch.linalg.cholesky(shifted)).mT  # row-major, and symmetric
        return product(right, inverses[penalty])

    return solve


class Eigen:
    def __init__(self, symmetric: Tensor) -> None:
        # In float32 it can fail to converge on the repeated eigenvalues that dead inner indices give.
        values, vectors = (x.float() for x in torch.linalg.eigh(symmetric.double()))
        self.values, self.out, self.into = values.clamp(min=0), vectors.contiguous(), vectors.T.contiguous()


def _two_sided(gram: Tensor, left: Eigen) -> Solve:
    """Solves H·X·gram + penalty·X = R, which is diagonal in the two eigenbases."""
    right = Eigen(gram)
    curvature = torch.outer(left.values, right.values + DAMPING)

    def solve(side: Tensor, penalty: float) -> Tensor:
        turned = product(left.into, product(right.into, side)).div_(curvature + penalty)
        return product(left.out, product(right.out, turned))

    return solve


class Factor:
    """a, or b transposed: either way the inner index runs along a row."""

    def __init__(self, start: Tensor, count: int, share: float = 1.0) -> None:
        self.count, self.mask = count, largest(start, int(count * share))
        self.values, self.dual = start * self.mask, torch.zeros_like(start)

    def update(
        self, gram: Tensor, target: Tensor, left: Eigen | None, penalties: list[float], mask_steps: int, damping: float
    ) -> None:
        """ADMM steps on the normal equations, with the other factor's columns normalised."""
        norms = gram.diagonal().sqrt()
        norms = norms + 1e-6 * norms.max() + 1e-20
        gram, target = gram / norms / norms[:, None], target / norms
        solve = _one_sided(gram, damping) if left is None else _two_sided(gram, left)
        values, dual = self.values * norms, self.dual * norms
        for step, penalty in enumerate(penalties):
            dual += solve(torch.add(target, values.sub_(dual), alpha=penalty), penalty)
            if step < mask_steps:
                self.mask = largest(dual, self.count)
            values = dual * self.mask
            dual -= values
        self.values, self.dual = values.div_(norms), dual.div_(norms)


def square_count(m: int, n: int, count: int, share: float = 1.0) -> int:
    """How many of `count` non-zeros go to the square factor. It never gets more than half."""
    return min(int(share * (0.16 if m == n else 0.25) * min(m, n) ** 2), count // 2)


def factorise(weight: Tensor, moments: Tensor, count: int, schedule: Schedule) -> tuple[Tensor, Tensor]:
    """a and b, with at most `count` non-zeros together, for which (weight − a·b)·H^½ is small.

    `moments` is H, with a unit diagonal: the caller has scaled the weight's columns.
    """
    (m, n), k = weight.shape, min(weight.shape)
    square = square_count(m, n, count, schedule.square_share)
    identity = torch.eye(k, device=weight.device)
    if m < n:
        first = a = Factor(identity, square)
        second = b = Factor(weight.T.contiguous(), count - square, schedule.start_share)
    else:
        first = b = Factor(identity, square)
        second = a = Factor(weight, count - square, schedule.start_share)
    eigen = Eigen(moments) if schedule.correlated_rounds else None
    plain, correlated = ((x, x.T.contiguous()) for x in (weight, product(weight, moments)))

    def update(
        factor: Factor, use_all: bool, penalties: list[float], mask_steps: int, damping: float = DAMPING
    ) -> None:
        other = (b if factor is a else a).values.T.contiguous()
        gram = product(product(other, moments) if use_all and factor is a else other, other)
        target = product((correlated if use_all else plain)[factor is b], other)
        factor.update(gram, target, eigen if use_all and factor is b else None, penalties, mask_steps, damping)

    for done in range(schedule.rounds):
        use_all = done >= schedule.rounds - schedule.correlated_rounds
        penalty = CORRELATED_PENALTY if use_all else 1.0
        rise = min(1.0, done / max(schedule.rounds - 3, 1)) ** 3
        for factor in (first, second):
            update(factor, use_all, [rise * penalty] + [penalty] * (schedule.steps - 1), MASK_STEPS)
    if schedule.correlated_rounds:  # on the masks that they now have
        for factor in (a, b, a):
            update(factor, True, [CORRELATED_PENALTY] * REFIT_STEPS, 0)
    else:
        a.dual.zero_()
        update(a, True, [1.0] * PUBLISHED_REFIT_STEPS, 0, damping=0.0)
    return a.values, b.values.T
