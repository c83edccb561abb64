"""Tensors whose edits cannot go unnoticed.

torch counts the writes to a tensor and its views, but not those through `.data` or NumPy. These close both ways.
"""

import copy
from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import BadInput

_writes = attrgetter("_version")


def plain(x: Tensor) -> Tensor:
    """An ordinary tensor with the same memory and the same count of writes."""
    with torch.DisableTorchFunctionSubclass():
        return Tensor.detach(x)


class Snapshot:
    """Tells whether anything in some dictionaries was replaced, or any tensor in them moved or written to.

    It is asked at every step, so no loop of `is_stale` runs in Python.
    """

    def __init__(self, dictionaries: Iterable[dict[str, Any]]) -> None:
        given = list(dictionaries)
        self._empty = [x for x in given if not x]
        self._full = [*(x.values() for x in given if x), [object()]]  # the last shows a change in their number
        self._members = list(chain.from_iterable(self._full))
        self._tensors = [x for x in self._members if isinstance(x, Tensor)]
        self._counting = [x for x in self._tensors if not x.is_inference()]
        self._places, self._versions = [*map(Tensor.data_ptr, self._tensors)], [*map(_writes, self._counting)]

    def is_stale(self) -> bool:
        if any(self._empty) or not all(map(is_, chain.from_iterable(self._full), self._members)):
            return True
        return [*map(Tensor.data_ptr, self._tensors)] != self._places or [
            *map(_writes, self._counting)
        ] != self._versions


class Watched(Tensor):
    """A stored tensor. Its copies, and whatever is computed from it, are ordinary tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]

    @classmethod
    def of(cls, x: Tensor) -> Self:
        if isinstance(x, cls):
            return x
        with torch.inference_mode(False):  # whose tensors count no writes
            return (x.clone() if x.is_inference() else x).as_subclass(cls)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        with torch.inference_mode(False):
            Tensor.data.__set__(self, new.clone())  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def detach(self) -> Self:
        return plain(self).as_subclass(type(self))

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = plain(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))


class ReadOnly(Watched):
    """Floats worked out from stored integers. A write to them, or to a view of them, would be lost."""

    REFUSAL = (
        "this tensor is a read-only copy of stored integers, so a write to it would be lost; to change a weight, "
        "change the base model and convert it again, and to change a cache, start with a DynamicCache"
    )

    @Watched.data.setter  # type: ignore[attr-defined, untyped-decorator]
    def data(self, new: Tensor) -> None:
        raise BadInput(self.REFUSAL)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.DisableTorchFunctionSubclass():
            given = (*args, *(kwargs or {}).values())
            ours = [x for one in given for x in (one if type(one) in (list, tuple) else [one]) if isinstance(x, cls)]
            before = list(map(_writes, ours))
            result = function(*args, **kwargs or {})
            if list(map(_writes, ours)) != before:
                raise BadInput(cls.REFUSAL)

            def guarded(y: Any) -> Any:
                has_storage = isinstance(y, Tensor) and y.layout == torch.strided
                is_view = has_storage and any(y.untyped_storage() is x.untyped_storage() for x in ours)
                return cls.of(y) if is_view else y

            return tuple(map(guarded, result)) if type(result) is tuple else guarded(result)
