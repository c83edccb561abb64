"""llama.cpp as a peer."""

import importlib.util
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .timing import clock


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def _open(path: Path, context: int, **options: Any) -> Any:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    return Llama(str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads, verbose=False, **options)


def all_logits(path: Path, context: int) -> Callable[[Tensor], Tensor]:
    """A function of one row of ids."""
    model = _open(path, context, logits_all=True)

    def logits(ids: Tensor) -> Tensor:
        model.reset()
        model.eval(ids.flatten().tolist())
        return torch.tensor(model.scores[: ids.numel()])

    return logits


class LlamaCpp:
    """Timed with flash attention on and off; the faster counts. It does no sampling, which favours it."""

    def __init__(self, path: Path, context: int) -> None:
        self.variants = [_open(path, context, flash_attn=flash) for flash in (False, True)]

    @staticmethod
    def _run(model: Any, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        model.reset()
        prefill = clock(lambda: model.eval(prompt))
        return prefill, statistics.median(clock(lambda: model.eval(prompt[:1])) for _ in range(new_tokens))

    def run(self, prompt: list[int], new_tokens: int) -> tuple[float, float]:
        """Seconds for the prompt, and for each token after it."""
        prefill, decode = zip(*(self._run(model, prompt, new_tokens) for model in self.variants), strict=True)
        return min(prefill), min(decode)
