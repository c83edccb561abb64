"""The processes that `torchrun` started, or just this one."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ..errors import BadInput, LostRank

T = TypeVar("T")
PATIENCE = timedelta(minutes=10)  # for a rank that is silent; one that has died is noticed at once


def _outcome(compute: Callable[[], T]) -> T | Exception:
    try:
        return compute()
    except (BadInput, OSError) as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    _checked: set[torch.device] = field(default_factory=set, init=False, repr=False, compare=False)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise LostRank(f"rank {self.rank} lost touch with another of the {self.size} ranks: {cause}") from error

    def _check_gpus(self, device: torch.device) -> None:
        """NCCL takes one rank a GPU. An index does not tell which GPU it is, since each rank may see only its own."""
        if device.type != "cuda" or device in self._checked:
            return
        if "nccl" in (backends := distributed.get_backend_config()):
            gpus: list[Any] = [None] * self.size
            with self._exchange():  # not through NCCL, which would fail first
                group = None if "gloo" in backends else distributed.new_group(backend="gloo", timeout=PATIENCE)
                distributed.all_gather_object(gpus, str(torch.cuda.get_device_properties(device).uuid), group)
            for rank, gpu in enumerate(gpus):
                if (first := gpus.index(gpu)) != rank:
                    raise BadInput(
                        f"ranks {first} and {rank} are on the same GPU ({gpu}), but NCCL needs one for each rank; "
                        "start no more ranks than there are GPUs and give the device as plain 'cuda', or use the cpu"
                    )
        self._checked.add(device)

    def take(self, device: torch.device) -> None:
        """Makes `device` this rank's, or refuses a GPU that another has, before the first exchange would."""
        if self.size > 1 and device.type == "cuda":
            torch.cuda.set_device(device)  # a group with NCCL alone sends objects through the current one
            self._check_gpus(device)

    def add_up(self, x: Tensor) -> Tensor:
        if self.size > 1:
            self._check_gpus(x.device)
            with self._exchange():
                distributed.all_reduce(x)
        return x

    def collect(self, x: Tensor) -> list[Tensor]:
        """Each rank's `x`; all have one shape."""
        self._check_gpus(x.device)
        parts = list(x.new_empty(self.size, *x.shape))
        with self._exchange():
            distributed.all_gather(parts, x)
        return parts

    def hand_to(self, rank: int, value: T) -> list[T] | None:
        """That rank gets each rank's value."""
        values: Any = [None] * self.size if rank == self.rank else None
        with self._exchange():
            distributed.gather_object(value, values, dst=rank)
        return values

    def from_first(self, compute: Callable[[], T]) -> T:
        """Rank 0 computes; all get its result, or its error over bad input."""
        if self.size == 1:
            return compute()
        outcome = [_outcome(compute) if self.rank == 0 else None]
        with self._exchange():
            distributed.broadcast_object_list(outcome)
        return _result(outcome[0])

    def from_each(self, compute: Callable[[], T]) -> list[T]:
        """All compute; all get every result, or the first error over bad input."""
        if self.size == 1:
            return [compute()]
        own, outcomes = _outcome(compute), [None] * self.size
        with self._exchange():
            distributed.all_gather_object(outcomes, own)
        return [_result(outcome) for outcome in outcomes]

    def together(self, compute: Callable[[], T]) -> T:
        """Each keeps its own result, but one's bad input stops them all."""
        kept: list[T] = []
        self.from_each(lambda: kept.append(compute()))
        return kept[0]

    def first_inputs(self, inputs: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
        """Rank 0's, with tensors on `device`."""

        def moved(values: dict[Any, Any], to: torch.device | str) -> dict[Any, Any]:
            return {key: x.detach().to(to, copy=True) if isinstance(x, Tensor) else x for key, x in values.items()}

        return moved(self.from_first(lambda: moved(inputs, "cpu")), device)


class Orders:
    """From rank 0 to the others, who wait for the next as long as it takes. All must make it at the same point."""

    def __init__(self, ranks: Ranks) -> None:
        group = distributed.new_group(backend="gloo", timeout=timedelta(days=3650))
        self.ranks, self._group = ranks, weakref.ref(group)  # see `_leave`

    def pass_on(self, order: Any = None) -> Any:
        with self.ranks._exchange():
            distributed.broadcast_object_list(held := [order], group=self._group())
        return held[0]


def _leave() -> None:
    """A group's threads end only when nothing holds it. One that frees a tensor as Python exits aborts the process."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def join_ranks(patience: timedelta = PATIENCE) -> Ranks:
    """The program's own process group if it has one, else one that lasts until it exits: gloo, and NCCL for GPUs."""
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        import_module("torch.distributed.nn")  # imported later, its default arguments would hold the group
        with_gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if with_gpus else "gloo", timeout=patience)
        atexit.register(_leave)
    return Ranks(distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else Ranks()
