"""Token ids from a prompt, a text file or a seed."""

from pathlib import Path

import torch
from torch import Tensor

from ..convert.hub import load_tokenizer
from ..sparse_ops import BadInput, seeded

SEEDED_TOKENS = 48  # enough for the many-token kernels, and for more than one block of the cache


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text: {error}") from error


def tokenise(checkpoint: str | Path, text: str) -> Tensor:
    ids = load_tokenizer(checkpoint)(text, verbose=False).input_ids
    if not ids:
        raise BadInput("the text is empty")
    return torch.tensor([ids])


def seeded_ids(vocabulary: int, tokens: int = SEEDED_TOKENS, seed: int = 0) -> Tensor:
    return seeded.integers((1, tokens), vocabulary, seed)
