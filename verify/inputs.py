"""The seeded token ids that need no tokenizer, and checks of the options that several commands share."""

import re

from torch import Tensor

from ..sparse_ops import BadInput, arithmetic, seeded

SEEDED_TOKENS = 48  # enough for the many-token kernels, and for more than one page of the cache


def seeded_ids(vocabulary: int, tokens: int = SEEDED_TOKENS, seed: int = 0) -> Tensor:
    return seeded.integers((1, tokens), vocabulary, seed)


def check_tokens(count: int | None, name: str = "--tokens") -> None:
    if count is not None and not 1 <= count <= arithmetic.MAX_KEYS:
        raise BadInput(f"{name} is {count}; it must be from 1 to the context limit of {arithmetic.MAX_KEYS} tokens")


def expected_hash(given: str | None) -> str | None:
    """A mistyped hash is bad input: a failure would say that the bytes differ."""
    if given is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", given.strip()):
        raise BadInput(f"--expect is '{given}'; it must be a whole output hash, of 64 hexadecimal digits")
    return given and given.strip().lower()
