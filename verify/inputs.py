"""Token ids from a prompt, a text file or a seed."""

from pathlib import Path

from torch import Tensor

from ..convert.hub import load_tokenizer
from ..convert.texts import token_ids
from ..sparse_ops import BadInput, seeded

SEEDED_TOKENS = 48  # enough for the many-token kernels, and for more than one block of the cache


def tokenise(checkpoint: str | Path, text: str, limit: int | None = None) -> Tensor:
    ids = token_ids(load_tokenizer(checkpoint), text, limit)
    if not len(ids):
        raise BadInput("the text is empty")
    return ids[None]


def seeded_ids(vocabulary: int, tokens: int = SEEDED_TOKENS, seed: int = 0) -> Tensor:
    return seeded.integers((1, tokens), vocabulary, seed)
