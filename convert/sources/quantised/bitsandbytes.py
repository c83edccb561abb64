"""bitsandbytes: NF4 and FP4, whose blocks run on from row to row, and LLM.int8."""

import json
import math

import torch
from torch import Tensor

from ....sparse_ops import BadInput, arithmetic
from ....sparse_ops.formats.codes import Codes, spread
from .parts import FLOATS, Parts, Settings, whole_number

STATE = "weight.quant_state.bitsandbytes__"


def check(settings: Settings) -> list[str]:
    if settings.get("load_in_8bit"):
        return [f"int8 inputs, with llm_int8_threshold = {settings.get('llm_int8_threshold', 6.0)}"]
    return []


def _peaks(parts: Parts, state: Settings, count: int) -> Tensor:
    """Each block's scale. They may be quantised in their turn."""
    if "nested_blocksize" not in state:
        peaks = parts.take("weight.absmax", FLOATS).float().flatten()
        if len(peaks) != count:
            raise parts.wrong("weight.absmax", peaks, f"the layer has {count} blocks")
        return peaks
    size, codes = whole_number(state, "nested_blocksize"), parts.take("weight.absmax", (torch.uint8,), count)
    levels = parts.take("weight.nested_quant_map", FLOATS, 256).float()
    steps = parts.take("weight.nested_absmax", FLOATS, -(-count // size)).float()
    if not isinstance(offset := state.get("nested_offset"), int | float):
        raise BadInput(f"{parts.layer}.{STATE}* has no nested_offset")
    return levels[codes.int()] * spread(steps, size, count) + offset


def _four_bits(parts: Parts, part: str) -> Codes:
    try:
        state = dict(json.loads(parts.take(part, (torch.uint8,)).numpy().tobytes()))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{parts.layer}.{part} cannot be read: {error}") from error
    m, n, size, packed = parts.m, parts.n, whole_number(state, "blocksize"), parts.take("weight", None)
    if state.get("shape") != [m, n] or packed.nbytes != -(-m * n // 2):
        raise parts.wrong("weight", packed, f"its state says {state.get('shape')}, and the config {[m, n]}")
    pairs, group = packed.flatten().view(torch.uint8), math.gcd(size, n)  # the bytes may pose as floats
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: m * n].view(m, n)
    steps = spread(_peaks(parts, state, -(-m * n // size)), size // group, m * n // group).view(m, 1, -1)
    return Codes(codes, 4, group, steps, levels=parts.take("weight.quant_map", FLOATS, 16).float())


def decode(parts: Parts, settings: Settings) -> Codes | Tensor:
    if part := next((STATE + kind for kind in ("nf4", "fp4") if STATE + kind in parts), None):
        return _four_bits(parts, part)
    if "SCB" not in parts:
        return parts.unquantised("SCB" if settings.get("load_in_8bit") else f"{STATE}*")
    if "weight_format" in parts and parts.take("weight_format", None).any():
        raise BadInput(f"{parts.layer}.weight is tiled for a GPU; save it again with a newer bitsandbytes")
    codes = parts.take("weight", (torch.int8,), parts.m, parts.n).view(torch.uint8) ^ 128
    return Codes.with_zeros(
        codes, 8, parts.n, arithmetic.divide(parts.take("SCB", FLOATS, parts.m).float(), 127.0)[:, None], None
    )
