"""Decoding in ONNX Runtime: our export against a stock float32 export of the same shape."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ...convert import SamebitsForCausalLM, export_onnx
from ...convert.onnx.tensors import external_place
from ...sparse_ops import seeded
from ..runtime import open_session
from .models import stock_twin
from .timing import OURS, Timing, clock, take_turns, with_speedup


class _Step(nn.Module):
    """A stock model with our export's inputs and outputs."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = self.stock(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))  # type: ignore


def _feeds(model: SamebitsForCausalLM, past: int) -> dict[str, Tensor]:
    head_dim, kv_heads = model.model.architecture.head_dim, model.model.architecture.kv_heads
    names = (f"past_key_values.{i}.{kind}" for i in range(len(model.model.layers)) for kind in ("key", "value"))
    return {
        "input_ids": torch.tensor([[1]]),
        "attention_mask": torch.ones(1, past + 1, dtype=torch.int64),
        "position_ids": torch.tensor([[past]]),
    } | {name: seeded.uniform((1, kv_heads, past, head_dim), name) for name in names}


def _export_stock(model: SamebitsForCausalLM, feeds: dict[str, Tensor], folder: Path) -> Path:
    """With fixed shapes, which can only help it."""
    folder.mkdir()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        step, path = _Step(stock_twin(model)).eval(), folder / "model.onnx"
        torch.onnx.export(step, tuple(feeds.values()), path, input_names=list(feeds), verbose=False)
    return path


def _make_distinct(path: Path) -> None:
    """Stamps each matrix. A session holds equal ones once, so a filler's blocks would partly stay in the cache."""
    for number, tensor in enumerate(onnx.load(path, load_external_data=False).graph.initializer):
        if (place := external_place(tensor)) and len(tensor.dims) > 1 and math.prod(tensor.dims) > 2**16:
            with (path.parent / place[0]).open("r+b") as file:
                file.seek(place[1])
                file.write(number.to_bytes(2, "little"))


def _timer(path: Path, feeds: dict[str, Tensor]) -> Callable[[], float]:
    _make_distinct(path)
    session = open_session(path, settings={"force_spinning_stop": "1"})  # or its threads would slow the other's turn
    step = partial(session.run, None, {name: x.numpy() for name, x in feeds.items()})
    step()
    return partial(clock, step)


def time_runtime(model: SamebitsForCausalLM, past: int, rounds: int) -> Iterator[Timing]:
    feeds = _feeds(model, past)
    with TemporaryDirectory(prefix="samebits-") as folder:
        paths = {
            OURS: export_onnx(model, Path(folder, "ours"), unpacked=True),
            "stock float32": _export_stock(model, feeds, Path(folder, "stock")),
        }
        seconds = take_turns({name: _timer(path, feeds) for name, path in paths.items()}, 5 * rounds)
        sizes = {name: sum(file.stat().st_size for file in path.parent.iterdir()) for name, path in paths.items()}
    ours, stock = (Timing("ONNX Runtime decode", 1, name, seconds[name], sizes[name]) for name in paths)
    yield from (with_speedup(ours, [stock]), stock)
