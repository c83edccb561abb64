"""Runs the torch module beside its captured graph, to settle what the exporter cannot say."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput, stable_randn
from .guards import Axis
from .importing import OnnxModule
from .tracing import Flat, Result

Outcome = tuple[Result, Sequence[Tensor]]


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Cut short or repeated, so that token ids and masks stay valid."""
    tensors = list(tensors)
    for (index, axis), size in sizes.items():
        x = tensors[index].movedim(axis, 0)
        x = x[torch.arange(size, device=x.device) % len(x)] if len(x) else x.new_zeros(size, *x.shape[1:])
        tensors[index] = x.movedim(0, axis).clone(memory_format=torch.contiguous_format)  # no view of anything
    return tensors


def _own(x: Any) -> Any:
    if isinstance(x, Tensor) and not isinstance(x, nn.Parameter):
        return x.detach().clone()
    if type(x) in (dict, OrderedDict):
        return type(x)((key, _own(item)) for key, item in x.items())
    return x.copy() if type(x) in (list, set) else x


@contextmanager
def undone(module: nn.Module) -> Iterator[None]:
    """Afterwards its attributes and buffers are as they were. A Swin that has seen a small image keeps small windows."""
    before = {part: part.__dict__ for part in module.modules()}
    try:
        for part, attributes in before.items():
            part.__dict__ = _own(attributes)
        yield
    finally:
        for part, attributes in before.items():
            part.__dict__ = attributes


def _set_mode(module: nn.Module, training: bool | None) -> None:
    """By the flags, since some modules' own `train` changes their weights."""
    if training is not None:
        for part in module.modules():
            part.training = training


def _call(flat: Flat, tensors: Sequence[Tensor]) -> Outcome | None:
    """None if the module fails. Torch's random numbers stay as they were."""
    gpus = {x.device for x in (*tensors, *flat.parameters()) if x.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            outputs = flat(*(x.clone() for x in tensors))
    except Exception:  # it is the user's code, on input that they did not choose
        return None
    return flat.last_result(), [y.clone() for y in outputs]


def stock_outcome(flat: Flat, tensors: Sequence[Tensor], training: bool | None = None) -> Outcome | None:
    with undone(flat):
        _set_mode(flat, training)
        return _call(flat, tensors)


def _close(ours: Tensor, stock: Tensor, tolerance: float) -> bool:
    if (ours.dtype, ours.shape) != (stock.dtype, stock.shape):
        return False
    if not stock.is_floating_point():
        return torch.equal(ours, stock)
    finite = stock.isfinite()
    ours, stock = ours[finite].double(), stock[finite].double()
    return bool(ours.dist(stock) <= tolerance * stock.norm())


def _alike(flat: Flat, first: Outcome | None, second: Outcome | None) -> bool:
    """To half the digits of the module's least precise type."""
    if first is None or second is None or first[0] != second[0]:
        return False
    dtypes = {torch.float32, *(x.dtype for x in (*flat.parameters(), *second[1]) if x.is_floating_point())}
    tolerance = math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes))
    return all(_close(ours, stock, tolerance) for ours, stock in zip(first[1], second[1], strict=True))


def _variants(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """An example is often all ones or zeros, on which different code gives the same result."""
    yield tensors
    if any(x.is_floating_point() for x in tensors):
        yield [stable_randn(x.shape, i).to(x) if x.is_floating_point() else x for i, x in enumerate(tensors)]


def agrees(flat: Flat, copy: OnnxModule, result: Result, tensors: Sequence[Tensor], training: bool | None) -> bool:
    """Whether the copy gives what the module does, in their present modes if `training` is None."""
    was_training = copy.training
    try:
        _set_mode(copy, training)
        for variant in _variants(tensors):
            if (expected := stock_outcome(flat, variant, training)) is None:
                return variant is not tensors
            with torch.no_grad():
                found = copy.run(dict(zip(copy.input_names, variant, strict=True)))
            if not _alike(flat, (result, found), expected):
                return False
    except BadInput:
        return False
    finally:
        _set_mode(copy, was_training)
    return True


def keeps_state(flat: Flat, tensors: Sequence[Tensor]) -> bool:
    """Whether one call changes what the next gives."""
    *_, varied = _variants(tensors)
    with undone(flat):
        first, second = _call(flat, varied), _call(flat, varied)
    return first is not None and not _alike(flat, second, first)


def same_function(flat: Flat, other: Flat, tensors: Sequence[Tensor], order: Sequence[int]) -> bool:
    """`other` takes the tensors in another order."""
    pairs = ((stock_outcome(flat, x), stock_outcome(other, [x[i] for i in order])) for x in _variants(tensors))
    return all(first is None or _alike(flat, second, first) for first, second in pairs)
