"""Any torch model as a reproducible one, by way of its ONNX export."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...sparse_ops import BadInput
from .importing import Learnable, OnnxModule, from_onnx

OPSET = 20  # named, so that a new default in torch does not change the graph, and with it the bits


def _bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BadInput(f"the arguments do not fit the module's forward: {error}") from error


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """The leaves of a call's arguments, under names that do not depend on how they were passed."""
    leaves = pytree.tree_flatten_with_path(dict(bound.arguments))[0]
    parts = ([str(getattr(key, "key", getattr(key, "idx", key))) for key in path] for path, _ in leaves)
    return {".".join(names): leaf for names, (_, leaf) in zip(parts, leaves, strict=True) if leaf is not None}


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.leaves, self.layout = pytree.tree_flatten((args, kwargs))
        self.seen: Any = lambda result: None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten(
            [next(given) if isinstance(x, Tensor) else x for x in self.leaves], self.layout
        )
        leaves, layout = pytree.tree_flatten(self.model(*args, **kwargs))
        self.seen(([Ellipsis if isinstance(x, Tensor) else x for x in leaves], layout))
        return tuple(x for x in leaves if isinstance(x, Tensor))


class Reproducible(OnnxModule):
    """It takes and gives what the torch model did. Arguments that are not tensors are fixed."""

    call_signature: inspect.Signature
    fixed: dict[str, Any]
    result: tuple[list[Any], pytree.TreeSpec]  # its leaves, with ... for each tensor

    @torch.compiler.disable
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(_bind(self.call_signature, args, kwargs))
        feeds = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        for name in given.keys() - feeds.keys():
            if given[name] != self.fixed.get(name):
                raise BadInput(f"{name} is {given[name]!r}, but the module was made with {self.fixed.get(name)!r}")
        outputs, (leaves, layout) = iter(self.run(feeds)), self.result
        return pytree.tree_unflatten([next(outputs) if x is Ellipsis else x for x in leaves], layout)


@contextmanager
def _exportable(model: nn.Module) -> Iterator[None]:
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
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        for config, key, value in changes:
            setattr(config, key, value)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)
        for config, key, value in before:
            setattr(config, key, value)


def _drop_prefix(graph: Any) -> None:
    """So that initializers have the names of the model's own parameters."""
    for name, value in list(graph.initializers.items()):
        value.name = name.removeprefix("model.")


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
    `learnable_parameters` are as for `from_onnx`, but True means those that `module` trains.
    """
    args = (example_args,) if isinstance(example_args, Tensor) else tuple(example_args)
    kwargs, signature = dict(example_kwargs or {}), inspect.signature(module.forward)
    # Copied, so that two arguments are never one tensor, which the exporter would take for one input.
    call = _bind(signature, *pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs)))
    given, flat, results = _by_name(call), _Flat(module, call.args, call.kwargs), []
    flat.seen, flat.training = lambda result: results.append(result), module.training
    tensors = tuple(x for x in flat.leaves if isinstance(x, Tensor))
    names = {id(x): name for name, x in given.items()}
    shapes = (tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors),) if dynamic else None
    with TemporaryDirectory(prefix="samebits-") as folder, _exportable(module):
        try:
            # The optimiser would fold constants with this machine's own exp, sqrt and matmul.
            program = torch.onnx.export(
                flat,
                tensors,
                input_names=[names[id(x)] for x in tensors],
                dynamic_shapes=shapes if tensors else None,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = (str(error.__cause__ or error).strip().splitlines() or [""])[0]
            fused = getattr(getattr(module, "config", None), "_attn_implementation", None) not in (None, "eager")
            hint = ' Try loading it with attn_implementation="eager".' if fused else ""
            raise BadInput(f"torch cannot export this {type(module).__name__}: {cause}{hint}") from error
        assert program is not None
        if odd := [x for x in results[-1][0] if not isinstance(x, type(...) | int | float | str | None)]:
            raise BadInput(f"the module returns a {type(odd[0]).__name__}, which torch cannot take apart into tensors")
        _drop_prefix(program.model.graph)
        if learnable_parameters is True:
            trained = (name for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad)
            learnable_parameters = [name for name in trained if name in program.model.graph.initializers]
        program.save(path := Path(folder, "model.onnx"), external_data=True)
        device = next((x.device for x in (*tensors, *module.parameters())), torch.device("cpu"))
        try:
            copy = from_onnx(path, learnable_parameters, device)
        except BadInput as error:
            raise BadInput(str(error).replace(str(path), type(module).__name__)) from error
    copy.__class__ = Reproducible
    assert isinstance(copy, Reproducible)
    copy.call_signature, copy.result = signature, results[-1]
    copy.fixed = {name: x for name, x in given.items() if not isinstance(x, Tensor)}
    return copy.train(module.training)
