"""Captures a CUDA graph with the garbage collector, and the other threads' graphs, kept out."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Held to capture or replay any model's graph. torch allows one capture at a time, and in 2.11 a replay fails while
# another thread captures: every graph moves the device's random generator, even if it draws nothing.
graph_lock = threading.RLock()


@contextmanager
def _without_collections() -> Iterator[None]:
    """A collection may destroy an old graph or unload a kernel, and either call spoils its thread's capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream | None = None) -> Iterator[None]:
    """`torch.cuda.graph`, during which other threads may still allocate, copy and launch."""
    with (
        graph_lock,
        _without_collections(),
        torch.cuda.stream(stream),  # after a failed capture, torch would leave the thread on it
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        yield
