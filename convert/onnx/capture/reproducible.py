"""Any torch model as a reproducible one."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ....sparse_ops import BadInput
from ..importer.importing import Learnable
from .arguments import Call, FixedArguments, bind, plain, rearranged, tensor_names
from .capturing import Captured, best_capture, check_translation, tensors_in
from .drivers import Drivers, driver_names
from .torch_export import Flat, exportable
from .trials import agrees, keeps_state, same_function

MODES = {True: "training", False: "eval"}
DESCRIPTIONS = ("config", "main_input_name", "name_or_path", "dtype")


class Reproducible(Captured):
    """It takes and gives what the torch model did, and refuses a call for which its graph is not that model."""

    arguments: FixedArguments
    idle: dict[str, Any]  # arguments that may be given or left out
    only_mode: bool | None  # the value that `training` must have
    drivers: Drivers | None = None

    def _feeds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self.only_mode not in (None, self.training):
            raise BadInput(
                f"the copy is in {MODES[self.training]} mode, but was made in {MODES[not self.training]} mode, where "
                f"the module computes something else; call .train({self.only_mode}), or make a copy in this mode"
            )
        return self.arguments.feeds(*_essential(args, kwargs, self.idle))

    @torch.compiler.disable
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.rebuilt(self.run(self._feeds(args, kwargs)))

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            self.checked(self._feeds(args, kwargs))
        except BadInput:
            return False
        return True

    def can_generate(self) -> bool:
        return self.drivers is not None and "generate" in self.drivers.names

    def __getattr__(self, name: str) -> Any:
        if (drivers := self.__dict__.get("drivers")) is not None and name in drivers.names:
            return partial(drivers.drive, self, name)
        return super().__getattr__(name)


def _idle_arguments(module: nn.Module) -> dict[str, Any]:
    """Libraries pass a transformers model these, which only say what its config does during the capture."""
    if not hasattr(config := getattr(module, "config", None), "model_type"):
        return {}
    named = inspect.signature(module.forward).parameters
    idle = {"return_dict": getattr(config, "return_dict", True), "use_cache": False}
    return {name: x for name, x in idle.items() if name not in named or named[name].default is None}


def _essential(args: tuple[Any, ...], kwargs: Mapping[str, Any], idle: dict[str, Any]) -> Call:
    return plain((args, {name: x for name, x in kwargs.items() if name not in idle or x is not idle[name]}))


def _takes_any_arrangement(flat: Flat, call: inspect.BoundArguments) -> bool:
    if not any(type(x) in (list, tuple, dict) and x for x in call.arguments.values()):
        return True
    other = inspect.BoundArguments(call.signature, {name: rearranged(x) for name, x in call.arguments.items()})  # type: ignore[arg-type]
    example, turned = tensors_in(flat.leaves), Flat(flat.model, (other.args, other.kwargs))
    places = {id(x): i for i, x in enumerate(example)}
    return same_function(flat, turned, example, [places[id(x)] for x in tensors_in(turned.leaves)])


def make_reproducible(
    module: nn.Module,
    example_args: Tensor | Mapping[str, Any] | tuple[Any, ...] = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = True,
    learnable_parameters: Learnable = None,
) -> Reproducible:
    """A copy of `module` whose outputs are the same bytes on every device and thread count, and in any batch.

    Each axis of the inputs is left free where the model allows it, unless `dynamic` is False, which exports faster.
    The copy refuses shapes, other arguments and a mode for which the module would not run the captured code.
    `learnable_parameters` are as for `from_onnx`, but True means those that `module` trains.
    """
    args = (example_args,) if isinstance(example_args, Tensor | Mapping) else tuple(example_args)
    idle = _idle_arguments(module)
    # Copied, so that two arguments are never one tensor, which the exporter would take for one input.
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.detach().clone(), _essential(args, example_kwargs or {}, idle)
    )
    call = bind(inspect.signature(module.forward), args, kwargs)
    flat = Flat(module, (call.args, call.kwargs))
    if not isinstance(learnable_parameters, bool | str | None):
        learnable_parameters = list(learnable_parameters)  # it may be read more than once
    with exportable(module):
        if keeps_state(flat, tensors_in(flat.leaves)):
            raise BadInput(
                f"this {type(module).__name__} gives another result each time it is called, but a graph keeps no "
                "state; call .eval() first, or make the state an argument and a result"
            )
        copy = cast(Reproducible, best_capture(flat, tensor_names(call), learnable_parameters, dynamic))
        copy.__class__ = Reproducible
        check_translation(flat, copy)
        either_mode = agrees(flat, copy, copy.result, tensors_in(flat.leaves), not module.training)
        copy.only_mode = None if either_mode else module.training
        copy.idle = idle
        copy.arguments = FixedArguments(call, _takes_any_arrangement(flat, call))
    if hasattr(getattr(module, "config", None), "model_type"):
        copy.__dict__ |= deepcopy({name: getattr(module, name) for name in DESCRIPTIONS if hasattr(module, name)})
    if driver_names(module):
        copy.drivers = Drivers(module, copy)
        copy.__dict__ |= deepcopy({name: getattr(module, name) for name in copy.drivers.settings})
    return copy
