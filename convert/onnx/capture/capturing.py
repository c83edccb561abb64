"""Any torch model as a reproducible one, by way of its ONNX export."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ....sparse_ops import BadInput
from ..importer.guards import Axis, Guards, size_of
from ..importer.importing import Learnable, OnnxModule, from_onnx
from .arguments import FixedArguments, bind, rearranged, tensor_names
from .torch_export import Assumptions, Flat, Result, axes_of, conditions_near, essential, export, exportable, shapes_of
from .trials import agrees, is_mistranslated, keeps_state, resized, same_function, stock_outcome, undone

MOST_TRIALS = 32  # of sets of axes, whose number doubles with each axis
MODES = {True: "training", False: "eval"}


class Reproducible(OnnxModule):
    """It takes and gives what the torch model did, and refuses a call for which its graph is not that model."""

    arguments: FixedArguments
    result: Result
    only_mode: bool | None  # the value that `training` must have

    @torch.compiler.disable
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.only_mode not in (None, self.training):
            raise BadInput(
                f"the copy is in {MODES[self.training]} mode, but was made in {MODES[not self.training]} mode, where "
                f"the module computes something else; call .train({self.only_mode}), or make a copy in this mode"
            )
        outputs, (leaves, layout) = iter(self.run(self.arguments.feeds(args, kwargs))), self.result
        return pytree.tree_unflatten([next(outputs) if x is Ellipsis else x for x in leaves], layout)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _subsets(items: Sequence[Any], sizes: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    return islice(chain.from_iterable(combinations(items, size) for size in sizes), MOST_TRIALS)


def _plans(flat: Flat, example: Sequence[Tensor]) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """The axes to widen and those to leave free, best first.

    The exporter takes a free axis to be longer than 1. So a shorter one is either widened to 2, or fixed.
    """
    axes = axes_of(shapes_of(example))
    short = [(index, axis) for index, axis in axes if example[index].shape[axis] < 2]
    long = [axis for axis in axes if axis not in short]
    # A batch or a length is usually the same axis of every input.
    places = sorted({axis for _, axis in short})
    together = (tuple(x for x in short if x[1] in some) for some in _subsets(places, range(len(places), 0, -1)))
    choices = dict.fromkeys(chain(together, _subsets(short, range(len(short), 0, -1))))
    runs = (list(wide) for wide in choices if stock_outcome(flat, resized(example, dict.fromkeys(wide, 2))))
    yield from ((wide, long + wide) for wide in islice(runs, 2))
    yield [], long
    # These are for a size that is 1 further inside, such as an image's after the last pooling.
    batch = [axis for axis in axes if axis[1] == 0]
    yield [axis for axis in batch if axis in short], batch


def _name_initializers(graph: Any) -> dict[str, str]:
    """Gives them the names of the model's own parameters, unless an input or a node has taken one. By those names."""
    taken = {x.name for x in (*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs))}
    names = {}
    for name, value in list(graph.initializers.items()):
        own = name.removeprefix("model.")
        names[own] = value.name = name if own in taken else own
    return names


def _read(flat: Flat, program: Any, learnable: Learnable, device: torch.device) -> Reproducible:
    module, result = flat.model, flat.last_result()
    if odd := [x for x in result[0] if not isinstance(x, type(...) | int | float | str | None)]:
        raise BadInput(f"the module returns a {type(odd[0]).__name__}, which torch cannot take apart into tensors")
    names = _name_initializers(program.model.graph)
    if learnable is True:
        trained = (name for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad)
        learnable = [names[name] for name in trained if name in names]
    with TemporaryDirectory(prefix="samebits-") as folder:
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        try:
            copy = from_onnx(path, learnable, device)
        except BadInput as error:
            raise BadInput(str(error).replace(str(path), type(module).__name__)) from error
    copy.__class__ = Reproducible
    assert isinstance(copy, Reproducible)
    copy.result = result
    return copy.train(module.training)


def _has_dropout(copy: Reproducible) -> bool:
    return any(node.op_type == "Dropout" for node in copy.nodes.values())


def _guards(
    flat: Flat, copy: Reproducible, example: Sequence[Tensor], wide: Collection[Axis], assumed: Assumptions
) -> Guards:
    """The exporter's conditions, and sizes of 1 and 0 that they exclude but at which the graph is right all the same.

    Much code asks whether a batch or a length is 1 only to take a shortcut.
    """
    guards = Guards([assumed.conditions], [list(x.shape) for x in example])
    traced = resized(example, dict.fromkeys(wide, 2))
    mode = False if _has_dropout(copy) else None

    def admit(sizes: Mapping[Axis, int]) -> bool:
        tensors = resized(traced, sizes)
        if not guards.allow(shapes_of(tensors)) and agrees(flat, copy, copy.result, tensors, mode):
            # The other axes must lead both the graph's path and the shortcut where they led in this trial.
            conditions = assumed.conditions
            for index, axis in sizes:
                conditions = [x.replace(size_of((index, axis)), str(assumed.shapes[index][axis])) for x in conditions]
            with undone(flat):
                near = conditions_near(flat, tensors, [axis for axis in assumed.free if axis not in sizes])
            guards.regions.append(essential(near + conditions, shapes_of(tensors)))
        return guards.allow(shapes_of(tensors))

    if not wide or admit({(index, axis): example[index].shape[axis] for index, axis in wide}):
        groups = [axes for axes in assumed.tied.values() if axes[0] in assumed.free]
        # torch may tie a mask's length to the ids' only by a guard. They are then the same axis of two inputs.
        places = dict.fromkeys(axis for _, axis in assumed.free)
        groups += [axes for at in places if (axes := [x for x in assumed.free if x[1] == at]) not in groups]
        may_be_one = [axes for axes in groups if admit(dict.fromkeys(axes, 1))]
        for some in _subsets(may_be_one, range(2, len(may_be_one) + 1)):
            admit(dict.fromkeys(chain(*some), 1))
        for axes in groups:
            admit(dict.fromkeys(axes, 0))
    return guards


def _capture(
    flat: Flat, names: list[str], learnable: Learnable, wide: list[Axis], free: list[Axis]
) -> Reproducible | None:
    """None if the graph would not hold for the example itself."""
    example = _tensors(flat.leaves)
    traced = resized(example, dict.fromkeys(wide, 2))
    try:
        program = export(flat, traced, names, free)
    except BadInput:
        if wide:  # the fault may lie with our widening
            return None
        raise
    assumed = Assumptions(program.exported_program, shapes_of(traced))
    if not Guards([assumed.conditions], []).allow(assumed.shapes):
        return None
    for index, value in enumerate(program.model.graph.inputs):
        value.shape = type(value.shape)(
            [x if (index, axis) in assumed.free else traced[index].shape[axis] for axis, x in enumerate(value.shape)]
        )
    device = next((x.device for x in (*example, *flat.parameters())), torch.device("cpu"))
    copy = _read(flat, program, learnable, device)
    guards = _guards(flat, copy, example, wide, assumed)
    if not guards.allow(shapes_of(example)):
        return None
    copy.guards = guards
    guards.write(copy.skeleton)
    return copy


def _best_capture(flat: Flat, names: list[str], learnable: Learnable, dynamic: bool) -> Reproducible:
    for wide, free in _plans(flat, _tensors(flat.leaves)) if dynamic else ():
        if (copy := _capture(flat, names, learnable, wide, free)) is not None:
            return copy
    copy = _capture(flat, names, learnable, [], [])
    assert copy is not None
    return copy


def _takes_any_arrangement(flat: Flat, call: inspect.BoundArguments) -> bool:
    if not any(type(x) in (list, tuple, dict) and x for x in call.arguments.values()):
        return True
    other = inspect.BoundArguments(call.signature, {name: rearranged(x) for name, x in call.arguments.items()})  # type: ignore[arg-type]
    example, turned = _tensors(flat.leaves), Flat(flat.model, (other.args, other.kwargs))
    places = {id(x): i for i, x in enumerate(example)}
    return same_function(flat, turned, example, [places[id(x)] for x in _tensors(turned.leaves)])


def make_reproducible(
    module: nn.Module,
    example_args: Tensor | tuple[Any, ...] = (),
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
    args = (example_args,) if isinstance(example_args, Tensor) else tuple(example_args)
    # Copied, so that two arguments are never one tensor, which the exporter would take for one input.
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, dict(example_kwargs or {})))
    call = bind(inspect.signature(module.forward), args, kwargs)
    flat = Flat(module, (call.args, call.kwargs))
    if not isinstance(learnable_parameters, bool | str | None):
        learnable_parameters = list(learnable_parameters)  # it may be read more than once
    with exportable(module):
        if keeps_state(flat, _tensors(flat.leaves)):
            raise BadInput(
                f"this {type(module).__name__} gives another result each time it is called, but a graph keeps no "
                "state; call .eval() first, or make the state an argument and a result"
            )
        copy = _best_capture(flat, tensor_names(call), learnable_parameters, dynamic)
        if not (module.training and _has_dropout(copy)) and is_mistranslated(flat, copy, _tensors(flat.leaves)):
            raise BadInput(
                f"torch's ONNX export of this {type(module).__name__} is far from its result on the example. The "
                "exporter drops some arguments, such as divisor_override: try the module's parts to find which, and "
                "write that one in another way"
            )
        either_mode = agrees(flat, copy, copy.result, _tensors(flat.leaves), not module.training)
        copy.only_mode = None if either_mode else module.training
        copy.arguments = FixedArguments(call, _takes_any_arrangement(flat, call))
    return copy
