import os

import pytest
import torch
from helpers import assert_same

from samebits.sparse_ops import BadInput, Native, seeded
from samebits.sparse_ops.packed import Packed

MATRIX = Packed.quantise(seeded.uniform((300, 600), 0, 0.3), sparse=True, bits=8)
X = seeded.uniform((50, 600), 1)


@pytest.mark.parametrize("field", ["mask", "row_offsets", "multipliers"])
def test_a_short_buffer_is_refused(field):
    with pytest.raises(ValueError, match=f"bad {field.replace('_', ' ')}"):
        Native().linear(X, MATRIX._replace(**{field: getattr(MATRIX, field)[:-1]}), None)


def test_wrong_sizes_are_refused():
    with pytest.raises(ValueError, match="bad activations"):
        Native().linear(X[:, 1:], MATRIX, None)
    with pytest.raises(ValueError, match="bad bias"):
        Native().linear(X, MATRIX, X[0, :299])
    with pytest.raises(ValueError, match="bad token id"):
        Native().embed(torch.tensor([50]), Packed.quantise(X, sparse=False))


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_damaged_pattern_stays_in_bounds(tokens):
    damaged = MATRIX._replace(mask=torch.full_like(MATRIX.mask, 255), row_offsets=MATRIX.row_offsets * -(2**40))
    assert Native().linear(X[:tokens], damaged, None).isfinite().all()


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("SAMEBITS_ISA", "portable")
    assert Native().isa == "portable"
    monkeypatch.setenv("SAMEBITS_ISA", "mmx")
    with pytest.raises(BadInput, match="mmx"):
        Native()


def test_it_reports_the_kernel_that_ran():
    native = Native()
    one = native.linear(X[:1], MATRIX, None)
    assert native.kernels_used == ["sparse rows"]
    assert_same(native.linear(X, MATRIX, None)[:1], one)
    assert native.kernels_used == ["sparse rows", "sparse tiles"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork():
    expected = Native().linear(X, MATRIX, None).numpy().tobytes()
    if not (child := os.fork()):
        os._exit(Native().linear(X, MATRIX, None).numpy().tobytes() != expected)
    assert os.waitpid(child, 0)[1] == 0
