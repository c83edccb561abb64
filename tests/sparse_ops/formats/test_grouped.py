import pytest
import torch
from helpers import relative_error

from samebits.convert.synthetic import GROUPED, seeded_grouped, seeded_source
from samebits.sparse_ops import BadInput, formats
from samebits.sparse_ops.formats.codes import Codes, fp8_levels
from samebits.sparse_ops.model.matrix import Matrix
from samebits.sparse_ops.model.modules import Embedding


def stored(kind, columns=300):
    return {name: x.clone() for name, x in seeded_grouped(5, columns, kind, "m").tensors.items()}


@pytest.mark.parametrize("kind", GROUPED)
@pytest.mark.parametrize("columns", [20, 576, 1100])
def test_it_is_as_close_as_16_bits(kind, columns):
    source = seeded_source(30, columns, kind, "m")
    assert relative_error(formats.Grouped.of(source).floats(), source.floats()) < 6e-4


def test_the_layout_is_the_documented_one():
    codes = torch.full((1, 64), 16, dtype=torch.uint8)
    codes[0, 8 * 5 + 6] = 16 + 0b01011
    values = formats.Grouped.of(Codes(codes, 5, 32, torch.ones(1, 1, 2))).values.flatten()
    assert {int(i): int(values[i]) for i in values.nonzero()} == {(8 * 6 + 5) % 32: 0b1011 << 4}


@pytest.mark.parametrize("kind", [formats.Grouped, formats.SparseFp8])
def test_a_row_of_small_fp8_values_loses_nothing(kind):
    """As under one scale for a whole tensor."""
    values = torch.stack([fp8_levels()[:127], fp8_levels()[torch.arange(127) % 12], -fp8_levels()[:127]])
    ours = kind.of(Codes.of_fp8(values.to(torch.float8_e4m3fn), 127, torch.ones(3, 1))).floats()
    assert max(map(relative_error, ours, values)) < 3e-4
    assert not ours[:, 0].any()


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("4 32", lambda x: x["groups"].fill_(4000), "could overflow"),
        ("4 32", lambda x: x["groups"][0, 0, :1].fill_(-(2**15)), "processors disagree"),
        ("4 128 offsets reordered", lambda x: x["order"][:1].copy_(x["order"][1]), "each column once"),
        ("4 32 offsets", lambda x: x.update(levels=torch.ones(16, dtype=torch.int16)), "levels is"),
        ("4 32", lambda x: x.update(groups=x["groups"][..., 1:]), "groups is"),
    ],
)
def test_what_the_kernels_rely_on_is_checked(kind, edit, message):
    edit(tensors := stored(kind))
    with pytest.raises(BadInput, match=message):
        formats.checked(300, tensors)


def test_a_level_that_no_code_uses_must_fit_too():
    tensors = stored("4 32 offsets", 32)
    tensors["values"].fill_(0x88)  # the lowest level, which is the offset
    tensors["groups"][:, 0], tensors["groups"][:, 1] = 16383, 0
    assert not formats.checked(32, tensors).integers().any()
    tensors["groups"][:, 0] = 16384
    with pytest.raises(BadInput, match="could overflow"):
        formats.checked(32, tensors)


def test_an_embedding_cannot_be_reordered():
    with pytest.raises(BadInput, match="in their order"):
        Embedding(Matrix(seeded_grouped(5, 256, "4 128 reordered", "m")))
