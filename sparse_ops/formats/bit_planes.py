"""How 64 codes of a few bits share their bytes, so that a shift and a mask give a whole vector of them."""

import torch
from torch import Tensor

from .packed import WORD

PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # by a code's bits, its parts', lowest first


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., 64] to [..., 8 · bits]. A plane of p bits takes 8p bytes, through which the columns cycle."""
    planes = []
    for width in PLANES[bits]:
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=codes.device)[:, None]
        planes.append(((codes & 2**width - 1).unflatten(-1, (-1, 8 * width)) << shifts).sum(-2, dtype=torch.uint8))
        codes = codes >> width % 8
    return torch.cat(planes, -1)


def unpack_codes(values: Tensor) -> Tensor:
    widths = PLANES[values.shape[-1] // 8]
    codes = values.new_zeros(*values.shape[:-1], WORD)
    for plane, width, lowest in zip(values.split([8 * x for x in widths], -1), widths, (0, widths[0]), strict=False):
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=values.device)[:, None]
        codes |= (plane.unsqueeze(-2) >> shifts & 2**width - 1).flatten(-2) << lowest
    return codes
