"""compressed-tensors, as llm-compressor writes it. No one release of that library reads all that it has written."""

import re
from typing import Any

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.formats.codes import Codes, spread
from .parts import (
    FLOATS,
    FP8,
    Parts,
    Settings,
    block_steps,
    fp4_codes,
    fp8_codes,
    one_of,
    powers_of_two,
    unpack_bits,
    whole_number,
)

FORMATS = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
SHAPES = (torch.int64, torch.int32)


def _groups(settings: Settings) -> list[dict[str, Any]]:
    groups = settings.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(
        isinstance(x, dict) and isinstance(x.get("targets"), list) for x in groups.values()
    ):
        raise BadInput("the quantisation setting config_groups must give each group's targets and weights")
    return list(groups.values())


def _described(scheme: Any) -> str:
    return f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}" if isinstance(scheme, dict) else str(scheme)


def check(settings: Settings) -> list[str]:
    for holder in (settings, *_groups(settings)):
        one_of(holder, "format", *FORMATS)
    if not isinstance(sparsity := settings.get("sparsity_config") or {}, dict):
        raise BadInput("the quantisation setting sparsity_config is not an object")
    one_of(sparsity, "format", "dense", "sparse-bitmask", "sparse-24-bitmask")
    if settings.get("transform_config"):
        raise BadInput(
            "the quantisation setting transform_config is unsupported: it may rotate activations as they run"
        )
    keys = ("input_activations", "output_activations", "kv_cache_scheme")
    return sorted(
        {f"{key} = {_described(x[key])}" for x in (settings, *_groups(settings)) for key in keys if x.get(key)}
    )


def _scheme(layer: str, settings: Settings) -> Settings:
    """The layer's own name counts first, then the patterns in their sorted order, and then its class."""
    weights = {str(target): group.get("weights") for group in _groups(settings) for target in group["targets"]}
    try:
        patterns = sorted(x for x in weights if x.startswith("re:") and re.match(x[3:], layer))
    except re.error as error:
        raise BadInput(f"a target in config_groups is not a regular expression: {error}") from error
    targets = (layer, *patterns, "Embedding" if layer.endswith("embed_tokens") else "Linear")
    if not isinstance(scheme := next((weights[x] for x in targets if x in weights), None), dict):
        raise BadInput(f"{layer}.weight_scale is there, but no group of the config quantises that layer")
    return scheme


def _values(parts: Parts) -> Tensor:
    """`weight`, or the same from a bitmask and what it keeps."""
    if "compressed" not in parts and "bitmask" not in parts:
        return parts.take("weight", None, parts.m, parts.n)
    values, mask = (
        parts.take("compressed", None).flatten(),
        parts.take("bitmask", (torch.uint8,), parts.m, -(-parts.n // 8)),
    )
    kept = unpack_bits(mask, 1, parts.n).bool()
    if (shape := parts.take("shape", SHAPES).flatten().tolist()) != [parts.m, parts.n]:
        raise BadInput(f"{parts.layer}.shape is {shape}, but the config implies {[parts.m, parts.n]}")
    if len(values) != (counts := kept.sum(1)).sum():
        raise parts.wrong("compressed", values, f"its bitmask keeps {int(counts.sum())} weights")
    if "row_offsets" in parts and not torch.equal(
        parts.take("row_offsets", SHAPES, parts.m).long(), counts.cumsum(0) - counts
    ):
        raise BadInput(f"{parts.layer}.row_offsets disagrees with its bitmask")
    raw = values.view(torch.uint8) if values.dtype in FP8 else values
    return raw.new_zeros(kept.shape).masked_scatter_(kept, raw).view(values.dtype)


def _unpacked(parts: Parts, part: str, words: Tensor, bits: int, count: int, settings: Settings) -> Tensor:
    """Before 0.18 no code crossed a word's end. In a short row, only the version tells the two apart."""
    version = tuple(map(int, re.findall(r"\d+", str(settings.get("version")))[:2]))
    stream, spaced = -(-count * bits // 32), -(-count // (32 // bits))
    if words.shape[1] not in (stream, spaced):
        raise parts.wrong(part, words, f"{count} codes of {bits} bits take {stream} words")
    if 32 % bits == 0 or (words.shape[1] == stream and (stream != spaced or version >= (0, 18))):
        return unpack_bits(words, bits, count)
    return unpack_bits(words.reshape(-1, 1), bits, 32 // bits).view(len(words), -1)[:, :count]


def _steps(parts: Parts, scheme: Settings, part: str, stored: Tensor) -> tuple[int, Tensor]:
    """The group, and [rows, groups]."""
    strategy = one_of(
        scheme,
        "strategy",
        "group" if scheme.get("group_size") else "tensor",
        "tensor",
        "channel",
        "group",
        "tensor_group",
        "block",
    )
    if strategy == "block":
        return block_steps(parts, part, stored, scheme.get("block_structure"))
    if strategy in ("tensor", "channel") or scheme.get("group_size") == -1:
        return block_steps(parts, part, stored.reshape(-1, 1), (parts.m if strategy == "tensor" else 1, parts.n))
    return block_steps(parts, part, stored, (1, whole_number(scheme, "group_size")))


def _zeros(parts: Parts, scheme: Settings, bits: int, settings: Settings) -> Tensor | None:
    """As unsigned codes."""
    if (part := "weight_zero_point") not in parts and scheme.get("symmetric", True):
        return None
    if (stored := parts.take(part, None)).dtype == torch.int32 and stored.ndim == 2 and len(stored) < parts.m:
        return _unpacked(parts, part, stored.T, bits, parts.m, settings).T
    return _steps(parts, scheme, part, stored.float())[1] + 2 ** (bits - 1)


def _group_numbers(parts: Parts, scheme: Settings, group: int) -> Tensor:
    if "weight_g_idx" in parts or scheme.get("actorder") in ("group", "dynamic", True):
        if (given := parts.take("weight_g_idx", SHAPES, parts.n)).min() >= 0 and given.max() * group < parts.n:
            return given.long()
        if (given != -1).any():  # which is how it starts, and means no reordering
            raise parts.wrong("weight_g_idx", given, "it names groups that the layer does not have")
    return torch.arange(parts.n) // group


def _in_steps(parts: Parts, values: Tensor, steps: Tensor, largest: int, code_type: torch.dtype) -> Tensor | None:
    """Floats beside a scale are weights, which this divides by it. They may also be codes that were cast: then None."""
    if (quotients := (values / steps).nan_to_num()).abs().max() <= 4 * largest:
        return quotients
    if not torch.equal(values.to(code_type).to(values.dtype), values):
        raise parts.wrong("weight", values, "it is neither codes nor within the range that its weight_scale gives")
    return None


def _floating(parts: Parts, scheme: Settings, group: int, steps: Tensor) -> Codes | Tensor:
    if "weight_zero_point" in parts and parts.take("weight_zero_point", None).float().any():
        raise BadInput(f"{parts.layer}.weight_zero_point is not zero, which is unsupported for floats")
    if one_of(scheme, "num_bits", 8, 4) == 4:
        packed = parts.take("weight_packed", (torch.uint8,), parts.m, parts.n // 2)
        if scheme.get("strategy") == "tensor_group":
            steps = steps.float() / parts.take("weight_global_scale", FLOATS).float().flatten()[:1]
        return fp4_codes(packed, parts.n, group, steps.float())
    if (values := _values(parts)).dtype in FLOATS:
        found = _in_steps(parts, values, spread(steps, group, parts.n), 448, FP8[0])
        values = (values if found is None else found.clamp(-448, 448)).to(FP8[0])
    if values.dtype not in FP8:
        raise parts.wrong("weight", values, "the config says that it is FP8")
    return fp8_codes(parts, values, group, steps)


def decode(parts: Parts, settings: Settings) -> Codes | Tensor:
    if "weight_scale" not in parts and "weight_packed" not in parts:
        if (values := _values(parts)).dtype not in FLOATS:
            raise BadInput(
                f"the tensor {parts.layer}.weight_scale is missing, without which {values.dtype} means nothing"
            )
        return values
    stored, scheme = parts.take("weight_scale", (*FLOATS, FP8[0], torch.uint8)), _scheme(parts.layer, settings)
    stored = powers_of_two(stored) if stored.dtype == torch.uint8 else stored.float() if stored.dtype in FP8 else stored
    group, steps = _steps(parts, scheme, "weight_scale", stored)
    if "weight_shape" in parts and (shape := parts.take("weight_shape", None).flatten().tolist()) != [parts.m, parts.n]:
        raise BadInput(f"{parts.layer}.weight_shape is {shape}, but the config implies {[parts.m, parts.n]}")
    if one_of(scheme, "type", "int", "float") == "float":
        return _floating(parts, scheme, group, steps)

    bits = whole_number(scheme, "num_bits", 2, 8)
    middle, zeros, of_column = (
        2 ** (bits - 1),
        _zeros(parts, scheme, bits, settings),
        _group_numbers(parts, scheme, group),
    )
    if "weight_packed" in parts and "weight" not in parts:
        codes = _unpacked(
            parts, "weight_packed", parts.take("weight_packed", (torch.int32,), parts.m, None), bits, parts.n, settings
        )
    elif (values := _values(parts)).dtype in FLOATS:
        parts.taken.add("weight_packed")  # older releases keep it beside what they decompress
        if (signed := _in_steps(parts, values, steps[:, of_column], 2 * middle, torch.int8)) is None:
            signed = values
        elif zeros is not None:
            signed += (zeros.float() - middle).to(signed.dtype)[:, of_column]
        codes = (signed.clamp(-middle, middle - 1).round().float() + middle).byte()
    elif values.dtype == torch.int8 and -middle <= int(values.min()) <= int(values.max()) < middle:
        codes = values.view(torch.uint8) + middle
    else:
        raise parts.wrong("weight", values, f"the config says that it holds integers of {bits} bits")
    return Codes.with_zeros(codes, bits, group, steps, zeros).in_groups(of_column)
