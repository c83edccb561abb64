"""Which version of the general arithmetic a thread computes in: the newest, unless it is replaying an old receipt."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

from . import arithmetic, first_arithmetic

_chosen: ContextVar[ModuleType] = ContextVar("samebits_general_arithmetic", default=arithmetic)
rules = _chosen.get  # the module that specifies its sums and products


@contextmanager
def general_version(version: int | None) -> Iterator[None]:
    token = _chosen.set({x.VERSION: x for x in (first_arithmetic, arithmetic)}[version or arithmetic.VERSION])
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or a GPU's backward pass would be another thread's
            yield
    finally:
        _chosen.reset(token)
