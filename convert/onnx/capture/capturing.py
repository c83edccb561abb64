"""One call of a torch model as an exact graph, by way of its ONNX export."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import onnx_ir
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ....sparse_ops import BadInput
from ..importer.guards import Axis, Guards, size_of
from ..importer.importing import Learnable, OnnxModule, from_onnx
from .torch_export import Assumptions, Flat, Result, axes_of, conditions_near, essential, export, shapes_of
from .trials import agrees, is_mistranslated, resized, stock_outcome, undone

MOST_TRIALS = 32  # of sets of axes, whose number doubles with each axis


class Captured(OnnxModule):
    result: Result
    sources: dict[str, str]  # the initializer that each of the module's parameters and buffers became

    def rebuilt(self, outputs: Sequence[Any]) -> Any:
        """In the structure that the module gave."""
        tensors, (leaves, layout) = iter(outputs), self.result
        return pytree.tree_unflatten([next(tensors) if x is Ellipsis else x for x in leaves], layout)


def tensors_in(tree: Any) -> list[Tensor]:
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


def _paths(layout: pytree.TreeSpec) -> Iterator[list[str]]:
    """To each leaf, by keys and fields where it has them, and else by places."""
    if layout.is_leaf():
        yield []
    keys: Any = getattr(layout.context, "_fields", layout.context)
    parts = layout.children()
    is_named = isinstance(keys, list | tuple) and len(keys) == len(parts) and all(type(x) in (str, int) for x in keys)
    for key, part in zip(keys if is_named else range(len(parts)), parts, strict=True):
        yield from ([str(key), *rest] for rest in _paths(part))


def _name_outputs(graph: Any, result: Result) -> None:
    """As the module's result names them. One without a name is `output`, or `output.0` and so on."""
    inner = (y for node in graph.all_nodes() for y in node.outputs)
    values = {x.name: x for x in (*inner, *graph.inputs, *graph.initializers.values())}
    paths = (path for leaf, path in zip(result[0], _paths(result[1]), strict=True) if leaf is Ellipsis)
    named = set()
    for place, path in enumerate(paths):
        name = ".".join(path if path and path[0] and not path[0].isdecimal() else ["output", *path])
        while name in values and (name in named or values[name].producer() is None):
            name += "_out"
        while name in values and values[name].name in values:  # an inner value gives way
            values[name].name += "_"
        graph.append(node := onnx_ir.node("Identity", [old := graph.outputs[place]]))
        (new,) = node.outputs
        new.name, new.type, new.shape = name, old.type, old.shape
        graph.outputs[place] = values[name] = new
        named.add(name)


def _read(flat: Flat, program: Any, learnable: Learnable, device: torch.device) -> Captured:
    module, result = flat.model, flat.last_result()
    if odd := [x for x in result[0] if not isinstance(x, type(...) | int | float | str | None)]:
        raise BadInput(f"the module returns a {type(odd[0]).__name__}, which torch cannot take apart into tensors")
    names = _name_initializers(program.model.graph)
    _name_outputs(program.model.graph, result)
    if learnable is True:
        trained = (name for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad)
        learnable = [names[name] for name in trained if name in names]
    with TemporaryDirectory(prefix="samebits-") as folder:
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        try:
            copy = from_onnx(path, learnable, device)
        except BadInput as error:
            raise BadInput(str(error).replace(str(path), flat.name)) from error
    copy.__class__ = Captured
    assert isinstance(copy, Captured)
    copy.result, copy.sources = result, names
    return copy.train(module.training)


def _has_dropout(copy: Captured) -> bool:
    return any(node.op_type == "Dropout" for node in copy.nodes.values())


def _add_short_sizes(
    guards: Guards, flat: Flat, copy: Captured, example: Sequence[Tensor], wide: Collection[Axis], assumed: Assumptions
) -> None:
    """The sizes of 1 and 0 that the exporter's conditions exclude, but at which the graph is right all the same.

    Much code asks whether a batch or a length is 1 only to take a shortcut.
    """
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


def _capture(
    flat: Flat, names: list[str], learnable: Learnable, wide: list[Axis], free: list[Axis], with_trials: bool = True
) -> Captured | None:
    """None if the graph would not hold for the example itself."""
    example = tensors_in(flat.leaves)
    traced = resized(example, dict.fromkeys(wide, 2))
    try:
        with undone(flat):  # or a tensor that the module notes while it is traced would stay in it, as a fake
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
    guards = Guards([assumed.conditions], [list(x.shape) for x in example])
    if with_trials:
        _add_short_sizes(guards, flat, copy, example, wide, assumed)
    if not guards.allow(shapes_of(example)):
        return None
    copy.guards = guards
    guards.write(copy.skeleton)
    return copy


def best_capture(flat: Flat, names: list[str], learnable: Learnable, dynamic: bool) -> Captured:
    """For as many shapes as can be shown to take the example's path."""
    for wide, free in _plans(flat, tensors_in(flat.leaves)) if dynamic else ():
        if (copy := _capture(flat, names, learnable, wide, free)) is not None:
            return copy
    return plain_capture(flat, names, learnable, [])


def plain_capture(flat: Flat, names: list[str], learnable: Learnable, free: list[Axis]) -> Captured:
    """For the shapes that the exporter itself allows, which takes no trials."""
    copy = _capture(flat, names, learnable, [], free, with_trials=False)
    return plain_capture(flat, names, learnable, []) if copy is None and free else cast(Captured, copy)


def check_translation(flat: Flat, copy: Captured) -> None:
    if not (flat.training and _has_dropout(copy)) and is_mistranslated(flat, copy, tensors_in(flat.leaves)):
        raise BadInput(
            f"torch's ONNX export of this {flat.name} is far from its result on the example. The "
            "exporter drops some arguments, such as divisor_override: try the module's parts to find which, and "
            "write that one in another way"
        )
