"""A packed matrix as a module: its stored tensors are buffers, and what the kernels read is derived from them."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .. import formats
from ..backends import ops
from ..backends.opaque import OWNERS
from ..batch import Value
from ..formats.packed import Packed, check_form, with_slack
from .exact import Checked, Tensors
from .watched import ReadOnly, Watched, plain


class Matrix(Checked):
    values: Tensor
    scales: Tensor

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.rows, self.columns = packed.rows, packed.columns
        self._hold(packed)

    def _hold(self, packed: Packed) -> None:
        """Makes a checked matrix's tensors the buffers."""
        held: dict[str, Tensor] = {name: Watched.of(packed.tensors[name]) for name in packed.STORED}
        held |= {name: self._with_slack(packed.tensors[name]) for name in packed.STREAMED}
        self._buffers.update(held)
        self._use(packed.holding(**held))

    @torch.inference_mode(False)
    def _with_slack(self, values: Tensor) -> Tensor:
        return Watched.of(with_slack(Watched.of(values), self.columns))

    def check_tensors(self, tensors: Tensors) -> Packed:
        check_form("scales", tensors.get("scales"), torch.float32, self._packed.rows)
        return formats.checked(self.columns, {name: x for name, x in tensors.items() if x is not None})

    def _check_again(self) -> None:
        self._buffers.update({name: Watched.of(x) for name, x in self._buffers.items() if x is not None})
        self._use(self.check_tensors(self._tensors()).to(self.scales.device))

    def _use(self, checked: Packed) -> None:
        self._packed: Packed = checked.holding(**{name: plain(checked.tensors[name]) for name in checked.STORED})
        self._floats: weakref.ref[Tensor] | None = None
        OWNERS[self._packed.values] = weakref.ref(self)
        self._note_checked()

    def _make_room(self, tensors: Tensors) -> None:
        """Another pattern may have another number of values."""
        if (values := tensors["values"]).shape != self.values.shape:
            self.values = self._with_slack(self.values.new_zeros(values.shape))

    @property
    def packed(self) -> Packed:
        self.check_edits()
        return self._packed

    @property
    def device(self) -> torch.device:
        return self._packed.scales.device

    def product(self, x: Value, bias: Tensor | None) -> Value:
        return ops(x).linear(x, self.packed, bias)

    def indexed(self, x: Value, routes: Value, bias: Tensor | None, experts: int) -> Value:
        return ops(x).indexed(x, routes, self.packed, bias, experts)

    def lookup(self, ids: Value) -> Value:
        return ops(ids).embed(ids, self.packed)

    @property
    def bits(self) -> int:
        return self._packed.bits

    @property
    def stored(self) -> int:
        return self.packed.stored

    @property
    def nbytes(self) -> int:
        """As stored."""
        return sum(x.nbytes for x in self.buffers())

    def to_dense(self) -> Tensor:
        return self.packed.stored_on(self.device).floats()

    def to_csr(self) -> Tensor:
        return self.to_dense().to_sparse_csr()

    def read_only(self) -> Tensor:
        """`to_dense`, and the same tensor for as long as someone holds it: that is how tied weights are told."""
        self.check_edits()
        floats = None if self._floats is None else self._floats()
        if floats is None or floats._version:
            floats = ReadOnly.of(self.to_dense())
            self._floats = weakref.ref(floats)
        return floats

    def extra_repr(self) -> str:
        return f"{self.rows}×{self.columns}, bits={self.bits}, density={self.stored / self.rows / self.columns:.3f}"

    def _from_buffers(self, derived: Packed) -> Packed:
        return derived.holding(**{name: self._tensors()[name] for name in derived.STORED})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.check_edits()
        device = fn(self.scales.new_empty(0)).device
        if device != self.device:
            self._hold(self._from_buffers(self._packed).to(device))
        elif device.type == "cpu":  # not a move: `share_memory`, say
            super()._apply(fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Each tensor once. It is checked here, so that a copy need not be."""
        self.check_edits()
        derived = {name: x for name, x in self._packed.tensors.items() if name not in self._packed.STORED}
        return super().__getstate__() | {"_packed": replace(self._packed, tensors=derived), "_floats": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """torch would copy the weights with their slack, and so they would stay in ordinary pages."""
        state, twin = self.__getstate__(), memo.setdefault(id(self), object.__new__(type(self)))
        for x in map(self.get_buffer, self._packed.STREAMED):
            if id(x) not in memo:
                memo[id(x)] = self._with_slack(plain(x).clone())
        twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._from_buffers(self._packed))
