"""Seeded models that are the same on every machine, for the demo, the self-test and benchmarks."""

import copy
import math
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from ..sparse_ops import DenseLinear, DoubleSparseLegacy, SparsifiedLinear, formats, seeded
from ..sparse_ops.formats.codes import Codes
from ..sparse_ops.formats.packed import WORD, Packed, padded, row_chunks
from ..sparse_ops.model.architecture import STACKS, Architecture
from ..sparse_ops.model.experts import stacked_factors
from ..sparse_ops.model.matrix import Matrix
from ..sparse_ops.model.modules import Embedding, Linear, RMSNorm
from .checkpoint.assemble import tensors_of
from .checkpoint.config import SamebitsConfig, from_stock, parse_base_config, parse_config
from .checkpoint.layout import architecture
from .hf import SamebitsForCausalLM
from .sources.factor_files import short_name, write_factors


def _shape(hidden: int, inner: int, blocks: int, heads: int, kv_heads: int, vocab: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    }


SHAPES = {
    "small": _shape(520, 600, 2, 10, 2, 300, True),  # over two blocks wide, and no multiple of any vector
    "smollm2-135m": _shape(576, 1536, 30, 9, 3, 49152, True),
    "llama-3.2-1b": _shape(2048, 8192, 16, 32, 8, 128256, True),
    "llama-2-7b": _shape(4096, 11008, 32, 32, 32, 32000, False),
    # Four of its 48 blocks, and as much of its vocabulary, so that the head has its true share of the work.
    "qwen3-30b-a3b": _shape(2048, 6144, 4, 32, 4, 12672, False)
    | {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
}
MIXTURE = _shape(96, 70, 2, 6, 2, 300, False) | {"model_type": "gpt_oss", "head_dim": 20, "sliding_window": 21}
MIXTURE |= {"num_local_experts": 7, "num_experts_per_tok": 3}

# Bits, the size of a group, and what else a layer has. Each of the kernels' paths is among them.
GROUPED = (
    "2 16 offsets blocks",
    "3 16 blocks",
    "4 32",
    "4 32 offsets blocks",
    "4 128 offsets reordered",
    "4 64 listed",
    "5 32 offsets",
    "6 16 blocks",
    "7 256 offsets",
    "8 512",
    "8 128 fp8",
)


def _matrix(rows: int, columns: int, seed: str, density: float = 1.0, bits: int = 23) -> Tensor:
    """Entries of `bits` bits, scaled by a power of two so that a product about keeps its input's size."""
    halvings = round(columns * density / 3).bit_length() // 2
    chunks = row_chunks(rows, columns)
    values = torch.cat([seeded.uniform((c.stop - c.start, columns), f"{seed}/{c.start}", density) for c in chunks])
    return values.mul_(1 << bits).round_().mul_(math.ldexp(1, -bits - halvings))


def seeded_factors(m: int, n: int, sparsity: float, seed: str, bits: int = 23) -> DoubleSparseLegacy:
    """Split as the published method does: the square factor is 16% dense (25% if m ≠ n), if the budget allows."""
    k, budget = min(m, n), (1 - sparsity) * m * n
    square = min(0.16 if m == n else 0.25, 2 * budget / (3 * k * k))
    other = (budget - square * k * k) / (m * n)
    a, b = (square, other) if m < n else (other, square)
    return DoubleSparseLegacy(
        m=m, n=n, k=k, a=_matrix(m, k, f"{seed}/a", a, bits), b=_matrix(k, n, f"{seed}/b", b, bits)
    )


def _random_bytes(seed: str, *shape: int) -> Tensor:
    words = seeded.random_bits(-(-math.prod(shape) // 8), f"{seed}/{shape}")
    return torch.from_numpy(words.view("uint8")[: math.prod(shape)]).view(shape)


def seeded_source(m: int, n: int, kind: str, seed: str) -> Codes:
    """Another tool's layer. `kind` is one of `GROUPED`."""
    (bits, group), options = map(int, kind.split()[:2]), kind.split()[2:]
    parts = 1 + ("offsets" in options)
    codes, shape = _random_bytes(seed, m, n) >> 8 - bits, (m, parts, -(-n // group))
    terms, blocks = seeded.uniform(shape, f"{seed}/terms") * 2.0**-bits, None
    if "blocks" in options:
        terms = _random_bytes(seed, *shape).view(torch.int8)
        blocks = seeded.uniform((m, parts, -(-n // 256)), f"{seed}/blocks") * 2.0 ** (-7 - bits)
    if "fp8" in options:
        return Codes.of_fp8(torch.where(codes & 127 == 127, 0, codes).view(torch.float8_e4m3fn), group, terms[:, 0])
    levels = seeded.uniform((16,), "levels") * 8 if "listed" in options else None
    order = seeded.uniform((n,), f"order/{n}").argsort(stable=True) if "reordered" in options else None
    return Codes(codes, bits, group, terms, blocks, levels, order)


def seeded_grouped(m: int, n: int, kind: str, seed: str) -> Packed:
    return cast(Packed, formats.Grouped.of(seeded_source(m, n, kind, seed)))


def seeded_codes(m: int, n: int, bits: int, seed: str) -> Packed:
    """A matrix of the byte rule, with every table and code as likely as any other."""
    random_bytes = partial(_random_bytes, seed)
    runs, signs = padded(n) // WORD, seeded.integers((n,), 2, f"signs/{n}") * 2 - 1
    stored = {
        "scales": (seeded.uniform((m,), f"{seed}/rows") * 0.25 + 1) * 2.0 ** (-9 - n.bit_length() // 2),
        "column_scales": ((seeded.uniform((n,), f"columns/{n}") * 0.5 + 1) * signs).bfloat16(),
    }
    if bits == 8:
        return formats.checked(n, stored | {"values": random_bytes(m, runs * WORD).view(torch.int8).clamp(min=-127)})
    return formats.checked(n, stored | {"values": random_bytes(m, runs, 8 * bits), "tables": random_bytes(m, runs)})


def seeded_layer(m: int, n: int, sparsity: float | None, bits: int, seed: str) -> Linear:
    """A dense one if `sparsity` is None. Below 8 bits, it must be."""
    if bits < 8:
        return DenseLinear(Matrix(seeded_codes(m, n, bits, seed)))
    if sparsity is None:
        return DenseLinear.from_weight(_matrix(m, n, seed), bits=bits)
    return SparsifiedLinear.from_legacy(seeded_factors(m, n, sparsity, seed), bits=bits)


def _norm_weights(model: Architecture) -> dict[str, Tensor]:
    return {name: seeded.uniform((width,), name) * 0.25 + 1 for name, width in model.norms().items()}


def seeded_stack(experts: int, m: int, n: int, sparsity: float | None, bits: int, seed: str) -> Linear:
    """A layer of experts, with m rows in all."""
    if sparsity is None or bits < 8:
        return DenseLinear(seeded_layer(m, n, None, bits, seed).matrices()[0], experts=experts)
    return stacked_factors(
        [seeded_factors(m // experts, n, sparsity, f"{seed}/{i}") for i in range(experts)], None, bits
    )


def config_of(settings: dict[str, Any]) -> SamebitsConfig:
    """From a checkpoint's settings or a base model's."""
    is_ours = settings["model_type"] in ("llama", SamebitsConfig.model_type)
    return parse_config(settings) if is_ours else from_stock(parse_base_config(settings))


def seeded_model(settings: dict[str, Any], sparsity: float | None, bits: int = 16) -> SamebitsForCausalLM:
    """Its blocks hold separate copies of the same matrices, so that a large one is quick to make."""
    model = architecture(config := config_of(settings))

    @cache
    def layer(name: str, m: int, n: int, experts: int) -> Linear:
        if name in STACKS:
            return seeded_stack(experts, m, n, sparsity, bits, name)
        return seeded_layer(m, n, sparsity, bits, name)

    table = seeded_layer(config.vocab_size, config.hidden_size, None, bits, "table").matrices()[0]
    parts: dict[str, torch.nn.Module] = {"model.embed_tokens": Embedding(table)} | model.settings()
    for name, (m, n, _) in model.projections().items():
        if name in model.routers:  # each its own, so that the blocks choose different experts
            parts[name] = seeded_layer(m, n, None, 16, name)
        else:
            parts[name] = copy.deepcopy(layer(name.split(".", 3)[3], m, n, model.experts_in(name)))
    parts |= {name: RMSNorm(weight, config.rms_norm_eps) for name, weight in _norm_weights(model).items()}
    if not config.tie_word_embeddings:
        parts["lm_head"] = DenseLinear(copy.deepcopy(table))
    others = {name: x for name, x in model.tensor_shapes().items() if name.endswith((".bias", ".sinks"))}
    tensors = tensors_of(parts.items()) | {name: seeded.uniform(shape, name) for name, shape in others.items()}
    return SamebitsForCausalLM(config, tensors)


def write_sources(folder: Path, settings: dict[str, Any]) -> tuple[Path, Path]:
    """A stock model, and legacy factors for all its blocks' layers but the last. Returns their folders."""
    base, factors, model = folder / "base", folder / "factors", architecture(from_stock(parse_base_config(settings)))
    architectures = [f"{settings['model_type'].title()}ForCausalLM"]
    AutoConfig.for_model(**copy.deepcopy(settings), architectures=architectures).save_pretrained(base)
    weights = {f"{name}.weight": weight for name, weight in _norm_weights(model).items()}
    weights |= {f"{name}.weight": _matrix(m, n, name) for name, (m, n, _) in model.tables().items()}
    shapes = model.projections()
    for name, (m, n, bias) in shapes.items():
        legacy = seeded_factors(m, n, 0.5, name, bits=12)  # few enough bits for the float64 product to be exact
        weights[f"{name}.weight"] = (legacy.a.double() @ legacy.b.double()).float()
        if bias:
            weights[f"{name}.bias"] = seeded.uniform((m,), f"{name}.bias")
        if name != next(reversed(shapes)):
            write_factors(factors / short_name(name), legacy.a, legacy.b)
    save_file(weights, base / "model.safetensors", metadata={"format": "pt"})
    return base, factors
