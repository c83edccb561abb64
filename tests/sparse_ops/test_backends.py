"""Every back end equals the reference, bit for bit, on every operation."""

import pytest
import torch
from helpers import assert_same
from hypothesis import example, given
from hypothesis import strategies as st
from onnx_backend import OnnxOperations
from triton_backend import DEVICE, TritonOperations, needs_gpu

from samebits.sparse_ops import Native, Reference, SciPy, instruction_sets, seeded
from samebits.sparse_ops.cache import KVCache
from samebits.sparse_ops.packed import Packed
from samebits.verify.runners import threads

NATIVE = {isa: Native(isa) for isa in instruction_sets()}
BACKENDS = NATIVE | {"scipy": SciPy(), "onnx": OnnxOperations(), "triton": TritonOperations()}
# Triton's interpreter would take an hour over these, so it has its own cases, in gpu/test_interpreter.py.
every_backend = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[needs_gpu] * (x == "triton")) for x in BACKENDS]
)

sizes = st.sampled_from([0.0, 2.0**-140, 2.0**-70, 2.0**-41, 1e-6, 1.0, 50.0, 2.0**49])
widths = st.one_of(st.integers(1, 70), st.integers(500, 1400))


def agree(name, operation, *arguments):
    expected = getattr(Reference(), operation)(*arguments)
    assert expected.isfinite().all()
    assert_same(getattr(BACKENDS[name], operation)(*arguments), expected)


def activations(tokens, n, size, seed=0):
    x = seeded.uniform((1, tokens, n), seed)
    x[:, 1::5] **= 15
    x[:, 2::5] *= 0  # of both signs
    return x * size


@every_backend
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("sparse", [True, False])
@given(
    m=st.integers(1, 230),
    n=widths,
    tokens=st.one_of(st.integers(1, 40), st.integers(60, 140)),
    density=st.sampled_from([0.0, 0.01, 0.3, 0.6, 1.0]),
    size=sizes,
    biased=st.booleans(),
)
@example(m=199, n=1025, tokens=290, density=0.3, size=1.0, biased=True)
@example(m=401, n=1025, tokens=1, density=0.3, size=1.0, biased=False)
def test_linear(name, bits, sparse, m, n, tokens, density, size, biased):
    weight = seeded.uniform((m, n), 1, density)
    weight[1::7] = 0
    bias = seeded.uniform((m,), 2) if biased else None
    agree(name, "linear", activations(tokens, n, size), Packed.quantise(weight, sparse, bits), bias)


@every_backend
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("tokens", [2, 34])
@pytest.mark.parametrize("every", [1, 256])
def test_the_worst_case_of_the_overflow_bound(name, sparse, tokens, every):
    """The widest row, parallel to its input, with each block's norm spread out or all in one column."""
    row = (torch.arange(2**17) % every == 0).float()
    matrix = Packed.quantise(torch.stack([row, -row]), sparse)
    assert int((matrix.integers()[0].long() ** 2).sum()) > 0.999 * 2**39
    agree(name, "linear", torch.stack([row, -row] * (tokens // 2))[None], matrix, None)


@every_backend
@given(n=widths, tokens=st.integers(1, 7), size=sizes, other_size=sizes)
def test_elementwise(name, n, tokens, size, other_size):
    x, other = activations(tokens, n, size), activations(tokens, n, other_size, seed=1)
    agree(name, "add", x, other)
    agree(name, "add", x, -x)
    agree(name, "gate", x, other)
    agree(name, "rms_norm", x, other[0, 0], torch.tensor([1e-6]))


@every_backend
@given(half=st.integers(1, 128), heads=st.integers(1, 3), size=sizes)
def test_rotation(name, half, heads, size):
    positions = torch.cat([torch.arange(2)[None], seeded.integers((1, 5), 2**20, half)], 1)
    arguments = positions, seeded.uniform((half,), 0).abs() ** 8, torch.tensor([1.1])
    agree(name, "rotary", *arguments)
    agree(name, "rotate", activations(7, 2 * half * heads, size), Reference.rotary(*arguments))


@every_backend
@pytest.mark.parametrize("bits", [16, 8])
def test_embed(name, bits):
    agree(
        name, "embed", seeded.integers((2, 9), 11, 0), Packed.quantise(seeded.uniform((11, 531), 1, 0.9), False, bits)
    )


@every_backend
@given(
    dim=st.sampled_from([2, 6, 16, 52, 64, 128, 256]),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 5),
    queries=st.integers(1, 40),
    past=st.sampled_from([0, 1, 31, 32, 300]),
    size=sizes,
    value_size=sizes,
    real=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_attend(name, dim, kv_heads, group, queries, past, size, value_size, real):
    keys, width = past + queries, kv_heads * dim
    q, k = seeded.uniform((2, queries, width * group), 0) * size, seeded.uniform((2, keys, width), 1) * size
    v = activations(2 * keys, width, value_size).view(2, keys, width)
    agree(name, "attend", q, k, v, (seeded.uniform((2, keys), 2, real) != 0).long(), dim)


@every_backend
@pytest.mark.parametrize("keys", [1, 21840, 21843, 65514])
def test_the_worst_case_of_attention(name, keys):
    """Equal probabilities whose low digits are near their extremes, on values that are all one full int16."""
    v = torch.tensor([1.0, 0.0]).expand(1, keys, 2)
    agree(name, "attend", torch.zeros(1, 1, 2), v, v, torch.ones(1, keys, dtype=torch.int64), 2)


@pytest.mark.parametrize("name", [*NATIVE, "triton"])
def test_a_cache_passes_between_back_ends(name):
    q, k, v = (seeded.uniform((2, 150, width), width + seed) for seed, width in enumerate((40, 20, 20)))
    mask, device = torch.ones(2, 150, dtype=torch.int64), DEVICE if name == "triton" else "cpu"
    cache, parts = KVCache(2, 2, 10, device), []
    for turn, length in enumerate((33, 1, 1, 70, 44, 1)):
        cache.reserve(2, length)
        new, backend = slice(cache.length, cache.length + length), (BACKENDS[name], Reference())[turn % 2]
        operands = (x.to(device) for x in (q[:, new], k[:, new], v[:, new], mask[:, : new.stop]))
        parts.append(backend.attend_cached(*operands, cache, 1).cpu())
        cache.length += length
    assert_same(torch.cat(parts, 1), Reference().attend(q, k, v, mask, 10))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_any_number_of_threads(count, tokens):
    with threads(count):
        matrix = Packed.quantise(seeded.uniform((1500, 700), 0, 0.4), sparse=True)
        agree(instruction_sets()[0], "linear", activations(tokens, 700, 1.0), matrix, None)


@pytest.mark.parametrize("backend", [Reference(), *NATIVE.values()])
def test_flushing_subnormals_changes_nothing(backend):
    x = seeded.uniform((40, 600), 0) * 2.0 ** -torch.arange(0, 160, 4)[:, None].double()
    x, matrix = x.float(), Packed.quantise(x.float(), sparse=True)

    def results():
        y = backend.linear(x, matrix, None)
        return torch.cat([y, backend.gate(y, y), backend.add(y, y.T), backend.rms_norm(y, y[0], torch.tensor([1e-5]))])

    with threads(1):
        expected = results()
        assert torch.set_flush_denormal(True)
        try:
            flushed = results()
        finally:
            torch.set_flush_denormal(False)
    assert_same(flushed, expected)


@pytest.mark.parametrize("name", [*NATIVE, "triton"])
@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_is_not_hidden(name, tokens, bad):
    x = seeded.uniform((1, tokens, 64), 0)
    x[0, 3, 17] = bad
    y = BACKENDS[name].linear(x, Packed.quantise(seeded.uniform((9, 64), 1, 0.5), sparse=True), None)
    assert y.isfinite().all(2)[0].tolist() == [token != 3 for token in range(tokens)]
    assert not BACKENDS[name].attend(x, x, x, torch.ones(1, tokens), 64)[0, 3:].isfinite().any()
