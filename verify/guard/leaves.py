"""Takes any result apart into tensors and plain values, each under a path of its own."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, MappingView, Set
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache

from ...convert.digest import tensor_digest

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
LONGEST_ITERATOR = 2**20
CACHE_COUNTERS = ("cumulative_length", "_sliding_window_tensor")

Parts = list[tuple[str, Any]]  # each with what it adds to the path


@dataclass(frozen=True)
class Kind:
    """Stands for a container, so that its type counts, and an empty one too."""

    name: str

    def __repr__(self) -> str:
        return f"a {self.name}"


class Opaque(Kind):
    """Stands for a value whose contents cannot be seen."""


def attributes(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, apart from any that only repeat an item."""
    state: Any = object.__getstate__(value)
    found = {name: x for part in (state if isinstance(state, tuple) else [state]) for name, x in (part or {}).items()}
    if "<locals>" in type(value).__qualname__:  # a class that a function made can carry its results
        found = {name: x for name, x in vars(type(value)).items() if _holds_tensors(x)} | found
    items = dict(value) if isinstance(value, dict) else {}
    return {name: x for name, x in found.items() if name not in items or items[name] is not x}


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Cache) or any(isinstance(x, Tensor | np.ndarray) for x in tree_leaves(value))


def added_attributes(value: Any) -> dict[str, Any]:
    """Without the private notes that libraries leave on their own objects."""
    found = attributes(value).items()
    return {name: x for name, x in found if x is not None and (not name.startswith("_") or _holds_tensors(x))}


def cache_states(cache: Cache) -> list[dict[str, Any]]:
    """Each layer's keys, values and other tensors, such as a recurrent state; and then any that the cache holds."""

    def others(holder: Any, *known: str) -> dict[str, Any]:
        return {name: x for name, x in sorted(vars(holder).items()) if name not in known and _holds_tensors(x)}

    layers = [
        {name: getattr(layer, name, None) for name in ("keys", "values")}
        | others(layer, "keys", "values", *CACHE_COUNTERS)
        for layer in vars(cache).get("layers", ())
    ]
    return [*layers, own] if (own := others(cache, "layers")) else layers


def _extents(cache: Cache) -> Parts:
    """A sliding layer has seen more tokens than it keeps."""
    layers = [x for x in vars(cache).get("layers", ()) if hasattr(x, "get_seq_length")]
    return [(".lengths", [(int(x.get_seq_length()), getattr(x, "sliding_window", None)) for x in layers])]


def _numbered(items: Any) -> Parts:
    return [(f"[{index}]", item) for index, item in enumerate(items)]


def _entries(mapping: Mapping[Any, Any]) -> Parts:
    if not all(type(key) in PLAIN for key in mapping):  # whose text might be an address, or another key's
        return [(".items()", list(mapping.items()))]
    parts = [(f".{key}" if type(key) is str and key.isidentifier() else f"[{key!r}]", x) for key, x in mapping.items()]
    return [*parts, (".keys()", Kind(f"list {list(mapping)}"))] if isinstance(mapping, OrderedDict) else parts


def _set_order(item: Any) -> str:
    return repr([tensor_digest(x) if isinstance(x, Tensor) else x for x in leaves(item).values()])


def _array(value: Any) -> Parts:
    array = np.asarray(value)
    if array.dtype.kind in "biufc" and array.dtype.char not in "gG":  # torch has no long double
        return [("[...]", torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")))]
    if array.dtype.char in "gG":
        return [("[...]", [Kind(repr(x)) if x == x else float("nan") for x in array.flat]), (".shape", array.shape)]
    return [("[...]", array.tolist()), (".dtype", str(array.dtype)), (".shape", array.shape)]


def _items(value: Any) -> Parts | None:
    """None if it is no container."""
    if isinstance(value, Mapping):
        return _entries(value)
    if isinstance(value, list | tuple | deque | MappingView):
        return _numbered(value) + [
            (f".{name}", getattr(value, name)) for name in ("_fields", "maxlen") if hasattr(value, name)
        ]
    if isinstance(value, Set):
        return _numbered(sorted(value, key=_set_order))
    if isinstance(value, np.ndarray | np.generic):
        return _array(value)
    if isinstance(value, memoryview):
        return [(".tobytes()", value.tobytes())]
    return None


def _pickled(value: Any) -> Parts | None:
    """What a copy would be made from, which includes the state that a C type keeps. None if there can be no copy."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return None
    if isinstance(reduced, str):  # the name of a global
        return [(".__reduce__()", reduced)]
    methods = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
    if all(getattr(type(value), name, None) is getattr(object, name, None) for name in methods):
        return [(f".{name}", x) for name, x in attributes(value).items()]
    state = [list(x) if isinstance(x, Iterator) else x for x in reduced[1:]]
    return [*((f".{name}", x) for name, x in added_attributes(value).items()), (".__reduce__()", state)]


def _tensor(value: Tensor) -> tuple[Any, Parts]:
    added = [(f".{name}", x) for name, x in added_attributes(value).items()]
    if value.is_nested:
        return Kind("nested tensor"), [*_numbered(value.unbind()), *added]
    if value.is_quantized:
        return Kind(f"tensor of {value.dtype}"), [(".dequantize()", value.dequantize()), *added]
    return Opaque("tensor with no data") if value.is_meta else value, added


def _split(value: Any, consume: bool) -> tuple[Any, Parts]:
    """The leaf that stands for it, and what it holds."""
    name = type(value).__name__
    if type(value) in PLAIN or isinstance(value, Kind | Enum):
        return value, []
    if isinstance(value, Tensor):
        return _tensor(value)
    if isinstance(value, type | ModuleType) or (isinstance(value, FunctionType) and "<" not in value.__qualname__):
        return Kind(f"reference to {getattr(value, '__qualname__', value.__name__)}"), []
    if isinstance(value, Cache):  # of any class, since they stand in for each other
        return Kind("cache"), [*_numbered(cache_states(value)), *_extents(value)]
    if isinstance(value, Iterator):
        items = list(islice(value, LONGEST_ITERATOR)) if consume else None
        return (Opaque(name), []) if items is None or len(items) == LONGEST_ITERATOR else (Kind(name), _numbered(items))
    if (parts := _items(value)) is not None:
        return Kind(name), [*parts, *((f".__getattribute__({key!r})", x) for key, x in attributes(value).items())]
    if isinstance(value, Number) and value != value:
        return float("nan"), []
    if (parts := _pickled(value)) is None:
        return Opaque(name), []
    return Kind(f"method {value.__name__}" if isinstance(value, BuiltinFunctionType) else name), parts


def leaves(value: Any, consume: bool = False) -> dict[str, Any]:
    """By path, a container after its contents. An iterator is `Opaque` unless it may be used up."""
    found: dict[str, Any] = {}

    def visit(item: Any, path: str, around: dict[int, str]) -> None:
        if id(item) in around:
            found[path] = Kind(f"reference back to '{around[id(item)]}'")
            return
        leaf, parts = _split(item, consume)
        for step, part in parts:
            visit(part, path + step, around | {id(item): path})
        found[path] = leaf

    visit(value, "", {})
    return found
