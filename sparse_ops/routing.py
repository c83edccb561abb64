"""A mixture of experts: how a token chooses them, and how their outputs add up. This too is the specification.

A token's routes are float32 [2 · chosen]: its experts' numbers, best first, and then their shares. A layer's experts
are one matrix, whose rows are those of one expert after another.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .arithmetic import FIXED_ONE, add, exp, fixed_sum, flush

MAX_EXPERTS = 1024


def route(logits: Tensor, chosen: int, among: int) -> Tensor:
    """Of equal logits, the lower number goes first. The shares are a softmax over the best `among`."""
    best, numbers = logits.sort(dim=-1, descending=True, stable=True)
    fixed = exp(best[..., :among] - best[..., :1]) * FIXED_ONE
    return torch.cat([numbers[..., :chosen].float(), flush(fixed[..., :chosen] / fixed_sum(fixed))], -1)


def mix(y: Tensor, routes: Tensor) -> Tensor:
    """From the chosen experts' outputs [..., chosen · width], added one by one, best first."""
    shares = routes.chunk(2, -1)[1]
    total, *others = flush(y.unflatten(-1, (shares.shape[-1], -1)) * shares.unsqueeze(-1)).unbind(-2)
    for part in others:
        total = add(total, part)
    return total


def by_expert(
    x: Tensor, routes: Tensor, experts: int, shape: tuple[int, int], product: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    """The indexed product [..., chosen · m], from the plain `product` of some inputs with some of the matrix's rows.

    `shape` is the whole matrix's. x is [..., n], or with an input for each choice, [..., chosen · n]. A number that is
    none of the experts' gives zeros, so that a rank can hold only some.
    """
    numbers, m = routes.chunk(2, -1)[0].flatten(), shape[0] // experts
    inputs, y = x.reshape(-1, shape[1]), x.new_zeros(len(numbers), m)
    for expert in numbers[(numbers >= 0) & (numbers < experts)].unique().long().tolist():
        pairs = (numbers == expert).nonzero()[:, 0]
        y[pairs] = product(inputs[pairs // (len(numbers) // len(inputs))], slice(expert * m, (expert + 1) * m))
    return y.view(*x.shape[:-1], routes.shape[-1] // 2 * m)
