"""Runs the torch module beside its captured graph, to settle what the exporter cannot say."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ....sparse_ops import BadInput, stable_randn
from ..importer.guards import Axis
from ..importer.importing import OnnxModule
from .torch_export import Flat, Result

Outcome = tuple[Result, Sequence[Tensor]]

GROSS, NOISE = 0.01, 1e-5  # a relative error that rounding does not explain, and an absolute one that it does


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
    """Afterwards its attributes and buffers are as they were. A Swin that saw a small image keeps small windows."""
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


def _close(ours: Tensor, stock: Tensor, tolerance: float, noise: float = 0.0) -> bool:
    if (ours.dtype, ours.shape) != (stock.dtype, stock.shape):
        return False
    if not stock.is_floating_point():
        return torch.equal(ours, stock)
    finite = stock.isfinite()
    ours, stock = ours[finite].double(), stock[finite].double()
    return bool(ours.dist(stock) <= tolerance * stock.norm() + noise * math.sqrt(len(stock)))


def _tolerance(flat: Flat, outputs: Sequence[Tensor]) -> float:
    """Half the digits of the module's least precise type."""
    dtypes = {torch.float32, *(x.dtype for x in (*flat.parameters(), *outputs) if x.is_floating_point())}
    return math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes))


def _alike(flat: Flat, first: Outcome | None, second: Outcome | None) -> bool:
    if first is None or second is None or first[0] != second[0]:
        return False
    tolerance = _tolerance(flat, second[1])
    return all(_close(ours, stock, tolerance) for ours, stock in zip(first[1], second[1], strict=True))


def _variants(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """An example is often all ones or zeros, on which different code gives the same result."""
    yield tensors
    if any(x.is_floating_point() for x in tensors):
        yield [stable_randn(x.shape, i).to(x) if x.is_floating_point() else x for i, x in enumerate(tensors)]


@torch.no_grad()
def _run(copy: OnnxModule, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return copy.run(dict(zip(copy.input_names, tensors, strict=True)))


def agrees(flat: Flat, copy: OnnxModule, result: Result, tensors: Sequence[Tensor], training: bool | None) -> bool:
    """Whether the copy gives what the module does, in their present modes if `training` is None."""
    was_training = copy.training
    try:
        _set_mode(copy, training)
        for variant in _variants(tensors):
            if (expected := stock_outcome(flat, variant, training)) is None:
                return variant is not tensors
            if not _alike(flat, (result, _run(copy, variant)), expected):
                return False
    except BadInput:
        return False
    finally:
        _set_mode(copy, was_training)
    return True


def is_mistranslated(flat: Flat, copy: OnnxModule, tensors: Sequence[Tensor]) -> bool:
    """Whether the copy's floats are far from the module's: torch's exporter passes over some arguments in silence.

    It tries the example, with seeded floats where its own are all alike.
    """
    *_, varied = _variants(tensors)
    telling = [x if len(x.unique()) > 1 else seeded for x, seeded in zip(tensors, varied, strict=True)]
    if (expected := stock_outcome(flat, telling)) is None:
        return False
    try:
        found = _run(copy, telling)
    except BadInput:  # it will say so to the user too, if their input is like this
        return False
    tolerance = max(GROSS, 2 * _tolerance(flat, expected[1]))
    floats = (pair for pair in zip(found, expected[1], strict=True) if pair[1].is_floating_point())
    return not all(_close(ours.to(stock.dtype), stock, tolerance, NOISE) for ours, stock in floats)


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
