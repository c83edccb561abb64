"""The reference against ordinary mathematics. test_backends.py holds everything else equal to the reference."""

import numpy as np
import pytest
import torch
from helpers import assert_same, relative_error
from hypothesis import given
from hypothesis import strategies as st

from samebits.sparse_ops import BadInput, arithmetic, formats, seeded


def largest_block_norm(integers):
    return max(float(block.double().norm(dim=-1).max()) for block in integers.split(256, -1))


@given(st.integers(1, 1100), st.integers(-140, 50), st.floats(0.001, 1), st.booleans())
def test_blocks_stay_below_the_bound(n, exponent, density, flat):
    x = seeded.uniform((16, n), n, density)
    x = (x.sign() * (1 - x.abs() * 2.0**-9) if flat else x) * 2.0**exponent
    integers, scale = arithmetic.quantise(x)
    assert largest_block_norm(integers) < 32767
    assert (scale >= 2.0**-56).all()
    assert ((integers * scale.double() - x).abs() <= 0.502 * scale).all()
    for sparse in (False, True):
        assert largest_block_norm(formats.quantise(x, sparse, bits=8).integers()) < 32767


@given(st.integers(1, 1100), st.floats(0.01, 1), st.booleans(), st.sampled_from([8, 16]), st.data())
def test_stored_blocks_are_held_to_the_bound(n, density, sparse, bits, data):
    x = seeded.uniform((5, n), n, density)
    x[1], x[0, 0] = 0, 1
    matrix = formats.quantise(x, sparse, bits)
    values = matrix.values.view(-1)
    for place in data.draw(st.lists(st.integers(0, len(values) - 1), max_size=3)):
        values[place] = (
            data.draw(st.sampled_from([-1, 1])) * torch.iinfo(values.dtype).max // data.draw(st.integers(1, 3))
        )
    stored = n, {name: matrix.tensors[name] for name in matrix.STORED}
    if largest_block_norm(matrix.integers()) < 2**15:
        assert torch.equal(formats.checked(*stored).integers(), matrix.integers())
    else:
        with pytest.raises(BadInput, match="norm of 2"):
            formats.checked(*stored)


def test_exp():
    x = -torch.arange(0, 41 * 4096) / 4096
    assert (arithmetic.exp(x) / x.double().exp() - 1).abs().max() < 4e-7
    assert arithmetic.exp(torch.tensor([0.0, -41.01, -1e30, -torch.inf])).tolist() == [1, 0, 0, 0]


def test_rotary_far_out():
    positions, frequencies = torch.tensor([0, 1, 4095, 131071]), seeded.uniform((32,), 0).abs()
    angles = (positions[:, None].float() * frequencies).double()
    cos_sin = arithmetic.rotary(positions, frequencies, torch.ones(1))
    assert (cos_sin - torch.cat([angles.cos(), angles.sin()], 1)).abs().max() < 4e-8


def test_norm_and_gate():
    x, other = seeded.uniform((5, 700), 0) * 30, seeded.uniform((700,), 1)
    true = torch.nn.functional.rms_norm(x.double(), [700], other.double(), 1e-5)
    assert relative_error(arithmetic.rms_norm(x, other, torch.tensor([1e-5])), true) < 1e-6
    assert relative_error(arithmetic.gate(x, other), torch.nn.functional.silu(x.double()) * other) < 1e-6


@pytest.mark.parametrize(("keys", "sharpness"), [(300, 0.1), (300, 10), (2**17, 0.1), (2**17, 10)])
def test_attention_keeps_its_tail(keys, sharpness):
    q, k, v = seeded.uniform((4, 32), 0) * sharpness, seeded.uniform((keys, 32), 1), seeded.uniform((keys, 32), 2)
    true = (q.double() @ k.double().T / 32**0.5).softmax(1) @ v.double()
    ours = arithmetic.attend(*map(arithmetic.quantise, (q, k, v)), torch.ones(4, keys, dtype=torch.bool))
    assert relative_error(ours, true) < 4e-4


def test_a_query_that_sees_nothing_gives_plus_zero():
    x = arithmetic.quantise(-seeded.uniform((3, 8), 0).abs())
    assert_same(arithmetic.attend(x, x, x, torch.zeros(3, 3, dtype=torch.bool)), torch.zeros(3, 8))


def test_a_product_from_the_manual_alone():
    """docs/arithmetic.md, followed with NumPy scalars and Python's integers."""
    f = np.float32

    def quantise(x):
        gain = f(2**18) / max(*map(abs, x), f(2**-40))
        total = max(sum(int(np.rint(v * gain)) ** 2 for v in x[i : i + 256]) for i in range(0, len(x), 256))
        scale = np.sqrt(max(f(float(total)), f(2**36))) / gain / f(32757)
        return [int(np.rint(v / scale)) for v in x], scale

    weight, x = seeded.uniform((4, 600), 0), seeded.uniform((1, 600), 1)
    integers, token_scale = quantise(x[0].numpy())
    rows = map(quantise, weight.numpy())
    expected = [
        f(float(sum(a * b for a, b in zip(w, integers, strict=True)))) * scale * token_scale for w, scale in rows
    ]
    (w, scales), (q, scale) = arithmetic.quantise(weight), arithmetic.quantise(x)
    ours = arithmetic.rescale(arithmetic.integer_product(q, w.T), scales[:, 0], scale, None)
    assert_same(ours[0], torch.tensor(expected))
