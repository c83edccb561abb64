"""What may happen while a graph is captured. torch's graphs are stand-ins here; test_models.py uses real ones."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from triton_backend import Triton

from samebits.sparse_ops.backends.gpu import attention
from samebits.sparse_ops.backends.gpu import cuda_graphs as graphs
from samebits.sparse_ops.cache import CachedSequence, KVCache


@pytest.fixture
def cuda(monkeypatch):
    """Notes, for each replay, whether a capture was under way."""
    state = SimpleNamespace(capturing=False, replays=[])

    @contextmanager
    def graph(*_, **options):
        assert not state.capturing
        state.capturing = True
        try:
            yield
        finally:
            state.capturing = False

    def replay():
        state.replays.append(state.capturing)

    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=replay))
    monkeypatch.setattr(torch.cuda, "Stream", lambda **options: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(attention, "launch", lambda *arguments, **options: None)
    return state


def decoding_step(cuda, while_captured=lambda: None):
    """Of a model of its own."""

    def forward(x, *_):
        if cuda.capturing:
            while_captured()
        return x

    own, ones = graphs.Graphs(forward), torch.ones(1, 1, dtype=torch.int64)
    return lambda: own(
        Triton(), torch.ones(1, 1, 4), ones, ones, KVCache([None], 1, 4, "cpu").reserve({CachedSequence(): 1}, (0,))
    )


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_no_garbage_is_collected_in_a_capture(cuda, enabled, fails, request):
    collections = []

    def litter():
        gc.callbacks.append(note := lambda phase, info: collections.append(phase))
        kept = [[] for _ in range(3 * gc.get_threshold()[0])]
        gc.callbacks.remove(note)
        if fails:
            raise MemoryError(len(kept))

    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    with pytest.raises(MemoryError) if fails else nullcontext():
        decoding_step(cuda, litter)()
    assert (collections, gc.isenabled(), len(cuda.replays)) == ([], enabled, not fails)


@pytest.mark.parametrize("has_graph", [True, False])
def test_another_model_waits_for_a_capture(cuda, has_graph):
    other, started, others = decoding_step(cuda), threading.Event(), []
    if has_graph:
        other()

    def intrude():
        others.append(pool.submit(lambda: (started.set(), other())))
        started.wait()
        wait(others, timeout=0.2)  # its chance to get in

    with ThreadPoolExecutor(1) as pool:
        decoding_step(cuda, intrude)()
        others[0].result()
    assert cuda.replays == [False] * (2 + has_graph)
