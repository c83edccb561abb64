"""What lies beside model.onnx, so that optimum and other loaders can use the folder: configs and the tokenizer."""

import json
from pathlib import Path
from typing import Any

from ... import hub
from ...exporting import save_tokenizer, stock_settings
from ...hf import SamebitsForCausalLM

# optimum works out an empty cache's shape from the config, and reads these two settings only for some families.
READS_HEAD_DIM = ("gemma3_text", "gpt_oss")
READS_KV_HEADS = (*READS_HEAD_DIM, "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "granite", "smollm3")


def _for_optimum(settings: dict[str, Any], kv_heads: int, head_dim: int) -> dict[str, Any]:
    """For the other families, the two settings that it does read are those that give the cache's true shape."""
    heads = settings["num_attention_heads"] if settings["model_type"] in READS_KV_HEADS else kv_heads
    is_right = settings["model_type"] in READS_HEAD_DIM or settings["hidden_size"] // heads == head_dim
    return settings | {"num_attention_heads": heads} | ({} if is_right else {"hidden_size": heads * head_dim})


def write_companions(folder: Path, model: SamebitsForCausalLM, tokenizer_from: str | Path | None) -> None:
    """There are no weights that transformers could read, so it refuses to make a model from the folder."""
    layout = model.model.architecture
    settings = _for_optimum(stock_settings(model, model.dtype, needs_windows=False), layout.kv_heads, layout.head_dim)
    (folder / "config.json").write_text(json.dumps(settings, indent=2), "utf-8")
    model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer_from is not None:
        save_tokenizer(hub.load_tokenizer(tokenizer_from), folder)
    elif model.folder is not None and (tokenizer := hub.read_tokenizer(model.folder)) is not None:
        save_tokenizer(tokenizer, folder)
