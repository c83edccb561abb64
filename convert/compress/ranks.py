"""The processes that `torchrun` started, or just this one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ...sparse_ops import BadInput

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    def add_up(self, x: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def from_first(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes; all get its result, or its `BadInput`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = compute()
            except BadInput as error:
                outcome[0] = error
        if self.size > 1:
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], BadInput):
            raise outcome[0]
        return outcome[0]


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise BadInput(f"'{name}' is not a device") from error
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise BadInput(f"the device '{device.type}:{index}' is not present, or is neither cpu nor cuda")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    device, size = _device(device_name), int(os.environ.get("WORLD_SIZE", 1))
    ours = size > 1 and not distributed.is_initialized()
    if ours:
        # The others wait while rank 0 writes the calibration text or the checkpoint, which can take long.
        distributed.init_process_group(
            "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=timedelta(hours=12)
        )
    try:
        yield Ranks(distributed.get_rank() if size > 1 else 0, size, device)
    finally:
        if ours:
            distributed.destroy_process_group()
