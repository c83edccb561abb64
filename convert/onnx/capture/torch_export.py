"""Runs torch's exporter, and reads what it assumed about the inputs' sizes. Its ONNX graphs leave that out."""

import copyreg
import io
import logging
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from itertools import chain
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ....sparse_ops import BadInput
from ..importer.guards import Axis, Shapes, holds, size_of
from .arguments import Call
from .translations import TRANSLATIONS

OPSET = 20  # named, so that a new default in torch does not change the graph, and with it the bits
SYMBOL = re.compile(r"\bs\d+\b")  # torch's name for the size of an input's axis

printed = PythonPrinter().doprint
Result = tuple[list[Any], pytree.TreeSpec]  # its leaves, with ... for each tensor

copyreg.pickle(type(pytree.treespec_leaf()), lambda _: (pytree.treespec_leaf, ()))  # whose own class warns


class Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.name = getattr(model, "shown_as", type(model).__name__)
        self.leaves, self.layout = pytree.tree_flatten(call)
        # Behind functions, because the exporter undoes changes to a module's attributes.
        results: list[Result] = []
        self.note_result, self.last_result = lambda result: results.append(result), lambda: results[-1]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(given) if isinstance(x, Tensor) else x for x in self.leaves], self.layout
        )
        leaves, layout = pytree.tree_flatten(self.model(*args, **kwargs))
        self.note_result(([Ellipsis if isinstance(x, Tensor) else x for x in leaves], layout))
        return tuple(x for x in leaves if isinstance(x, Tensor))


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """For a while, a transformers model keeps no cache, and its experts run without a Python loop."""
    configs = {id(x.config): x.config for x in model.modules() if hasattr(getattr(x, "config", None), "model_type")}
    changes: list[tuple[Any, str, Any]] = [
        (config, "use_cache", False) for config in configs.values() if getattr(config, "use_cache", False)
    ]
    changes += [
        (x.config, "_experts_implementation_internal", "batched_mm")
        for x in model.modules()
        if type(x).__name__.endswith("Experts") and hasattr(x, "config")
    ]
    before = [(config, key, getattr(config, key, None)) for config, key, _ in changes]
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "torch.export"))}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it is never exported, and it zeroes the padding
        for logger in levels:
            logger.setLevel(logging.CRITICAL)  # an export that fails is either reported, or only a trial
        for config, key, value in changes:
            setattr(config, key, value)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for logger, level in levels.items():
            logger.setLevel(level)
        for config, key, value in before:
            setattr(config, key, value)


@contextmanager
def _few_assumptions() -> Iterator[None]:
    """Keeps torch from assuming things that concern only its own kernels.

    It would unroll an LSTM, which fixes the length, and choose a convolution by whether the batch is below 16. And
    it would leave out a `.contiguous()` after attention, as T5 has, for the strides that its fused kernel gives.
    """
    from torch.export import _patches  # here, since the torch 2.10 of .ci/emulated lacks it

    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.backends.nnpack.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
        shape_settings.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        yield


def _dynamic_shapes(tensors: Sequence[Tensor], free: Collection[Axis]) -> Any:
    shapes = tuple({axis: Dim.AUTO for index, axis in free if index == i} for i in range(len(tensors)))
    return (shapes,) if free else None


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(x.shape) for x in tensors)


def export(flat: Flat, tensors: Sequence[Tensor], names: Sequence[str], free: Collection[Axis]) -> Any:
    """An ONNXProgram."""
    try:
        with _few_assumptions(), redirect_stderr(io.StringIO()):  # where it would print a failed graph
            return torch.onnx.export(
                flat,
                tuple(tensors),
                input_names=names,
                dynamic_shapes=_dynamic_shapes(tensors, free),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # the optimiser would fold constants with this machine's own exp, sqrt and matmul
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = (str(error.__cause__ or error).strip().splitlines() or [""])[0]
        fused = getattr(getattr(flat.model, "config", None), "_attn_implementation", None) not in (None, "eager")
        hint = ' Try loading it with attn_implementation="eager".' if fused else ""
        hint += (
            " With dynamic=False it may export for the example's shapes alone."
            if free and not hasattr(flat.model, "shown_as")
            else ""
        )
        raise BadInput(f"torch cannot export this {flat.name}: {cause}{hint}") from error


def _squeezed_sizes(program: ExportedProgram) -> Iterator[Any]:
    """The exporter takes it that none of these is 1, and alone among its choices, keeps no guard for that."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
                shape = node.args[0].meta["val"].shape
                axes = pytree.tree_leaves(node.args[1:]) or range(len(shape))
                yield from (shape[axis].node.expr for axis in axes if shape and isinstance(shape[axis], SymInt))


def axes_of(shapes: Shapes) -> list[Axis]:
    return [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]


def _pinned(shapes: Shapes, axes: Collection[Axis]) -> list[str]:
    return [f"{size_of((index, axis))} == {shapes[index][axis]}" for index, axis in axes]


def _recorded(environment: ShapeEnv) -> Iterator[str]:
    """Torch keeps what it assumed in three places: as ranges, as guards, and as assertions."""
    for symbol, bounds in environment.var_to_range.items():
        size = printed(environment.replace(symbol))
        if bounds.lower.is_Integer and bounds.lower > 1:
            yield f"{size} >= {bounds.lower}"
        if bounds.upper.is_Integer:
            yield f"{size} <= {bounds.upper}"
    guards: Iterable[Any] = chain(environment.guards, *environment.deferred_runtime_asserts.values())
    for guard in guards:
        yield printed(environment.replace(guard.expr))


class Assumptions:
    """Of one export, which was made at inputs of these shapes."""

    def __init__(self, program: ExportedProgram, shapes: Shapes) -> None:
        inputs = [x.meta["val"] for x in program.graph.find_nodes(op="placeholder")][-len(shapes) :]
        sizes = {(index, axis): inputs[index].shape[axis] for index, axis in axes_of(shapes)}
        symbolic = {axis: size.node for axis, size in sizes.items() if isinstance(size, SymInt)}
        self.shapes = shapes
        self.free = [axis for axis, x in symbolic.items() if not x.shape_env.bound_sympy(x.expr).is_singleton()]
        self.tied: dict[str, list[Axis]] = {}  # the axes of each symbol
        for axis, size in symbolic.items():
            if size.expr.is_Symbol:
                self.tied.setdefault(str(size.expr), []).append(axis)
        texts = _pinned(shapes, [axis for axis in sizes if axis not in self.free])
        texts += [f"{size_of(axis)} == {printed(symbolic[axis].expr)}" for axis in self.free]
        texts += [f"{size_of(axis)} >= 1" for axis in self.free]  # torch reasons so, whatever its ranges say
        texts += [f"{printed(size)} != 1" for size in _squeezed_sizes(program)]
        texts += _recorded(next(iter(symbolic.values())).shape_env) if symbolic else []
        self.conditions = essential(chain.from_iterable(map(self._conditions, texts)), shapes)

    def _conditions(self, text: str) -> list[str]:
        """In terms of the inputs' sizes. One that cannot be put so fixes the axes that it may concern."""
        if re.search(r"\bz?uf?\d+\b", text):  # a size that depends on the data, on which no Python code can branch
            return []
        symbols = SYMBOL.findall(text)
        if not self.tied.keys() >= set(symbols):
            return _pinned(self.shapes, axes_of(self.shapes))
        text = text.replace("torch.sym_float", "float").replace("torch._sym_sqrt", "math.sqrt")
        condition = SYMBOL.sub(lambda symbol: size_of(self.tied[symbol[0]][0]), text)
        try:
            holds(condition, self.shapes)
        except BadInput:
            return _pinned(self.shapes, [self.tied[symbol][0] for symbol in symbols])
        return [condition]


def essential(conditions: Iterable[str], shapes: Shapes) -> list[str]:
    """Without repeats, and without those that hold for any sizes at all."""
    return [
        x
        for x in dict.fromkeys(conditions)
        if not re.fullmatch(r"(\S+) == \1", x) and ("size" in x or not holds(x, shapes))
    ]


def conditions_near(flat: Flat, tensors: Sequence[Tensor], free: Collection[Axis]) -> list[str]:
    """Where the module's code takes the same path as for these tensors, if only the free axes change."""
    shapes = shapes_of(tensors)
    if not free:
        return _pinned(shapes, axes_of(shapes))
    try:
        with _few_assumptions():
            dynamic = _dynamic_shapes(tensors, free)
            program = torch.export.export(flat, tuple(tensors), dynamic_shapes=dynamic, strict=False)
    except Exception:  # they have no common base class, and without a trace only these very shapes are known
        return _pinned(shapes, axes_of(shapes))
    return Assumptions(program, shapes).conditions
