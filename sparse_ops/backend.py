"""The operations that a model is written in, and the choice of who carries them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from .devices import find_device, gpu_problem
from .errors import BadInput
from .packed import Packed

Value = Any  # a float32 tensor, or a back end's name for one while it records or exports


class Backend(Protocol):
    """arithmetic.py defines each result. Activations are [..., width]; in attention, [batch, tokens, heads * dim]."""

    def embed(self, ids: Value, matrix: Packed) -> Value: ...
    def linear(self, x: Value, matrix: Packed, bias: Tensor | None) -> Value: ...
    def rms_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def head_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def rotary(self, positions: Value, frequencies: Tensor, amplitude: Tensor) -> Value: ...
    def rotate(self, x: Value, waves: Value) -> Value: ...
    def gate(self, x: Value, up: Value) -> Value: ...
    def add(self, a: Value, b: Value) -> Value: ...

    def attend(self, q: Value, k: Value, v: Value, mask: Value, head_dim: int) -> Value:
        """Causal: the queries are the last tokens of k and v. `mask` [batch, keys] is zero at padding."""

    def attend_cached(self, q: Value, k: Value, v: Value, mask: Value, cache: Any, layer: int) -> Value:
        """The same after adding k and v to the back end's kind of cache."""


_chosen: ContextVar[Backend | None] = ContextVar("samebits_backend", default=None)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Runs this thread's samebits modules on `backend`."""
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)


def ops(x: Value) -> Backend:
    """The back end for an operation on `x`: the chosen one, or else the fastest."""
    if torch.compiler.is_compiling():
        from .opaque import OPAQUE

        return OPAQUE
    if chosen := _chosen.get():
        return chosen
    if x.is_cpu:
        return _default_native()
    return gpu_backend(x.device)


@cache
def gpu_backend(device: torch.device) -> Backend:
    if problem := gpu_problem(find_device(device)):
        raise BadInput(f"{device}: {problem}; `with use_backend(Reference()):` runs there, slowly")
    from .gpu.eager import Triton

    return Triton()


@cache
def _default_native() -> Backend:
    from .native import default

    return default()
