"""The operations that a model is written in, and a thread's choice of who carries them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor

from .arithmetic import PLAIN, Scoring
from .batch import Batch, Value
from .formats import Packed


class Backend(Protocol):
    """arithmetic.py and routing.py define each result.

    Activations are [..., width]; in attention, [batch, tokens, heads * dim].
    """

    def embed(self, ids: Value, matrix: Packed) -> Value: ...
    def linear(self, x: Value, matrix: Packed, bias: Tensor | None) -> Value: ...
    def rms_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def head_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value: ...
    def rotary(self, positions: Value, frequencies: Tensor, amplitude: Tensor) -> Value: ...
    def rotate(self, x: Value, cos_sin: Value, head_dim: int | None = None) -> Value: ...
    def gate(self, x: Value, up: Value, curve: Tensor | None = None) -> Value: ...
    def add(self, a: Value, b: Value) -> Value: ...
    def scale(self, x: Value, factor: Tensor) -> Value: ...
    def cap(self, x: Value, limit: Tensor) -> Value: ...
    def columns(self, x: Value, first: int, count: int) -> Value: ...
    def attend(
        self, q: Value, k: Value, v: Value, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Value: ...
    def route(self, logits: Value, chosen: int, among: int) -> Value: ...
    def indexed(self, x: Value, routes: Value, matrix: Packed, bias: Tensor | None, experts: int) -> Value: ...
    def mix(self, y: Value, routes: Value) -> Value: ...


chosen_backend: ContextVar[Backend | None] = ContextVar("samebits_backend", default=None)


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Runs this thread's samebits modules on `backend`."""
    token = chosen_backend.set(backend)
    try:
        yield
    finally:
        chosen_backend.reset(token)
