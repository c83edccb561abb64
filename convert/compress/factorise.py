"""One weight as two sparse factors, by alternating ADMM (Boža and Macko, arXiv 2409.18850)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .floats import largest, product

DAMPING = 0.01
MASK_STEPS = 2
REFIT_STEPS = 10
CORRELATED_PENALTY = 0.45  # lower converges faster, but near 0.3 some masks stop settling


@dataclass(frozen=True)
class Schedule:
    rounds: int  # the first step's penalty rises cubically over these
    steps: int  # of ADMM, for each factor in each round
    correlated_rounds: int  # the last ones, which use all of H and not only its diagonal
    square_share: float  # the square factor's density, as a multiple of the paper's


PUBLISHED = Schedule(rounds=40, steps=5, correlated_rounds=0, square_share=1.0)
OURS = Schedule(rounds=46, steps=3, correlated_rounds=9, square_share=1.25)

Solve = Callable[[Tensor, float], Tensor]  # (right-hand side, penalty) to the minimiser


def _one_sided(gram: Tensor) -> Solve:
    """Solves X·gram + penalty·X = R."""
    inverses: dict[float, Tensor] = {}

    def solve(right: Tensor, penalty: float) -> Tensor:
        if penalty not in inverses:
            shifted = gram.clone()
            shifted.diagonal().add_(penalty + DAMPING)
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

    def __init__(self, start: Tensor, count: int) -> None:
        self.count, self.mask = count, largest(start, count)
        self.values, self.dual = start * self.mask, torch.zeros_like(start)

    def update(self, gram: Tensor, target: Tensor, left: Eigen | None, penalties: list[float], mask_steps: int) -> None:
        """ADMM steps on the normal equations, with the other factor's columns normalised."""
        norms = gram.diagonal().sqrt()
        norms = norms + 1e-6 * norms.max() + 1e-20
        gram, target = gram / norms / norms[:, None], target / norms
        solve = _one_sided(gram) if left is None else _two_sided(gram, left)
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
        second = b = Factor(weight.T.contiguous(), count - square)
    else:
        first = b = Factor(identity, square)
        second = a = Factor(weight, count - square)
    eigen = Eigen(moments) if schedule.correlated_rounds else None
    plain, correlated = ((x, x.T.contiguous()) for x in (weight, product(weight, moments)))

    def update(factor: Factor, use_all: bool, penalties: list[float], mask_steps: int) -> None:
        other = (b if factor is a else a).values.T.contiguous()
        gram = product(product(other, moments) if use_all and factor is a else other, other)
        target = product((correlated if use_all else plain)[factor is b], other)
        factor.update(gram, target, eigen if use_all and factor is b else None, penalties, mask_steps)

    for done in range(schedule.rounds):
        use_all = done >= schedule.rounds - schedule.correlated_rounds
        penalty = CORRELATED_PENALTY if use_all else 1.0
        rise = min(1.0, done / max(schedule.rounds - 3, 1)) ** 3
        for factor in (first, second):
            update(factor, use_all, [rise * penalty] + [penalty] * (schedule.steps - 1), MASK_STEPS)
    for factor in (a, b, a) if schedule.correlated_rounds else (a,):  # on the masks that they now have
        update(factor, True, [CORRELATED_PENALTY] * REFIT_STEPS, 0)
    return a.values, b.values.T
