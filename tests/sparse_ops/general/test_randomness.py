import random

import pytest
import torch
from helpers import assert_same
from scipy import stats

from samebits.sparse_ops import BadInput, set_determinism, stable_randn
from samebits.sparse_ops.general.randomness import CHUNK, dropout


def test_it_is_standard_normal():
    x = stable_randn((CHUNK + 1000,), 7).double()
    assert stats.kstest(x, "norm").pvalue > 0.01
    assert abs(stats.pearsonr(x[1:] ** 2, x[:-1] ** 2)[0]) < 0.01
    assert abs(stats.pearsonr(x[:1000], x[CHUNK:])[0]) < 0.1


def test_an_element_depends_on_the_seed_and_its_place():
    assert_same(stable_randn((3, 5), 1).flatten(), stable_randn(100, 1)[:15])
    assert not torch.equal(stable_randn(9, 1), stable_randn(9, 2))
    assert (stable_randn((), 0).shape, stable_randn((0, 2), 0).shape) == ((), (0, 2))


def test_set_determinism_restarts_every_stream():
    def draws(seed):
        set_determinism(seed)
        first, second, kept = stable_randn(4).tolist(), stable_randn(4).tolist(), dropout(torch.ones(64)).tolist()
        return first, second, kept, random.random(), torch.rand(1).item()

    assert draws(3) == draws(3)
    assert draws(3)[0] != draws(3)[1]
    assert all(a != b for a, b in zip(draws(3), draws(4), strict=True))


def test_dropout():
    x = torch.ones(100000, requires_grad=True)
    y = dropout(x, 0.2, seed=0)
    y.backward(x.detach())
    assert y.unique().tolist() == [0, 1.25]
    assert float(y.detach().mean()) == pytest.approx(1, abs=0.005)
    assert_same(x.grad, y.detach())
    assert dropout(x, 0.2, training=False) is x


@pytest.mark.parametrize(
    "call", [lambda: stable_randn((-1, -1), 0), lambda: set_determinism("x"), lambda: dropout(torch.ones(1), 1)]
)
def test_bad_arguments(call):
    with pytest.raises(BadInput):
        call()
