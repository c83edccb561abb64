"""FP8 with a scale for each block, row or tensor, as transformers and vLLM store it."""

import torch
from torch import Tensor

from ....sparse_ops.formats.codes import Codes
from .parts import FLOATS, FP8, Parts, Settings, block_steps, fp8_codes, powers_of_two


def check(settings: Settings) -> list[str]:
    return [f"{key} = {settings[key]}" for key in ("activation_scheme", "kv_cache_scheme") if settings.get(key)]


def decode(parts: Parts, settings: Settings) -> Codes | Tensor:
    """Despite its name, `weight_scale_inv` multiplies."""
    if (part := "weight_scale" if "weight_scale" in parts else "weight_scale_inv") not in parts:
        return parts.unquantised(part)
    steps = parts.take(part, (*FLOATS, torch.uint8, torch.float8_e8m0fnu))
    steps = steps if steps.dtype in FLOATS else powers_of_two(steps)
    if not (block := settings.get("weight_block_size")):
        steps, block = steps.reshape(-1, 1), (parts.m if steps.numel() == 1 else 1, parts.n)
    return fp8_codes(parts, parts.take("weight", FP8, parts.m, parts.n), *block_steps(parts, part, steps, block))
