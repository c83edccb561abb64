"""GPTQ and AWQ, which both store `qweight`, `qzeros` and `scales` with the inputs as rows."""

import torch
from torch import Tensor

from ....sparse_ops.formats.codes import Codes
from .parts import FLOATS, WORDS, Parts, Settings, one_of, unpack_bits, whole_number

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that each of its eight outputs has


def _is_version_1(settings: Settings) -> bool:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    return one_of(settings, key, "gptq", "gptq_v2") == "gptq"


def check_gptq(settings: Settings) -> list[str]:
    _is_version_1(settings)
    one_of(settings, "is_marlin_format", False)
    for key in ("rotation", "adapter"):
        one_of(settings, key, None)
    return []


def _zeros(packed: Tensor, bits: int, count: int, is_version_1: bool) -> Tensor:
    """Version 1 stores each less one. It subtracts from whole words, so a zero point of 0 borrows from the next."""
    if is_version_1 and bits != 3:
        packed = packed + sum(1 << shift for shift in range(0, 8 * packed.element_size(), bits))
    return (unpack_bits(packed, bits, count) + (is_version_1 and bits == 3)) & 2**bits - 1


def decode_gptq(parts: Parts, settings: Settings) -> Codes | Tensor:
    """The shapes give the bits and the groups, since `dynamic` may have changed them for this layer."""
    if "weight" in parts:
        return parts.unquantised("scales")
    packed, steps = parts.take("qweight", WORDS, None, parts.m), parts.take("scales", FLOATS, None, parts.m)
    if (bits := packed.nbytes // parts.m * 8 // parts.n) not in (2, 3, 4, 8):
        raise parts.wrong("qweight", packed, f"that is not 2, 3, 4 or 8 bits for each of {parts.n} inputs")
    words = -(-parts.m * bits // (8 * packed.element_size()))
    zeros = _zeros(parts.take("qzeros", (packed.dtype,), len(steps), words), bits, parts.m, _is_version_1(settings))
    if "g_idx" in parts or settings.get("desc_act"):
        of_column = parts.take("g_idx", (torch.int32, torch.int64), parts.n)
        if not 0 <= int(of_column.min()) <= int(of_column.max()) < len(steps):
            raise parts.wrong("g_idx", of_column, f"it names other groups than the {len(steps)} that have scales")
    else:
        size = whole_number(settings, "group_size", -1)
        of_column = torch.arange(parts.n) // (size if size > 0 else parts.n)
    group = max(1, int((of_column == 0).sum()))
    return Codes.with_zeros(unpack_bits(packed.T, bits, parts.n), bits, group, steps.T, zeros.T).in_groups(of_column)


def check_awq(settings: Settings) -> list[str]:
    for key in ("version", "format", "checkpoint_format"):
        one_of(settings, key, "gemm")
    for key in ("bits", "w_bit"):
        one_of(settings, key, 4)
    one_of(settings, "zero_point", True)
    if settings.get("backend") in ("llm-awq", "llm_awq"):
        one_of(settings, "backend", "autoawq")
    return []


def decode_awq(parts: Parts, settings: Settings) -> Codes | Tensor:
    if "weight" in parts:
        return parts.unquantised("scales")
    size = whole_number(settings, "q_group_size" if "q_group_size" in settings else "group_size", -1)
    groups = -(-parts.n // (group := size if size > 0 else parts.n))

    def unpacked(part: str, rows: int) -> Tensor:
        nibbles = unpack_bits(parts.take(part, (torch.int32,), rows, parts.m // 8), 4, parts.m)
        return nibbles.unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).T.contiguous()

    steps = parts.take("scales", FLOATS, groups, parts.m).T
    return Codes.with_zeros(unpacked("qweight", parts.n), 4, group, steps, unpacked("qzeros", groups))
