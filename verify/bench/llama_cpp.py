"""llama.cpp as a peer, on a GGUF file of the same shape. Its speed does not depend on the weights' values."""

import importlib.util
import statistics
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...convert.checkpoint.config import SamebitsConfig, architecture
from ...sparse_ops import seeded
from .timing import clock

NAMES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")  # in a block's order


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))


def write_gguf(path: Path, config: SamebitsConfig, kind: str) -> int:
    """`kind` is F16 or Q8_0. Returns the bytes that decoding a token reads."""
    import gguf

    model = architecture(config)
    head_dim, kv_heads = model.head_dim, model.kv_heads
    writer, quantisation = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    @cache
    def matrix(m: int, n: int) -> np.ndarray:
        rows = gguf.quants.quantize(seeded.uniform((min(m, 512), n), "gguf").numpy() * n**-0.5, quantisation)
        return np.resize(rows, (m, rows.shape[1]))

    table, ones = matrix(config.vocab_size, config.hidden_size), np.ones(config.hidden_size, np.float32)
    block = {name: matrix(*shape) for name, shape in zip(NAMES, model.blocks[0].shapes.values(), strict=True)}
    for name in ["token_embd", *([] if config.tie_word_embeddings else ["output"])]:
        writer.add_tensor(f"{name}.weight", table, raw_dtype=quantisation)
    writer.add_tensor("output_norm.weight", ones)
    for index in range(config.num_hidden_layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{index}.{name}.weight", ones)
        for name, weight in block.items():
            writer.add_tensor(f"blk.{index}.{name}.weight", weight, raw_dtype=quantisation)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return table.nbytes + config.num_hidden_layers * sum(weight.nbytes for weight in block.values())


class LlamaCpp:
    """Timed with flash attention on and off; the faster counts. It does no sampling, which favours it."""

    def __init__(self, path: Path, context: int) -> None:
        from llama_cpp import Llama

        threads = torch.get_num_threads()
        options: dict[str, Any] = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
        self.variants = [Llama(str(path), flash_attn=flash, **options) for flash in (False, True)]

    @staticmethod
    def _run(model: Any, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        model.reset()
        prefill = clock(lambda: model.eval(prompt))
        return prefill, statistics.median(clock(lambda: model.eval(prompt[:1])) for _ in range(new_tokens))

    def run(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Seconds for the prompt, and for each token after it."""
        prefill, decode = zip(*(self._run(model, prompt, new_tokens) for model in self.variants), strict=True)
        return min(prefill), min(decode)
