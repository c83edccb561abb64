"""A packed matrix as a module: its stored tensors are buffers, and what the kernels read is derived from them."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .backend import Value, ops
from .errors import BadInput
from .exact import Checked, Tensors
from .packed import Packed, check_form, with_slack
from .watched import ReadOnly, Watched, plain

STORED = ("values", "scales", "mask", "multipliers")

_owners = WeakIdKeyDictionary()  # from the values of a `Matrix.packed` to a weak reference to that matrix


def up_to_date(packed: Packed) -> Packed:
    """Compiled code cannot look for edits, so the operator that it calls asks the matrix."""
    owner = _owners.get(packed.values, lambda: None)()
    return packed if owner is None else owner.packed


def check_ids(ids: Tensor, rows: int) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise BadInput(f"token ids must be int64 or int32, not {ids.dtype}")
    for token in ids.flatten().tolist():
        if not 0 <= token < rows:
            raise BadInput(f"token id {token} is outside the vocabulary of {rows}")


class Matrix(Checked):
    values: Tensor
    scales: Tensor

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.rows, self.columns = packed.rows, packed.columns
        self._hold(packed)

    def _hold(self, packed: Packed) -> None:
        """Makes a checked matrix's tensors the buffers."""
        held: dict[str, Any] = {name: Watched.of(x) for name in STORED if (x := getattr(packed, name)) is not None}
        held["values"] = self._with_slack(held["values"])
        self._buffers.update(held)
        self._use(packed._replace(**held))

    @torch.inference_mode(False)
    def _with_slack(self, values: Tensor) -> Tensor:
        return Watched.of(with_slack(Watched.of(values), self.columns))

    def check_tensors(self, tensors: Tensors) -> Packed:
        check_form("scales", tensors.get("scales"), torch.float32, self._packed.rows)
        if tensors.get("values") is None:
            raise BadInput("values is missing")
        return Packed.checked(self.columns, *(tensors.get(name) for name in STORED))  # type: ignore[arg-type]

    def _check_again(self) -> None:
        self._buffers.update({name: Watched.of(x) for name, x in self._buffers.items() if x is not None})
        self._use(self.check_tensors(self._tensors()).to(self.scales.device))

    def _use(self, checked: Packed) -> None:
        aliases: dict[str, Any] = {name: plain(x) for name in STORED if (x := getattr(checked, name)) is not None}
        self._packed: Packed = checked._replace(**aliases)
        self.runs = checked.runs
        self._floats: weakref.ref[Tensor] | None = None
        _owners[self._packed.values] = weakref.ref(self)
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

    def lookup(self, ids: Value) -> Value:
        return ops(ids).embed(ids, self.packed)

    @property
    def bits(self) -> int:
        return 8 * self.values.element_size()

    @property
    def stored(self) -> int:
        """How many values it stores: the non-zeros, if it is sparse."""
        return self.values.numel()

    @property
    def nbytes(self) -> int:
        """As stored."""
        return sum(x.nbytes for x in self.buffers())

    def to_dense(self) -> Tensor:
        packed = self.packed.stored_on(self.device)
        return packed.integers().float() * packed.scales[:, None]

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
        stored: dict[str, Any] = {name: self._tensors().get(name) for name in STORED}
        return derived._replace(**stored)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.check_edits()
        device = fn(self.scales.new_empty(0)).device
        if device != self.device:
            self._hold(self._from_buffers(self._packed)._replace(runs=None).to(device))
        elif device.type == "cpu":  # not a move: `share_memory`, say
            super()._apply(fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Each tensor once. It is checked here, so that a copy need not be."""
        self.check_edits()
        return super().__getstate__() | {"_packed": self._packed._replace(**dict.fromkeys(STORED)), "_floats": None}  # type: ignore[arg-type]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._from_buffers(self._packed))
