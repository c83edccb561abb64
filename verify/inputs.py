"""The seeded token ids that need no tokenizer."""

from torch import Tensor

from ..sparse_ops import seeded

SEEDED_TOKENS = 48  # enough for the many-token kernels, and for more than one block of the cache


def seeded_ids(vocabulary: int, tokens: int = SEEDED_TOKENS, seed: int = 0) -> Tensor:
    return seeded.integers((1, tokens), vocabulary, seed)
