"""AdamW, LAMB and gradient clipping in the general arithmetic. They fit an ordinary torch loop."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..errors import BadInput
from . import kernels
from .formulas import Term


def norm(tensors: Iterable[Tensor]) -> float:
    """Of all their elements together. `fsum` is correctly rounded, so their order does not matter."""
    squares = [kernels.total(x.detach().reshape(1, -1, 1), squared=True) for x in tensors]
    return math.sqrt(math.fsum(map(float, squares)))


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """As torch's. It returns the norm before clipping, and leaves the gradients alone if that is not finite."""
    if not max_norm > 0:
        raise BadInput(f"the largest gradient norm is {max_norm}; it must be above 0")
    gradients = [x.grad for x in ([parameters] if isinstance(parameters, Tensor) else parameters) if x.grad is not None]
    if math.isfinite(found := norm(gradients)) and (factor := max_norm / (found + 1e-6)) < 1:
        for gradient in gradients:
            gradient.mul_(factor)
    return found


def _power(base: float, exponent: int) -> float:
    """By squaring: Python's `**` is the C library's, which differs between machines."""
    result = 1.0
    for bit in bin(exponent)[2:]:
        result = result * result * (base if bit == "1" else 1.0)
    return result


def _direction(
    x: Term, g: Term, m: Term, v: Term, beta1: Term, beta2: Term, gain1: Term, gain2: Term, eps: Term, decay: Term
) -> tuple[Term, Term, Term]:
    m, v = m * beta1 + g * (1 - beta1), v * beta2 + g * g * (1 - beta2)
    return m * gain1 / ((v * gain2).root() + eps) + x * decay, m, v


class AdamW(torch.optim.Optimizer):
    """As torch's, with its defaults and its names for the state. Parameters must be float32."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not (0 <= lr < math.inf and eps > 0 and weight_decay >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise BadInput("lr and weight_decay must be 0 or more, eps above 0, and each beta at least 0 and below 1")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _trust(self, x: Tensor, direction: Tensor) -> float:
        return 1.0

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        kernels.check_subnormals()
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for x in (x for x in group["params"] if x.grad is not None):
                state = self.state[x] or {"step": 0, "exp_avg": x.new_zeros(()), "exp_avg_sq": x.new_zeros(())}
                count, moments = int(state["step"]) + 1, (state["exp_avg"], state["exp_avg_sq"])
                gains = (1 / (1 - _power(beta, count)) for beta in group["betas"])
                settings = *group["betas"], *gains, group["eps"], group["weight_decay"]
                direction, m, v = kernels.evaluate(_direction, x, x.grad, *moments, *map(float, settings))
                x.sub_(direction.mul_(float(group["lr"]) * self._trust(x, direction)))
                self.state[x] = {"step": count, "exp_avg": m, "exp_avg_sq": v}
        return loss


class LAMB(AdamW):
    """AdamW whose step for each tensor is `lr` times that tensor's own norm (You et al., 2019)."""

    def _trust(self, x: Tensor, direction: Tensor) -> float:
        size, length = norm([x]), norm([direction])
        return size / length if size and length else 1.0
