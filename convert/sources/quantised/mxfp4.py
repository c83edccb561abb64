"""MXFP4 as gpt-oss has it: FP4 codes, and a power of two for every 32."""

import torch
from torch import Tensor

from ....sparse_ops.formats.codes import Codes
from .parts import Parts, Settings, fp4_codes, powers_of_two

GROUP = 32


def check(settings: Settings) -> list[str]:
    return []


def decode(parts: Parts, settings: Settings) -> Codes | Tensor:
    if "blocks" not in parts:
        return parts.unquantised("scales")
    groups = -(-parts.n // GROUP)
    packed = parts.take("blocks", (torch.uint8,), parts.m, groups, GROUP // 2).flatten(1)
    return fp4_codes(packed, parts.n, GROUP, powers_of_two(parts.take("scales", (torch.uint8,), parts.m, groups)))
