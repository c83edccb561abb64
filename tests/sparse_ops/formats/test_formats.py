"""What each format in the table must do."""

import pytest
import torch
from helpers import assert_same, relative_error

from samebits.sparse_ops import BadInput, formats, seeded

WEIGHT = seeded.uniform((7, 300), 0, 0.4)
every_format = pytest.mark.parametrize("kind", formats.FORMATS.values(), ids=lambda kind: kind.__name__)


def stored(matrix):
    return {name: matrix.tensors[name] for name in matrix.STORED}


@every_format
def test_its_tensors_name_it(kind):
    again = formats.checked(300, stored(matrix := kind.quantise(WEIGHT)))
    assert type(again) is kind
    assert_same(again.floats(), matrix.floats())
    assert relative_error(matrix.floats(), WEIGHT) < (
        0.03 if kind is formats.SparseFp8 else 2.0 ** (2 - kind.BITS) + 1e-3
    )


@every_format
def test_each_tensor_is_checked(kind):
    for name, tensor in (tensors := stored(kind.quantise(WEIGHT))).items():
        for spoilt in (tensor[:-1] if len(tensor) else tensor.new_ones(1), tensor.double()):
            with pytest.raises(BadInput, match="but must be"):
                kind.checked(300, tensors | {name: spoilt})
    with pytest.raises(BadInput, match="other has no place"):
        formats.checked(300, tensors | {"other": WEIGHT})


@every_format
def test_its_rows_can_be_cut_out(kind):
    """As each rank reads its share."""
    tensors = stored(matrix := kind.quantise(WEIGHT))
    part = {name: x if name in kind.BY_COLUMN else x[2:5] for name, x in tensors.items()}
    if kind.SPARSE:
        ends = kind.row_counts(tensors).cumsum(0)
        part["values"] = matrix.values[ends[1] : ends[4]]
    assert torch.equal(kind.checked(300, part).integers(), matrix.integers(slice(2, 5)))
