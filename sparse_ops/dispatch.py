"""The operations that a model is written in, and a thread's choice of who carries them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor

from .batch import Batch, Value
from .formats import Packed


class Backend(Protocol):
    """arithmetic.py defines each result. Activations are [..., width]; in attention, [batch, tokens, heads * dim]."""

    def embed(self, ids: Value, matrix: Packed) -> Value: ...
    def linear(self, x: Value, matrix: Packed, bias: Tensor | None) -> Value: ...
    def rms_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def head_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def rotary(self, positions: Value, frequencies: Tensor, amplitude: Tensor) -> Value: ...
    def rotate(self, x: Value, cos_sin: Value) -> Value: ...
    def gate(self, x: Value, up: Value) -> Value: ...
    def add(self, a: Value, b: Value) -> Value: ...
    def attend(self, q: Value, k: Value, v: Value, batch: Batch, layer: int, head_dim: int) -> Value: ...


chosen_backend: ContextVar[Backend | None] = ContextVar("samebits_backend", default=None)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Runs this thread's samebits modules on `backend`."""
    token = chosen_backend.set(backend)
    try:
        yield
    finally:
        chosen_backend.reset(token)
