"""MatMul, Gemm and Einsum."""

import math

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.general import operations as exact
from .reductions import REDUCTIONS
from .table import cast, in_float32, operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return exact.matmul(a, b) if a.dtype == torch.float32 else in_float32(exact.matmul)(a, b)[0]
    return torch.matmul(a.cpu(), b.cpu()).to(a.device)  # CUDA has no product of wide integers


@operator("Gemm")
@in_float32
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b)
    if not y.is_floating_point() and (alpha != 1 or beta not in (0, 1)):  # float32 would round the integers
        return cast(y.double() * alpha + (0 if c is None else c.double() * beta), y.dtype)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else exact.add(y, c if beta == 1 else c * beta)


def _labels(term: str, rank: int) -> list[str]:
    """An ellipsis's axes are numbered from the right."""
    before, dots, after = term.partition("...")
    return [*before, *(str(i) for i in reversed(range(rank - len(before + after)) if dots else [])), *after]


def _keep(x: Tensor, labels: list[str], needed: list[str]) -> tuple[Tensor, list[str]]:
    """Takes the diagonal of a repeated label, and sums over those that are not needed."""
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [axis for axis, label in enumerate(labels) if label == twice][:2]
        x, labels = (
            x.diagonal(0, first, second),
            [y for i, y in enumerate(labels) if i not in (first, second)] + [twice],
        )
    if spare := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = REDUCTIONS["Sum"](x, spare).to(x.dtype).squeeze(spare)
    return x, [label for label in labels if label in needed]


def _contract(a: Tensor, left: list[str], b: Tensor, right: list[str], needed: list[str]) -> tuple[Tensor, list[str]]:
    batch, inner = ([x for x in left if x in right and (x in needed) == kept] for kept in (True, False))
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    a = a.permute([left.index(x) for x in batch + rows + inner])
    b = b.permute([right.index(x) for x in batch + columns + inner])
    outer = a.shape[len(batch) : a.ndim - len(inner)], b.shape[len(batch) : b.ndim - len(inner)]
    summed = torch.broadcast_shapes(a.shape[a.ndim - len(inner) :], b.shape[b.ndim - len(inner) :])
    a, b = (
        exact.expand(x, (*x.shape[: len(batch)], *own, *summed)).reshape(
            *x.shape[: len(batch)], math.prod(own), math.prod(summed)
        )
        for x, own in zip((a, b), outer, strict=True)
    )
    y = matmul(a, b.mT)
    return y.reshape((*y.shape[:-2], *outer[0], *outer[1])), batch + rows + columns


@operator("Einsum")
@in_float32
def einsum(*xs: Tensor, equation: str) -> Tensor:
    """From left to right, two operands at a time."""
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.ndim) for term, x in zip(sources.split(","), xs, strict=True)]
    if [len(term) for term in terms] != [x.ndim for x in xs]:
        raise BadInput(f"the equation '{equation}' does not fit its operands")
    every = [label for term in terms for label in term]
    if not arrow:
        target = "..." + "".join(sorted(x for x in every if x.isalpha() and every.count(x) == 1))
    result = _labels(target, len({x for x in every if x.isdigit()}) + len(target.replace("...", "")))

    def needed(done: int) -> list[str]:
        return result + [label for term in terms[done:] for label in term]

    y, labels = _keep(xs[0], terms[0], needed(1))
    for i in range(1, len(xs)):
        y, labels = _contract(y, labels, *_keep(xs[i], terms[i], labels + needed(i + 1)), needed(i + 1))
    return y.permute([labels.index(label) for label in result])
