"""A GGUF tensor as codes or as floats.

The gguf package knows where each type keeps its bits, but gives only floats. So it decodes blocks whose float16
scales have been set to 1 and 0, and what comes out is the integers.
"""

from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.formats.codes import Codes
from ....sparse_ops.formats.packed import Tensors, by_rows
from ..quantised.parts import E2M1, powers_of_two
from .files import Stored

Kind = gguf.GGMLQuantizationType


class Block(NamedTuple):
    bits: int
    group: int
    scales: tuple[int, ...]  # the bytes at which its float16 scale starts, and any second one, of its offsets
    terms: slice | None = None  # the bytes of its groups' own small scales
    term_bits: int = 0  # of one of these, with a sign
    levels: tuple[int, ...] | None = None


IQ4 = gguf.quants.IQ4_NL.kvalues
KEPT = {
    Kind.Q4_0: Block(4, 32, (0,)),
    Kind.Q4_1: Block(4, 32, (0, 2)),
    Kind.Q5_0: Block(5, 32, (0,)),
    Kind.Q5_1: Block(5, 32, (0, 2)),
    Kind.Q8_0: Block(8, 32, (0,)),
    Kind.Q2_K: Block(2, 16, (80, 82), slice(0, 16), 5),
    Kind.Q3_K: Block(3, 16, (108,), slice(96, 108), 6),
    Kind.Q4_K: Block(4, 32, (0, 2), slice(4, 16), 7),
    Kind.Q5_K: Block(5, 32, (0, 2), slice(4, 16), 7),
    Kind.Q6_K: Block(6, 16, (208,), slice(192, 208), 8),
    Kind.IQ4_NL: Block(4, 32, (0,), levels=IQ4),
    Kind.IQ4_XS: Block(4, 32, (0,), slice(2, 8), 6, IQ4),
    Kind.MXFP4: Block(4, 32, ()),
}
FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}


def _decoded(blocks: np.ndarray, kind: Kind, *scales: float) -> Tensor:
    """[blocks, groups, columns], with these in the place of each block's scales, which it overwrites."""
    for first, scale in zip(KEPT[kind].scales, scales, strict=False):
        blocks[:, first : first + 2] = np.array([scale], np.float16).view(np.uint8)
    floats = gguf.quants.dequantize(blocks.reshape(1, -1), kind)  # as one row, since it works on 16 rows at a time
    return torch.from_numpy(floats).view(len(blocks), -1, KEPT[kind].group)


def _split(blocks: np.ndarray, kind: Kind) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales [blocks, 1 or 2], and the groups' terms [blocks, 1 or 2, groups]."""
    form = KEPT[kind]
    scales = (
        torch.from_numpy(np.concatenate([blocks[:, x : x + 2] for x in form.scales], 1)).view(torch.float16).float()
    )
    levels, terms = _decoded(blocks, kind, 1, 0), torch.empty(len(blocks), len(form.scales), 0, dtype=torch.int8)
    lowest = form.levels[0] if form.levels else 0 if len(form.scales) == 2 else -(2 ** (form.bits - 1))
    if form.terms:
        highest = form.levels[-1] if form.levels else lowest + 2**form.bits - 1
        (full := np.full_like(blocks, 255))[:, form.terms] = blocks[:, form.terms]
        found = [_decoded(full, kind, 1, 0)[..., 0] / highest]
        found += [_decoded(full, kind, 0, 1)[..., 0] for _ in form.scales[1:]]
        levels /= found[0].where(found[0] != 0, 1)[..., None]
        gain = 2 ** (8 - form.term_bits)  # so that they fill their bytes
        terms, scales = (torch.stack(found, 1) * gain).to(torch.int8), scales / gain
    codes = torch.bucketize(levels, torch.tensor(form.levels).float()) if form.levels else levels.sub_(lowest)
    return codes.byte(), scales, terms


def _fp4_codes(data: np.ndarray) -> Codes:
    """A block is a power of two, and 16 bytes whose low halves come first."""
    blocks = torch.from_numpy(data).view(len(data), -1, 17)
    codes, steps = (
        torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], 2),
        powers_of_two(blocks[..., 0].contiguous()),
    )
    return Codes(codes.flatten(1), 4, 32, steps[:, None], levels=steps.new_tensor(E2M1))


def read_codes(tensor: Stored) -> Codes:
    form, (rows, columns), data = KEPT[tensor.kind], tensor.shape, tensor.read()
    if tensor.kind == Kind.MXFP4:
        return _fp4_codes(data)

    def read(some: slice) -> Tensors:
        found = _split(data[some].reshape(-1, gguf.GGML_QUANT_SIZES[tensor.kind][1]), tensor.kind)
        codes, scales, terms = (x.unflatten(0, (some.stop - some.start, -1)) for x in found)
        parts = {"terms": terms.transpose(1, 2).flatten(2), "blocks": scales.mT} if form.terms else {"terms": scales.mT}
        return {"codes": codes.flatten(1)} | parts

    levels = torch.tensor(form.levels).float() if form.levels else None
    return Codes(bits=form.bits, group=form.group, levels=levels, **by_rows(rows, 4 * columns, read))


def read_floats(tensor: Stored) -> Tensor:
    """By the gguf package alone."""
    if tensor.kind in FLOATS:
        return torch.from_numpy(tensor.read()).view(FLOATS[tensor.kind])
    try:
        return torch.from_numpy(gguf.quants.dequantize(tensor.read(), tensor.kind))
    except NotImplementedError as error:
        raise BadInput(
            f"{tensor.name} is of the type {tensor.kind.name}, which the gguf package cannot decode"
        ) from error
