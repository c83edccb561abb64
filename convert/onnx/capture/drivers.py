"""`generate` and `encode`, the methods that call a model again and again, each time in a different way.

Their own code runs, on a copy of the module in which every `forward` is an exact graph. A graph is captured when its
kind of call is first met, and reads the reproducible model's weights.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ....sparse_ops import BadInput
from ....sparse_ops.general import layers
from ..operators import OPERATORS
from ..operators.table import cast
from . import caches
from .arguments import plain
from .capturing import Captured, check_translation, plain_capture, tensors_in
from .torch_export import Flat, axes_of, exportable, shapes_of

# What users set on a module to steer those methods. The copy has its own.
SETTINGS = ("generation_config", "max_seq_length", "prompts", "default_prompt_name", "truncate_dim")
_capturing = threading.RLock()  # torch's exporter changes global state
_modes = threading.local()


def driver_names(module: nn.Module) -> tuple[str, ...]:
    if any(x.__name__ == "SentenceTransformer" for x in type(module).__mro__):
        return "encode", "encode_query", "encode_document"
    return ("generate",) if getattr(module, "can_generate", bool)() else ()


def _along(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, dtype=None, _stacklevel=0: cast(function(x.float(), dim), dtype or x.dtype)


def _normalize(x: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    norm = OPERATORS[f"ReduceL{p:g}"](x.float(), [dim])
    return cast(x / norm.clamp(min=eps), x.dtype)


# The sums that those methods make themselves, to rank beams, to sample, or to scale an embedding.
EXACT: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((functional.softmax, torch.softmax, Tensor.softmax), _along(layers.softmax)),
    **dict.fromkeys((functional.log_softmax, torch.log_softmax, Tensor.log_softmax), _along(layers.log_softmax)),
    functional.normalize: _normalize,
}


class _ExactSums(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return EXACT.get(function, function)(*args, **kwargs or {})


@contextmanager
def _outside(mode: TorchFunctionMode) -> Iterator[None]:
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> Any:
    """A deep copy that has these, by name, in the place of its own."""
    own = _named_tensors(module)
    memo = {
        id(own[name]): nn.Parameter(x.detach(), False) if isinstance(own[name], nn.Parameter) else x.detach()
        for name, x in tensors.items()
    }
    return deepcopy(module, memo)


class Drivers:
    def __init__(self, module: nn.Module, model: Captured) -> None:
        own = _named_tensors(module)
        held = {id(x): model.sources[name] for name, x in own.items() if name in model.sources}
        self.names, self.settings = driver_names(module), [x for x in SETTINGS if hasattr(module, x)]
        self.sources = {name: held[id(x)] for name, x in own.items() if id(x) in held}  # tied ones under each name
        try:
            self.skeleton = _with_tensors(module, {name: own[name].to("meta") for name in self.sources}).eval()
        except (TypeError, RuntimeError) as error:  # which is no reason to refuse its `forward`
            self.skeleton = f"its methods need a deep copy of the {type(module).__name__}, which failed: {error}"
        self.graphs: list[tuple[Any, Captured, dict[str, str]]] = []  # each with its kind of call, and what it borrows
        self._front: tuple[Any, Any] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_front": (None, None)}

    def _stock(self, model: Captured) -> Any:
        if isinstance(self.skeleton, str):
            raise BadInput(self.skeleton)
        weights = model.initializers
        return _with_tensors(self.skeleton, {name: weights[x] for name, x in self.sources.items()}).to(model.device)

    def _capture(self, model: Captured, path: str, call: Any, states: caches.States) -> tuple[Captured, dict[str, str]]:
        stock = self._stock(model)
        with torch.inference_mode(False), exportable(stock):
            given = call, [[x.to(stock.dtype) for x in part] for part in states]
            example = pytree.tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), given)
            flat = Flat(caches.WithStates(stock.get_submodule(path)), (example, {}))
            shapes = shapes_of(tensors_in(flat.leaves))
            free = [(index, axis) for index, axis in axes_of(shapes) if shapes[index][axis] > 1]
            graph = plain_capture(flat, [f"input.{index}" for index in range(len(shapes))], None, free)
            check_translation(flat, graph)
        # A 16-bit model's cache stays float32, as its keys and values do within one call.
        graph.leave_wide(pytree.tree_leaves(graph.rebuilt(range(len(graph.output_names)))[1]))
        names = {own: f"{path}.{name.removeprefix('module.')}".lstrip(".") for name, own in graph.sources.items()}
        borrowed = {own: self.sources[name] for own, name in names.items() if name in self.sources}
        graph.let_go_of(borrowed)
        return graph, borrowed

    def _graph(
        self, model: Captured, path: str, call: Any, states: caches.States
    ) -> tuple[Captured, dict[str, Tensor]]:
        """One that holds for this call, and what to give it."""
        leaves, layout = pytree.tree_flatten((call, states))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        kind = path, [(x.dtype, x.ndim) if isinstance(x, Tensor) else (type(x), x) for x in leaves], layout
        shapes = tuple(x.shape for x in tensors)
        fitting = (x[1:] for x in self.graphs if x[0] == kind and x[1].guards and x[1].guards.allow(shapes))
        if (found := next(fitting, None)) is None:
            with _capturing:
                self.graphs.append((kind, *(found := self._capture(model, path, call, states))))
        (graph, borrowed), weights = found, model.initializers
        given = dict(zip(graph.input_names, tensors, strict=True)) | {name: weights[x] for name, x in borrowed.items()}
        return graph if graph.device == model.device else graph.to(model.device), given

    def _forward(self, model: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
        with _outside(_modes.present):
            if not path and "generate" not in self.names and model.takes(args, kwargs):
                return model(*args, **kwargs)
            call, cache = caches.taken_out(plain((args, kwargs)))
            graph, given = self._graph(model, path, call, [] if cache is None else caches.states_of(cache))
            result, states = graph.rebuilt(graph.run_unchecked(given))
            return caches.put_back(result, caches.holding(states, cache)) if states else result

    def _front_of(self, model: Captured) -> Any:
        """The module with no code of its own left to run, but for those methods."""
        if self._front[0] != (state := (id(model), [x.data_ptr() for x in model.initializers.values()])):
            front = self._stock(model)
            for path, part in front.named_modules():
                part.forward = wraps(part.forward)(partial(self._forward, model, path))
                part._forward_hooks.clear()  # which are inside the graphs
                part._forward_pre_hooks.clear()
            self._front = state, front
        return self._front[1]

    def drive(self, model: Captured, method: str, /, *args: Any, **kwargs: Any) -> Any:
        front, outer = self._front_of(model), getattr(_modes, "present", None)
        if model.training and method == "generate":
            raise BadInput("the copy is in training mode; call .eval() before generate")
        if model.training:
            model.eval()  # as `encode` does to the module
        for name in self.settings:
            setattr(front, name, getattr(model, name))
        try:
            with torch.no_grad(), _ExactSums() as _modes.present:
                return getattr(front, method)(*args, **kwargs)
        finally:
            _modes.present = outer
