"""`Verify`: runs any torch model before and after a change, and raises if its outputs moved."""

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from ...sparse_ops import seeded
from .compare import Difference, copied, first_difference, first_nan, snapshot
from .leaves import Kind, Opaque, leaves
from .tracing import Trace, first_divergence, tracing

T = TypeVar("T")


class VerificationError(AssertionError):
    """`module` is the first whose output differed, where one is known."""

    def __init__(self, message: str, module: str | None = None, difference: Difference | None = None) -> None:
        super().__init__(message)
        self.module, self.difference = module, difference


@dataclass(frozen=True)
class _Result:
    output: dict[str, Any]
    trace: Trace
    gradients: dict[str, Tensor | None]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _home(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


@contextmanager
def _borrowed(model: nn.Module, device: torch.device | str | None, eval_mode: bool) -> Iterator[None]:
    """Afterwards each module has the mode, device and buffers (such as running statistics) that it has now."""
    home, modes = _home(model), [(module, module.training) for module in model.modules()]
    if device is not None:
        model.to(device)
    buffers = [(m, name, x, x.clone()) for m in model.modules() for name, x in m.named_buffers(recurse=False)]
    try:
        if eval_mode:
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
        with torch.no_grad():
            for module, name, buffer, saved in buffers:
                module._buffers[name] = buffer
                if buffer.layout == torch.strided and not torch.equal(buffer, saved):
                    buffer.resize_as_(saved).copy_(saved)
        if device is not None:
            model.to(home)


def _gradients(output: dict[str, Any], sources: dict[str, Tensor]) -> dict[str, Tensor | None]:
    """Of a seeded mix of the outputs, since a plain sum is constant after a softmax. `.grad` is untouched."""
    ends = {path: x for path, x in output.items() if isinstance(x, Tensor) and x.requires_grad}
    if not ends or not sources:
        raise VerificationError("backward=True, but no output depends on anything that has a gradient")
    mixes = [seeded.uniform(tuple(x.shape), path).to(x) for path, x in ends.items()]
    found = torch.autograd.grad(list(ends.values()), list(sources.values()), mixes, allow_unused=True)
    return {name: snapshot(gradient)[""] for name, gradient in zip(sources, found, strict=True)}


def _check_comparable(output: dict[str, Any]) -> None:
    for path, leaf in output.items():
        if isinstance(leaf, Opaque):
            raise VerificationError(
                f"the output{path} is {leaf}, whose contents cannot be compared; wrap the model to return its values"
            )
    if not any(x.numel() if isinstance(x, Tensor) else not isinstance(x, Kind | None) for x in output.values()):
        raise VerificationError("the model returned nothing to compare")


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _tell_ranks(error: BaseException | None) -> None:
    """Raises if another rank failed. A rank with an error of its own goes on to raise that."""
    if _in_group():
        errors: list[str | None] = [None] * distributed.get_world_size()
        distributed.all_gather_object(errors, None if error is None else f"{type(error).__name__}: {error}")
        for rank, message in enumerate(errors):
            if message is not None and error is None:
                raise VerificationError(f"rank {rank} failed with {message}")


def _together(step: Callable[[], T]) -> T:
    try:
        result = step()
    except Exception as error:
        _tell_ranks(error)
        raise
    _tell_ranks(None)
    return result


class Verify(ContextDecorator):
    """`with Verify(model, inputs): change(model)`, or as a decorator. Bitwise, unless `rtol` or `atol` is given.

    `example_inputs` is one tensor, a tuple or list of positional arguments, or a mapping of keyword arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Any = (),
        example_kwargs: Mapping[str, Any] | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        device: torch.device | str | None = None,
        eval_mode: bool = True,
        enable: bool = True,
        backward: bool = False,
        seed: int = 0,
    ) -> None:
        self.model, self.rtol, self.atol, self.device, self.seed = model, rtol, atol, device, seed
        self.eval_mode, self.enable, self.backward = eval_mode, enable, backward
        if isinstance(example_inputs, Mapping):
            example_inputs, example_kwargs = (), {**example_inputs, **(example_kwargs or {})}
        positional = tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
        self.examples = (positional, dict(example_kwargs or {}))
        self._entered: list[tuple[Any, _Result]] = []  # a stack, since a decorated function may call itself

    def _inputs(self) -> Any:
        """A copy of the examples: rank 0's, under torch.distributed."""
        inputs = [copy.deepcopy(tree_map_only(Tensor, Tensor.detach, self.examples))]
        if not _in_group():
            return inputs[0]
        inputs = tree_map_only(Tensor, Tensor.cpu, inputs)
        distributed.broadcast_object_list(inputs, src=0)
        return tree_map_only(Tensor, lambda x: x.to(_home(self.model)), inputs[0])

    def _run(self, inputs: Any) -> _Result:
        with (
            _borrowed(self.model, self.device, self.eval_mode),
            _seeded(self.seed),
            torch.set_grad_enabled(self.backward),
        ):
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.device), copy.deepcopy(inputs))
            sources: dict[str, Tensor]
            sources = {f"parameter {name}": x for name, x in self.model.named_parameters() if x.requires_grad}
            if self.backward:
                floats = {
                    path: x
                    for path, x in leaves((*args, kwargs)).items()
                    if isinstance(x, Tensor) and x.is_floating_point()
                }
                sources |= {f"input {path}": x.requires_grad_() for path, x in floats.items()}
                args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # the model may work in place
            with tracing(self.model) as trace:
                output = leaves(self.model(*args, **kwargs), consume=True)
            _check_comparable(output)
            return _Result(copied(output), trace, _gradients(output, sources) if self.backward else {})

    def _compare(self, before: _Result, after: _Result) -> None:
        if difference := first_difference(before.output, after.output, self.rtol, self.atol):
            module, inner = first_divergence(before.trace, after.trace, self.rtol, self.atol) or (None, difference)
            where = (
                f"the first module that differs is {module}: {inner}; at the output" if module else "the output differs"
            )
            raise VerificationError(f"{where}: {difference}", module, inner)
        if (path := first_nan(after.output)) is not None:
            raise VerificationError(f"the output{path} holds NaN both before and after, which proves nothing")
        shared = [name for name in before.gradients if name in after.gradients]
        for name in reversed(shared):
            if difference := first_difference(
                {"": before.gradients[name]}, {"": after.gradients[name]}, self.rtol, self.atol
            ):
                module = name.removeprefix("parameter ").rpartition(".")[0] if name.startswith("parameter") else None
                raise VerificationError(f"the gradient of {name} differs: {difference}", module, difference)
        if self.backward and all(after.gradients[name] is None for name in shared):
            raise VerificationError("backward=True, but no parameter or input has a gradient both before and after")
        if source := first_nan({name: after.gradients[name] for name in shared}):
            raise VerificationError(f"the gradient of {source} holds NaN both before and after, which proves nothing")

    def __call__(self, function: Any) -> Any:
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_lazy(function) for is_lazy in lazy):
            raise TypeError("this function returns before its body has run; put `with Verify(...)` inside it")
        return super().__call__(function)

    def __enter__(self) -> Self:
        if self.enable:
            inputs = self._inputs()
            self._entered.append((inputs, _together(lambda: self._run(inputs))))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Literal[False]:
        if self.enable:
            inputs, before = self._entered.pop()
            _tell_ranks(error)
            if error is None:
                _together(lambda: self._compare(before, self._run(inputs)))
        return False
