"""The byte rule's formats, against docs/arithmetic.md and docs/formats.md."""

import math
from fractions import Fraction

import pytest
import torch
from helpers import relative_error

from samebits.convert.synthetic import seeded_codes
from samebits.sparse_ops import BadInput, Reference, formats, seeded
from samebits.sparse_ops.formats.bit_planes import pack_codes, unpack_codes
from samebits.sparse_ops.formats.low_bit import levels

CURVES = {2: ("0.19", "0.947"), 3: ("0.31", "0.962"), 4: ("0.37", "0.962"), 5: ("0.36", "0.965"), 6: ("0.36", "0.972")}
every_width = pytest.mark.parametrize("bits", CURVES)


@every_width
def test_the_levels_are_the_manuals(bits):
    cubic, fall = map(Fraction, CURVES[bits])
    for table in range(0, 256, 3):
        places = [Fraction(16 * code + 2 * (table % 8) + 1, 8 * 2**bits) - 1 for code in range(2**bits)]
        exact = [127 * fall ** (table // 8) * ((1 - cubic) * u + cubic * u**3) for u in places]
        assert levels(bits)[table, : 2**bits].tolist() == [math.floor(x + Fraction(1, 2)) for x in exact]
    assert levels(bits).min() >= -127


@every_width
def test_the_layout_is_the_manuals(bits):
    codes = seeded.integers((64,), 2**bits, 0).to(torch.uint8)
    stored, low = pack_codes(codes, bits), 2 if bits < 4 else 4

    def field(start, p, column):
        return int(stored[start + column % (8 * p)]) >> p * (column // (8 * p)) & 2**p - 1 if p else 0

    assert [field(0, low, c) | field(8 * low, bits - low, c) << low for c in range(64)] == codes.tolist()
    assert torch.equal(unpack_codes(stored), codes)


@pytest.mark.parametrize("n", [64, 100, 777])
def test_the_product_is_that_of_its_floats(n):
    matrix, x = seeded_codes(50, n, 4, "codes"), seeded.uniform((9, n), 0) ** 9
    assert relative_error(Reference().linear(x, matrix, None), x @ matrix.floats().T) < 0.012


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("values", -128, "holds -128"),
        *(("column_scales", x, "outside 2\\^-20") for x in (0, 2.0**21, -(2.0**-21), math.nan)),
        *(("scales", x, "below 2\\^-60") for x in (2.0**-61, -1)),
        ("scales", math.inf, "infinity"),
    ],
)
def test_values_out_of_range(part, value, message):
    stored = {name: x.clone() for name, x in seeded_codes(3, 70, 8, "codes").tensors.items()}
    stored[part].view(-1)[2] = value
    with pytest.raises(BadInput, match=message):
        formats.checked(70, stored)


@pytest.mark.parametrize("shape", [(3, 2, 8), (3, 2, 56), (3, 2, 33), (3, 64), ()])
def test_codes_of_no_known_width(shape):
    matrix = seeded_codes(3, 70, 4, "codes")
    stored = {name: matrix.tensors[name] for name in matrix.STORED} | {"values": torch.zeros(shape, dtype=torch.uint8)}
    with pytest.raises(BadInput, match="but must be"):
        formats.checked(70, stored)
