"""How weights are stored. A format owns its tensors, its checks and its integers."""

from collections.abc import Collection

from torch import Tensor

from ..errors import BadInput
from .dense import Dense8, Dense16
from .grouped import Grouped
from .low_bit import Coded, Int8
from .packed import Packed, Tensors
from .sparse import Sparse8, Sparse16, SparseFp8

FORMATS: dict[int, type[Packed]] = {
    x.TAG: x for x in (Dense16, Sparse16, Dense8, Sparse8, Int8, Coded, Grouped, SparseFp8)
}


def stored_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """Those of `names` that belong to the matrix `prefix`, by their names within it."""
    parts = dict.fromkeys(part for kind in FORMATS.values() for part in kind.STORED)
    return {part: name for part in parts if (name := f"{prefix}.{part}") in names}


def format_of(parts: Collection[str]) -> type[Packed]:
    """The one that stores just these tensors."""
    nearest = min(FORMATS.values(), key=lambda kind: len({*kind.STORED} ^ {*parts}))
    if odd := {*nearest.STORED} ^ {*parts}:
        raise BadInput(f"the tensor {min(odd)} {'has no place in it' if min(odd) in parts else 'is missing'}")
    return nearest


def checked(columns: int, stored: Tensors) -> Packed:
    return format_of(stored).checked(columns, stored)


def plain_format(sparse: bool, bits: int) -> type[Packed]:
    """The oldest format of that width, among those that need no calibration."""
    choices = {x.BITS: x for x in reversed(FORMATS.values()) if sparse == x.SPARSE and issubclass(x, Dense16)}
    if bits not in choices:
        raise BadInput(f"bits must be {' or '.join(map(str, sorted(choices)))}, not {bits}")
    return choices[bits]


def quantise(weight: Tensor, sparse: bool, bits: int = 16) -> Packed:
    return plain_format(sparse, bits).quantise(weight)
