"""The products that fitting spends its time in."""

import torch
from torch import Tensor

STRIP = 1024  # rows


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of two matrices. As a 1×1 convolution it runs on oneDNN, where `matmul` would run on MKL,
    which leaves the wide vectors of AMD's processors unused."""
    if not x.is_cpu:
        return x @ weight.T
    image = x.contiguous()[None, None].permute(0, 3, 1, 2)
    return torch.conv2d(image, weight.contiguous()[:, :, None, None]).permute(0, 2, 3, 1)[0, 0]


def add_gram(total: Tensor, x: Tensor) -> None:
    """Adds `x @ x.T`. It multiplies out only one triangle."""
    for first in range(0, len(x), STRIP):
        strip = product(x[: first + STRIP], x[first : first + STRIP])
        total[: first + STRIP, first : first + STRIP] += strip
        total[first : first + STRIP, :first] += strip[:first].T
