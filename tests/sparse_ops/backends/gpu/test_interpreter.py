"""The Triton kernels at their edges, in few enough programs for the interpreter. With a GPU they run there."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, tiny
from triton_backend import DEVICE, Triton, TritonOperations

from samebits.convert.synthetic import MIXTURE, seeded_codes, seeded_grouped, seeded_model
from samebits.sparse_ops import BadInput, Reference, formats, seeded, use_backend
from samebits.sparse_ops.backends.gpu import attention, tiles
from samebits.sparse_ops.backends.gpu import cuda_graphs as graphs
from samebits.sparse_ops.batch import Batch

SLIDING_MIXTURE = MIXTURE | {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "sliding_window": 32}


def agree(operation, *arguments):
    assert_same(getattr(TritonOperations(), operation)(*arguments), getattr(Reference(), operation)(*arguments))


def uneven(m, n):
    """Rows from empty to full, and one with only its two ends."""
    weight = seeded.uniform((m, n), 1) * (seeded.uniform((m, n), 2).abs() < torch.linspace(0, 1, m)[:, None] ** 3)
    weight[1] = 0
    weight[1, [0, -1]] = 1
    return weight


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    ("m", "n", "tokens"), [(3, 1, 1), (70, 1024, 2), (9, 4200, 1), (5, 16400, 1), (9, 4200, 9), (70, 130, 33)]
)
def test_uneven_rows(sparse, m, n, tokens):
    agree(
        "linear", seeded.uniform((tokens, n), 0) ** 3, formats.quantise(uneven(m, n), sparse), seeded.uniform((m,), 3)
    )


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_matrix_of_zeros(tokens):
    agree("linear", seeded.uniform((tokens, 40), 0), formats.quantise(torch.zeros(3, 40), sparse=True), None)


@pytest.mark.parametrize(("sparse", "tokens"), [(True, 1), (False, 1), (False, 9)])
def test_the_largest_digits_and_sums(sparse, tokens):
    """One full int16 a block, parallel to the input."""
    row = (torch.arange(1024) % 256 % 255 == 0).float() * (torch.arange(1024) % 512 // 255 == 1)
    weight = torch.stack([row, -row, torch.ones(1024), torch.eye(1024)[0]])
    agree("linear", weight.repeat(3, 1)[:tokens], formats.quantise(weight, sparse), None)


@pytest.mark.parametrize(
    ("bits", "m", "n", "tokens"), [(2, 3, 1, 1), (3, 20, 2100, 2), (6, 70, 130, 130), (8, 9, 4200, 1)]
)
def test_the_byte_rule(bits, m, n, tokens):
    agree("linear", seeded.uniform((tokens, n), 0) ** 3, matrix := seeded_codes(m, n, bits, "c"), matrix.scales)
    agree("embed", seeded.integers((1, 2), m, 0), matrix)


@pytest.mark.parametrize(
    ("kind", "m", "n", "tokens"), [("4 32", 3, 1, 1), ("5 32 offsets", 9, 2100, 2), ("6 16 blocks", 70, 130, 33)]
)
def test_grouped_codes(kind, m, n, tokens):
    agree("linear", seeded.uniform((tokens, n), 0) ** 3, matrix := seeded_grouped(m, n, kind, "c"), matrix.scales)
    agree("embed", seeded.integers((1, 2), m, 0), matrix)


def test_rows_are_expanded_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(tiles, "EXPANDED", 128 * 128)
    agree("linear", seeded.uniform((9, 100), 0), formats.quantise(uneven(150, 100), True), seeded.uniform((150,), 3))


@pytest.mark.parametrize(("dim", "group", "queries", "keys"), [(2, 1, 1, 1), (6, 3, 2, 300), (256, 2, 9, 9)])
def test_attention(dim, group, queries, keys):
    q, k, v = (
        seeded.uniform((1, *shape), seed) * 5 for seed, shape in enumerate([(queries, dim * group), *[(keys, dim)] * 2])
    )
    agree("attend", q, k, v, Batch(None, (torch.arange(keys) % 7 != 0).long()[None]), 0, dim)


def test_queries_attend_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "SCORES", 2 * 2 * 11 * 4)
    q, k, v = (seeded.uniform((2, 11, 16), seed) * 3 for seed in range(3))
    agree("attend", q[:, 2:], k, v, Batch(None, torch.ones(2, 11, dtype=torch.bool)), 0, 8)


def test_wide_and_tiny_vectors():
    x = seeded.uniform((2, 9000), 0) * torch.tensor([[1.0], [2.0**-130]])
    agree("rms_norm", x, x[0], torch.tensor([1e-6]))
    agree("gate", x * 60, x.flip(0))


@pytest.mark.skipif(DEVICE == "cuda", reason="test_models.py replays real graphs")
@pytest.mark.parametrize(("settings", "length"), [(tiny(num_hidden_layers=1), 67), (SLIDING_MIXTURE, 99)])
def test_a_graph_is_fed_all_that_changes(monkeypatch, settings, length):
    """The stand-in reruns the captured step on the graph's own buffers, while the cache grows, moves and slides."""
    captured = []

    def capture(graph, forward):
        def replay():
            with use_backend(graph.backend):
                graph.logits = forward(graph.x, graph.batch)

        captured.append(graph.mask.shape[1])
        graph.graph = SimpleNamespace(replay=replay)

    monkeypatch.setattr(graphs._Graph, "capture", capture)
    monkeypatch.setattr(graphs, "FEWEST_KEYS", length - 1)
    monkeypatch.setattr(Triton, "replays_graphs", True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    model, ids = seeded_model(settings, 0.5), seeded.integers((1, length), 64, 0)
    mask, cache = (torch.arange(length) > 2).long()[None], model.new_cache()
    expected = model(ids, attention_mask=mask).logits
    model(ids[:, :-4], attention_mask=mask, past_key_values=cache)
    with use_backend(Triton()):
        for place in range(length - 4, length):
            logits = model(ids[:, place : place + 1], attention_mask=mask, past_key_values=cache).logits
            assert_same(logits[:, 0], expected[:, place])
    assert captured == [length - 1, 4 * (length - 1)]


def test_operands_that_do_not_fit_reach_no_kernel():
    x, matrix = torch.ones(1, 2, 8, device=DEVICE), formats.quantise(torch.ones(3, 9), sparse=False).to(DEVICE)
    calls = [("add", x, x[0]), ("gate", x, x.mT), ("linear", x, matrix, None), ("rotate", x, x[..., :6])]
    for operation, *arguments in [
        *calls,
        ("rms_norm", x, x[0, 0, :7], x[0, 0, :1]),
        ("attend", x, x, x, Batch(None, x[0]), 0, 4),
    ]:
        with pytest.raises(BadInput, match=f"{operation} cannot take the shapes"):
            getattr(Triton(), operation)(*arguments)


def test_selftest_includes_the_interpreter():
    command = [sys.executable, "-m", "samebits.scripts.main", "selftest"]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)
    assert "Triton's interpreter" in output
    assert "OK: all" in output
