"""Finds the largest entries without sorting, which is where factorising would spend its time."""

import numpy as np
import torch
from torch import Tensor


def nth_smallest(x: Tensor, n: int) -> Tensor:
    """What `kthvalue` gives for a vector. On a GPU that runs as one block of threads, where `topk` uses them all,
    and holds less than `sort` does."""
    return x.topk(n, largest=False, sorted=False).values.max()


def largest(x: Tensor, count: int) -> Tensor:
    """1 at the `count` largest magnitudes and 0 elsewhere; fewer where they tie. It selects rather than sorts."""
    sizes, dropped = x.abs(), x.numel() - count
    if dropped <= 0:
        return torch.ones_like(x)
    if x.is_cpu:
        return sizes.gt_(float(np.partition(sizes.numpy().ravel("K"), dropped - 1)[dropped - 1]))
    return sizes.gt_(nth_smallest(sizes.flatten(), dropped))
