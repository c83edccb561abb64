"""One sequence to continue. All that decides its tokens is here, so nothing that the scheduler does can."""

from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from .sampling import Sampler


class Job:
    """A subclass may constrain and watch it. It is given the logits at each position from `wanted` on, in order."""

    def __init__(
        self, prompt: Sequence[int], limit: int, sampler: Sampler, ends: Collection[int] = (), owner: str = ""
    ) -> None:
        self.tokens, self.prompt_length, self.limit = list(prompt), len(prompt), limit
        self.sampler, self.ends, self.owner = sampler, ends, owner
        self.wanted = len(prompt) - 1
        self.finish: str | None = None  # stop or length
        self.cancelled = False  # any thread may set it
        self.cached = 0  # tokens of the prompt that were found in the cache
        self.traces = False  # whether `trace` is called

    @property
    def count(self) -> int:
        """Of its new tokens."""
        return len(self.tokens) - self.prompt_length

    @property
    def longest(self) -> int:
        """The most tokens that it can put in the cache. The last new one never goes there."""
        return self.prompt_length + max(0, self.limit - 1)

    def take(self, logits: Tensor) -> None:
        self.wanted += 1
        if self.wanted == len(self.tokens) and self.limit:
            self.tokens.append(self.sampler(logits, self.count, self.tokens, self.allowed()))
            if self.tokens[-1] in self.ends:
                self.finish = "stop"
        if self.wanted < len(self.tokens):
            self.saw(logits, self.wanted)
        if self.wanted >= self.prompt_length and self.count == self.limit:
            self.finish = self.finish or "length"

    def allowed(self) -> np.ndarray | None:
        """A mask of the tokens that may come next."""
        return None

    def saw(self, logits: Tensor, place: int) -> None:
        """With the logits that predict the token at `place`. It may set `finish`."""

    def trace(self, first: int, states: list[Tensor]) -> None:
        """Once it has finished: the decoder's states for all its tokens but the last, a part at a time."""

    def close(self, error: BaseException | None) -> None:
        """It has left the scheduler: finished, cancelled or failed."""
