"""Apple's MLX."""

import torch
from torch import Tensor

from ....sparse_ops.formats.codes import Codes
from .parts import FLOATS, Parts, Settings, fp4_codes, fp8_codes, one_of, powers_of_two, unpack_bits, whole_number

MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")


def check(settings: Settings) -> list[str]:
    one_of(settings, "mode", *MODES)
    return ["quantize_activations"] if settings.get("quantize_activations") else []


def decode(parts: Parts, settings: Settings) -> Codes | Tensor:
    if "scales" not in parts:
        return parts.unquantised("scales")
    own = settings[parts.layer] if isinstance(settings.get(parts.layer), dict) else settings
    bits, group, mode = whole_number(own, "bits", 2, 8), whole_number(own, "group_size"), one_of(own, "mode", *MODES)
    packed, shape = parts.take("weight", (torch.uint32,), parts.m, parts.n * bits // 32), (parts.m, parts.n // group)
    if mode == "affine":
        terms = torch.stack([parts.take(part, FLOATS, *shape).float() for part in ("scales", "biases")], 1)
        return Codes(unpack_bits(packed, bits, parts.n), bits, group, terms)
    one_of(own, "bits", 8 if mode == "mxfp8" else 4)
    scales = parts.take("scales", (torch.uint8,), *shape)
    steps = scales.view(torch.float8_e4m3fn).float() if mode == "nvfp4" else powers_of_two(scales)
    return (
        fp8_codes(parts, packed.view(torch.float8_e4m3fn), group, steps)
        if bits == 8
        else fp4_codes(packed, parts.n, group, steps)
    )
