"""The native kernels against their specification, and the specification against float64."""

import math

import pytest
import torch
from helpers import assert_same, relative_error
from hypothesis import given
from hypothesis import strategies as st

from samebits.sparse_ops import BadInput, Native, Reference, instruction_sets, seeded, stable_randn, use_backend
from samebits.sparse_ops.general import arithmetic, functions, kernels, layers
from samebits.sparse_ops.general import operations as exact
from samebits.verify.runners import threads

FUNCTIONS = {
    f: getattr(torch, f.__name__, None) or getattr(torch.nn.functional, f.__name__, None) for f in functions.SLOPES
}
FUNCTIONS[functions.cube] = lambda x: x**3
FUNCTIONS[functions.softplus] = lambda x: torch.logaddexp(x, torch.zeros(()))
FUNCTIONS[functions.gelu_tanh] = lambda x: torch.nn.functional.gelu(x, approximate="tanh")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.5, -0.5, math.inf, -math.inf, math.nan, 1e-45, 3e38, -3e38]


def wild(shape, seed):
    """Sizes from 2^-20 to 2^20, with zeros."""
    return seeded.uniform(shape, seed, 0.9) * (2.0 ** (seeded.integers(shape, 41, f"{seed}e") - 20))


def everywhere(function, *arguments):
    """The reference's result, once every instruction set has given its bytes."""
    with use_backend(Reference()):
        expected = function(*arguments)
    for isa, count in [*((isa, 1) for isa in instruction_sets()), (None, 3)]:
        with use_backend(Native(isa)), threads(count):
            found = function(*arguments)
        assert torch.equal(found.isnan(), expected.isnan())
        assert_same(*(torch.where(x.isnan(), 0, x) for x in (found, expected)))
    return expected


def laid_out(x, layout):
    return [x, x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2]][layout]


@given(st.integers(1, 40), st.integers(1, 900), st.integers(1, 170), st.integers(0, 2), st.integers(0, 2))
def test_products(rows, length, columns, left, right):
    a, b = laid_out(wild((2, rows, length), "a"), left), laid_out(wild((length, columns), "b"), right)
    y = everywhere(kernels.product, a, b)
    assert relative_error(y, a.double() @ b.double()) < 1e-6 or not y.any()
    assert_same(kernels.product(a[1, -1:], b[:, :1]), y[1, -1:, :1])


def test_a_product_of_several_row_blocks():
    a, b = stable_randn((1100, 400), 0), stable_randn((400, 50), 1)
    assert relative_error(everywhere(kernels.product, a, b), a.double() @ b.double()) < 3e-7


def by_definition(terms):
    """Over the last axis of float64."""
    sums = torch.tensor([math.fsum(row) for row in terms.reshape(-1, terms.shape[-1]).tolist()], dtype=torch.float64)
    return sums.float().view(terms.shape[:-1]) + 0.0


def hard(kind, shape, seed):
    x, signs = stable_randn(shape, seed), seeded.integers(shape, 3, seed) - 1.0
    if kind == "cancelling":  # but for what is far below the last bit of float64
        return torch.cat([x, x * 2.0**-70 * (seed == "a"), x if seed == "b" else -x], -1)
    if kind == "near ties":  # of float32, which a term of 2^-50 settles and one of 2^-80 does not
        return signs * torch.tensor([1, 2.0**-24, 2.0**-50, 2.0**-80])[seeded.integers(shape, 4, 0) * (seed == "a")]
    any_size = x * 2.0 ** (seeded.integers(shape, 270, seed) - 148)
    tiny = x * 2.0**-75
    return {"normal": x, "ties": (x * 2**11).round(), "signs": signs, "any size": any_size, "subnormal": tiny}[kind]


HARD = ["normal", "ties", "signs", "any size", "subnormal", "cancelling", "near ties"]


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 5), (3, 70), (9, 7), (20, 200), (5, 1100)])
def test_a_product_is_its_exact_sum_rounded(kind, rows, length):
    a, b = hard(kind, (rows, length), "a"), hard(kind, (37, length), "b")
    expected = by_definition(a.double()[:, None] * b.double())
    for layout in range(3):
        assert_same(everywhere(kernels.product, a, laid_out(b.T, layout)), expected)
    assert_same(everywhere(kernels.product, b, a[:1].T), expected[:1].T.contiguous())


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("length", [2, 9, 150])
def test_so_is_every_other_sum(kind, length):
    x = hard(kind, (21, length), "a")
    for squared in (False, True):
        expected = by_definition(x.double() ** (1 + squared))
        assert_same(everywhere(kernels.total, x[..., None], squared)[:, 0], expected)
        assert_same(everywhere(kernels.total, x.T[None], squared)[0], expected)
    count = x.shape[1]
    assert_same(exact.running_total(x, 1), by_definition(x.double()[:, None] * torch.ones(count, count).tril()))
    targets = torch.arange(count) % 2 * 2
    chosen = targets == torch.arange(4)[:, None, None]
    assert_same(exact.scatter(x.T, targets, 4), by_definition(x.double() * chosen))


def test_every_result_of_a_large_product():
    """About one in a thousand is too near a tie for its estimate."""
    a, b = stable_randn((150, 3000), 0) + 1, stable_randn((3000, 200), 1).abs()
    b[1::2] *= -1
    assert_same(everywhere(kernels.product, a, b)[:40], by_definition(a.double()[:40, None] * b.double().T))


@pytest.mark.parametrize("value", [1.0, 1.9999999, 1e-20])
def test_the_widest_product(value):
    x = torch.full((1, arithmetic.MAX_WIDTH), value)
    assert_same(kernels.product(x, x.T), (x[:, :1].double() ** 2 * arithmetic.MAX_WIDTH).float())


@given(st.integers(1, 12), st.integers(1, 60), st.integers(1, 300))
def test_terms_of_weight_zero_change_no_bit(rows, length, more):
    a, b = wild((rows, length), "a"), wild((length, 19), "b")
    order = seeded.integers((length + more,), 2**40, 0).argsort()
    wider = torch.cat([a, torch.zeros(rows, more)], 1)[:, order]
    longer = torch.cat([b, wild((more, 19), "c") * 2.0**60])[order]
    assert_same(everywhere(kernels.product, wider, longer), kernels.product(a, b))
    assert_same(kernels.product(longer.T, wider.T), kernels.product(b.T, a.T))
    assert_same(exact.total(wider, [1]), exact.total(a, [1]))
    hidden = torch.cat([a, torch.full((rows, more), -1e9)], 1)
    for function in (layers.softmax, layers.log_softmax):
        assert_same(function(hidden)[:, :length], function(a))


def test_batches_of_any_layout():
    a, b = wild((3, 6, 2, 4, 30), "a").permute(2, 0, 3, 1, 4), wild((3, 1, 30, 7), "b")
    for x in (a, a[0], a[..., :1, :]):
        assert_same(everywhere(kernels.product, x, b), by_definition(x.double()[..., None, :] * b.mT[:, :, None]))


def test_order_changes_no_bit():
    a, b = wild((5, 3000), "a"), wild((3000, 7), "b")
    order = seeded.integers((3000,), 2**40, 0).argsort()
    assert not torch.equal(a @ b, a[:, order] @ b[order])
    assert_same(kernels.product(a, b), kernels.product(a[:, order], b[order]))
    assert_same(exact.total(a, [1]), exact.total(a[:, order], [1]))
    targets = seeded.integers((3000,), 4, 1)
    assert_same(exact.scatter(b, targets, 5), exact.scatter(b[order], targets[order], 5))


@given(st.integers(1, 5), st.integers(1, 700), st.sampled_from([1, 2, 19]), st.booleans())
def test_sums(outer, terms, inner, squared):
    x = wild((outer, terms, inner), 0)
    true = (x.double() ** (1 + squared)).sum(1)
    bound = (x.double().abs() ** (1 + squared)).amax(1) * terms * 2**-36 + true.abs() * 2**-24
    assert ((everywhere(kernels.total, x, squared) - true).abs() <= bound).all()


def test_long_and_unusual_sums():
    everywhere(kernels.total, wild((2, 2**18 + 3, 1), 0))
    x = torch.tensor([[1, -math.inf, 2], [math.inf, -math.inf, 0], [math.nan, 1, 1], [-0.0, -0.0, -0.0], [1e-45] * 3])
    assert everywhere(kernels.total, x[..., None])[:, 0].tolist().__repr__() == repr(x.sum(1).add(0).tolist())
    assert everywhere(kernels.product, x, torch.ones(3, 1)).isfinite()[:, 0].tolist() == [False] * 3 + [True] * 2


def ulps(ours, true):
    """Where both round to the same infinity or to NaN, 0."""
    unit = 2.0 ** (true.abs().log2().floor().clamp(-126, 127) - 23)
    agree = (ours == true.float()) & ours.isinf() | (ours.isnan() & true.isnan())
    return float(torch.where(agree, 0, (ours - true).abs() / unit).nan_to_num(math.inf).max())


def every_kind_of_float():
    bits = (seeded.integers((40000,), 2**32, 0) - 2**31).int().view(torch.float32)
    near = [seeded.uniform((10000,), size) * size for size in (1, 5, 110)]
    turns = (torch.arange(1, 3000).double() * math.pi / 2).float()
    hardest = torch.tensor([16367173 * 2.0**72])  # the float32 that is nearest to a multiple of π/2
    return torch.cat([bits, *near, turns, hardest, torch.tensor(SPECIAL)])


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_functions_are_within_one_ulp(function):
    x = every_kind_of_float()
    if function in (functions.gelu, functions.gelu_tanh, functions.silu):  # their definitions cancel, or give 0 × ∞
        x = x[x > -2.5]
    assert ulps(everywhere(kernels.evaluate, function, x), FUNCTIONS[function](x.double())) < 0.6


def test_pow_is_within_one_ulp():
    x = torch.cat([every_kind_of_float()[::7], torch.tensor(SPECIAL)])[:, None]
    y = torch.cat([torch.tensor(SPECIAL), seeded.uniform((10,), 0) * 30, torch.arange(-9.0, 9)])
    ours = everywhere(kernels.evaluate, functions.power, x, y)
    assert ulps(ours, x.double() ** y.double()) < 0.6
    for shortcut in (2.0, 3.0):
        found, general = exact.power(x[:, 0], torch.tensor(shortcut)), ours[:, SPECIAL.index(shortcut)]
        assert_same(found.nan_to_num(), general.nan_to_num())


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_slopes(function):
    x = seeded.uniform((500,), 0) * (0.99 if function.__name__ in ("asin", "acos", "log1p") else 6)
    x = x.abs() if function in (functions.log, functions.sqrt) else x
    ours, true = x.clone().requires_grad_(), x.double().requires_grad_()
    exact.apply(ours, function).backward(x)
    FUNCTIONS[function](true).backward(x.double())
    torch.testing.assert_close(ours.grad.double(), true.grad, rtol=2e-7, atol=5e-8)


def test_formulas_broadcast_and_take_settings():
    def formula(a, b, c, k):
        return (a - b) * c + k

    a, b, c = wild((7, 5, 131), "a").transpose(0, 1), wild((5, 1, 1), "b"), wild((262,), "c")[::2]
    assert_same(everywhere(kernels.evaluate, formula, a, b, c, 0.1), formula(a.double(), b, c, 0.1).float())


def test_a_formula_of_many_axes():
    a, b = wild((2, 3, 2, 3, 2, 5), "a").permute(5, 1, 2, 0, 4, 3), wild((5, 1, 2, 1, 2, 1), "b")
    for x, y in ((a, b), (a, a), (a[0, 0], b[0, 0]), (a[:0], b[:0])):
        assert_same(
            everywhere(kernels.evaluate, functions.power, x.abs(), y.sign()), (x.abs().double() ** y.sign()).float()
        )


def test_bad_operands():
    with pytest.raises(BadInput, match=r"cannot multiply \[2, 3\] by \[2, 3\]"):
        kernels.product(torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(BadInput, match="float16"):
        kernels.total(torch.ones(1, 2, 1).half())
    assert kernels.product(torch.ones(2, 0), torch.ones(0, 3)).tolist() == [[0] * 3] * 2
