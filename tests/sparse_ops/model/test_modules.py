import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from helpers import assert_same, relative_error

from samebits.sparse_ops import BadInput, DoubleSparseLegacy, Reference, SparsifiedLinear, seeded, use_backend
from samebits.sparse_ops.formats import huge_pages
from samebits.verify import get_hash

M, N, K = 90, 700, 530
LEGACY = DoubleSparseLegacy(m=M, n=N, k=K, a=seeded.uniform((M, K), 0, 0.3), b=seeded.uniform((K, N), 1, 0.2))
X = seeded.uniform((2, 3, N), 2)


@pytest.fixture
def layer():
    return SparsifiedLinear.from_legacy(LEGACY, "cpu")


@pytest.mark.parametrize(("bits", "error"), [(16, 3e-4), (8, 1e-2)])
def test_it_computes_the_product(bits, error):
    bias, weight = seeded.uniform((M,), 3), LEGACY.a.double() @ LEGACY.b.double()
    layer = SparsifiedLinear.from_legacy(LEGACY, "cpu", bias, bits)
    assert relative_error(layer(X), X.double() @ weight.T + bias) < error
    assert relative_error(layer.to_dense(), weight) < error


def test_its_views(layer):
    assert (layer.m, layer.n, layer.k) == (M, N, K)
    assert layer.density == pytest.approx((0.3 * M * K + 0.2 * K * N) / (M * N), rel=0.02)
    assert layer.a.to_csr().layout == torch.sparse_csr
    assert layer.a.to_csr().values().numel() == layer.a.stored
    assert_same(layer.b.to_csr().to_dense(), layer.b.to_dense())


def test_any_leading_shape_and_type(layer):
    y = layer(X)
    assert_same(layer(X[1, 2]), y[1, 2])
    assert_same(layer(X.transpose(0, 1)[None]), y.transpose(0, 1)[None])
    assert_same(layer(X.double().requires_grad_()), y)
    assert_same(layer(X.bfloat16()), layer(X.bfloat16().float()))
    assert layer(X[:, :0]).shape == (2, 0, M)
    with pytest.raises(BadInput, match=r"\[\.\.\., 700\]"):
        layer(X[..., 1:])


def test_inner_order_and_dead_indices_do_not_count():
    a, b = LEGACY.a.clone(), LEGACY.b.clone()
    a[:, 3], b[9], b[20] = 0, 0, b[21]
    order = seeded.uniform((K,), 5).argsort()
    one, other = (SparsifiedLinear.from_legacy(replace(LEGACY, a=a[:, i], b=b[i])) for i in (slice(None), order))
    assert one.k == K - 2
    assert get_hash(one) == get_hash(other)


def test_unbalanced_factors_lose_nothing(layer):
    scale = 2.0 ** (seeded.integers((K,), 30, 0) - 15)
    unbalanced = SparsifiedLinear.from_legacy(replace(LEGACY, a=LEGACY.a * scale, b=LEGACY.b / scale[:, None]))
    assert relative_error(unbalanced(X), layer(X)) < 4e-4


def test_all_zero_factors():
    assert_same(SparsifiedLinear.from_legacy(replace(LEGACY, a=LEGACY.a * 0))(X), torch.zeros(2, 3, M))


@pytest.mark.parametrize("form", ["to_sparse_csr", "to_sparse_csc", "to_sparse_coo", "double"])
def test_factor_layouts(layer, form):
    other = replace(LEGACY, a=getattr(LEGACY.a, form)(), b=getattr(LEGACY.b, form)())
    assert get_hash(SparsifiedLinear.from_legacy(other)) == get_hash(layer)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.half(),
        lambda x: x.to(torch.bfloat16),
        lambda x: x.share_memory(),
    ],
)
def test_copies_and_casts_keep_the_bits(layer, change):
    expected, digest = layer(X), get_hash(layer)
    changed = change(layer)
    assert_same(changed(X), expected)
    assert get_hash(changed) == digest


def test_a_state_dict_brings_its_own_pattern(layer):
    other = SparsifiedLinear.from_legacy(replace(LEGACY, a=LEGACY.a.flip(0)))
    layer.load_state_dict(other.state_dict())
    assert_same(layer(X), other(X))


def test_several_python_threads(layer):
    inputs = [seeded.uniform((tokens, N), tokens) for tokens in range(1, 60, 3)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, inputs))
    with use_backend(Reference()):
        assert get_hash(results) == get_hash([layer(x) for x in inputs])


def test_compile(layer):
    assert_same(torch.compile(lambda x: layer(x * 2), fullgraph=True)(X), layer(X * 2))


def test_weights_in_shared_huge_pages_are_their_own_and_are_freed():
    like = torch.zeros(1, dtype=torch.int16)
    with ThreadPoolExecutor(1) as fresh:  # a thread has blocks of its own
        first, second = fresh.map(lambda count: huge_pages.zeros(count, like), (40001, 50000))
        block = fresh.submit(lambda: huge_pages._blocks.block).result()
    first.fill_(1)
    assert (second.any(), second.data_ptr() - first.data_ptr(), second.untyped_storage().nbytes()) == (
        False,
        80064,
        10**5,
    )
    del first
    assert block() is not None
    del second
    assert block() is None
