import os
from array import array

import pytest
import torch
from helpers import assert_same

from samebits.sparse_ops import BadInput, Native, formats, seeded
from samebits.sparse_ops.backends.native.assembler import Op, buffer, encode
from samebits.sparse_ops.batch import Batch
from samebits.sparse_ops.cache import KVCache
from samebits.sparse_ops.slots import Slots, Span
from samebits.verify.runners import threads

MATRIX = formats.quantise(seeded.uniform((300, 600), 0, 0.3), sparse=True, bits=8)
X = seeded.uniform((50, 600), 1)


@pytest.mark.parametrize("field", ["mask", "row_offsets", "multipliers"])
def test_a_short_buffer_is_refused(field):
    with pytest.raises(ValueError, match=f"bad {field.replace('_', ' ')}"):
        Native().linear(X, MATRIX.holding(**{field: MATRIX.tensors[field][:-1]}), None)


def test_wrong_sizes_are_refused():
    with pytest.raises(ValueError, match="bad activations"):
        Native().linear(X[:, 1:], MATRIX, None)
    with pytest.raises(ValueError, match="bad bias"):
        Native().linear(X, MATRIX, X[0, :299])
    with pytest.raises(ValueError, match="bad token id"):
        Native().embed(torch.tensor([50]), formats.quantise(X, sparse=False))


@pytest.mark.parametrize("tokens", [1, 50])
def test_a_damaged_pattern_stays_in_bounds(tokens):
    mask, offsets = MATRIX.tensors["mask"], MATRIX.tensors["row_offsets"]
    damaged = MATRIX.holding(mask=torch.full_like(mask, 255), row_offsets=offsets * -(2**40))
    assert Native().linear(X[:tokens], damaged, None).isfinite().all()


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span(3, 3, [[1]]), "page"),
        (Span(3, 3, [[-1]]), "page"),
        (Span(3, 2, [[0]]), "sequence"),
        (Span(2, 3, [[0]]), "token count"),
    ],
)
def test_a_bad_batch_is_refused(span, message):
    x, slots = torch.ones(1, 3, 4), Slots(KVCache([None], 1, 4, "cpu", pages=1), [span])
    with pytest.raises(ValueError, match=f"bad {message}"):
        Native().attend(x, x, x, Batch(None, slots=slots), 0, 4)


@pytest.mark.parametrize(
    ("op", "sizes", "step"),
    [
        (Op.PRODUCT, (1, 1, 4, 4, 4), 5),
        (Op.PRODUCT, (1, 1, 4, 4, 4), -4),
        (Op.PRODUCT, (2, 1, 4, 4, 4), 4),
        (Op.TOTAL, (4, 5, 1, 0), 4),
    ],
)
def test_the_general_arithmetics_buffers_are_checked(op, sizes, step):
    x, strides = torch.ones(4, 4), array("q", [0, 0, step, 1, 0, 0, 4, 1])
    code = array("q", encode(op, False, sizes, (op == Op.PRODUCT, 0, 0, 0)))
    with pytest.raises(ValueError, match=r"bad (operand|result|stride)"):
        Native().run(code, array("q", buffer(x) + buffer(strides)), (0, 0, 0, 0, 0))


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
@threads(2)
def test_after_a_fork():
    expected = Native().linear(X, MATRIX, None).numpy().tobytes()
    if not (child := os.fork()):
        os._exit(Native().linear(X, MATRIX, None).numpy().tobytes() != expected or torch.get_num_threads() != 1)
    assert os.waitpid(child, 0)[1] == 0
