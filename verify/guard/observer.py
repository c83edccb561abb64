"""Records a module's real calls, to export it with and to hold the export to."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ..runtime import open_session, run_session
from .compare import first_difference, largest_errors, snapshot
from .leaves import Kind, Opaque, leaves


def _flatten_cache(cache: Any) -> tuple[list[Tensor | None], list[str]]:
    """An empty layer gives None twice, so that every call has the same number of leaves."""
    if any(type(layer) is not DynamicLayer for layer in cache.layers):
        raise TypeError("InputObserver takes a DynamicCache only if its layers are plain ones, with no sliding window")
    states = [x if layer.is_initialized else None for layer in cache.layers for x in (layer.keys, layer.values)]
    return states, [f"{kind}_{index}" for index in range(len(cache.layers)) for kind in ("key", "value")]


def _unflatten_cache(states: Any, names: list[str]) -> DynamicCache:
    cache, states = DynamicCache(), list(states)
    for keys, values in zip(states[::2], states[1::2], strict=True):
        cache.layers.append(layer := DynamicLayer())
        if isinstance(keys, Tensor):
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values, layer.is_initialized = keys, values, keys is not None
    return cache


def _flatten_cache_with_keys(cache: DynamicCache) -> tuple[list[tuple[Any, Any]], list[str]]:
    states, names = _flatten_cache(cache)
    return [(pytree.MappingKey(name), x) for name, x in zip(names, states, strict=True)], names


def _register_cache() -> None:
    """In place of transformers' own registration, which leaves out empty layers."""
    if DynamicCache in pytree.SUPPORTED_NODES:
        pytree._deregister_pytree_node(DynamicCache)
    pytree._private_register_pytree_node(
        DynamicCache,
        _flatten_cache,
        _unflatten_cache,
        serialized_type_name="transformers.cache_utils.DynamicCache",
        flatten_with_keys_fn=_flatten_cache_with_keys,
    )


def _completeness(call: Any) -> tuple[int, int]:
    return len(call.flat_list), sum(x is not None for x in call.flat_list)


def _unexported(result: Any, flat: list[Any]) -> str | None:
    """Why no graph's outputs can stand for the whole result, of which an export sees only `flat`."""
    if odd := [x for x in flat if not isinstance(x, Tensor | bool | int | float | None)]:
        return f"the module gave a {type(odd[0]).__name__}, which a graph's outputs cannot be compared with"
    exported = {id(x) for x in flat}
    for path, leaf in leaves(result).items():
        if isinstance(leaf, Opaque) or not (isinstance(leaf, Kind | None) or id(leaf) in exported):
            return f"the module's output{path} is left out of an export, so it cannot be compared"
    return None


def _errors(expected: list[Tensor], actual: list[Tensor], rtol: float, atol: float) -> dict[str, Any]:
    forms = [[(x.dtype, list(x.shape)) for x in outputs] for outputs in (expected, actual)]
    if forms[0] != forms[1] or not any(x.numel() for x in expected):
        return {"error": f"the module gave {forms[0]}, and the graph {forms[1]}"}
    errors = [largest_errors(one, other) for one, other in zip(expected, actual, strict=True)]
    absolute, relative = torch.tensor([row[:2] for row in errors], dtype=torch.float64).amax(0).tolist()  # keeps a NaN
    pair = snapshot(expected), snapshot(actual)
    problem = (
        "an output holds NaN"
        if any(x.isnan().any() for x in expected + actual)
        else first_difference(*pair, rtol, atol)
    )
    found = {
        "abs": absolute,
        "rel": relative,
        "ulps": max(row[2] for row in errors),
        "bitwise": not first_difference(*pair),
    }
    return found | {"SUCCESS": not problem, "error": str(problem or "")}


class InputObserver(torch.onnx.InputObserver):
    """torch's observer, which here also takes a `DynamicCache`, replays against a file, and fails on NaN.

    Creating one registers `DynamicCache` with torch's pytree, as the export needs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _register_cache()
        self._unexported: dict[int, str | None] = {}  # by call
        super().__init__(*args, **kwargs)

    @contextmanager
    def __call__(self, model: nn.Module, store_n_calls: int = 2**31, method_name: str = "forward") -> Iterator[Any]:
        """Records every call inside, or the first `store_n_calls`."""
        was_patched = method_name in vars(model)
        try:
            with super().__call__(model, store_n_calls, method_name):
                self.info.add_inputs = self._add_named_inputs  # type: ignore[method-assign, union-attr]
                self.info.add_outputs = self._add_outputs  # type: ignore[method-assign, union-attr, assignment]
                yield self
        finally:
            if not was_patched:  # torch leaves the bound method behind, which ties any copy to this module
                vars(model).pop(method_name, None)

    def _add_named_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """torch cannot export with dynamic shapes what goes into `**kwargs`. If that mattered, the replay shows it."""
        assert self.info is not None
        type(self.info).add_inputs(self.info, args, {x: kwargs[x] for x in self.info.signature_names if x in kwargs})
        # torch's pattern for the shapes is the first longest call, even one whose cache is still empty.
        self.info._best_candidate = max(self.info.inputs, key=_completeness)

    def _add_outputs(self, result: Any, latency: float) -> None:
        assert self.info is not None
        index, flat = len(self.info.flat_outputs), pytree.tree_leaves(result)
        self._unexported[index] = _unexported(result, flat)
        tensors = [torch.as_tensor(x) for x in flat if isinstance(x, Tensor | bool | int | float)]
        type(self.info).add_outputs(self.info, tuple(tensors), latency)

    def _replaced_method(self, *args: Any, **kwargs: Any) -> Any:
        assert self.info is not None
        try:
            return super()._replaced_method(*args, **kwargs)
        except Exception:  # torch would pair this call's inputs with the next one's outputs
            del self.info.inputs[len(self.info.flat_outputs) :]
            self.info._best_candidate = max(self.info.inputs, key=_completeness, default=None)
            raise

    def infer_arguments(self, index_or_args_or_kwargs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """By default those of the most complete call: an empty cache would be exported as always empty."""
        if index_or_args_or_kwargs is None and self.info is not None and self.info.inputs:
            index_or_args_or_kwargs = self.info.inputs.index(max(self.info.inputs, key=_completeness))
        return super().infer_arguments(index_or_args_or_kwargs, *args, **kwargs)

    def check_discrepancies(self, onnx_program: Any, atol: float = 1e-4, rtol: float = 1e-4) -> list[dict[str, Any]]:  # type: ignore[override]
        """Replays each call in ONNX Runtime, from a file or an `ONNXProgram`. docs/changing-models.md has the keys."""
        if self.info is None or not self.info.inputs:
            raise RuntimeError("no calls were observed")
        is_file = isinstance(onnx_program, str | Path)
        session = open_session(Path(onnx_program) if is_file else onnx_program.model_proto.SerializeToString())
        names, rows = [x.name for x in session.get_inputs()], []
        for index, (outputs, seconds) in enumerate(zip(self.info.flat_outputs, self.info.latencies, strict=True)):
            row: dict[str, Any] = {
                "index": index,
                "SUCCESS": False,
                "abs": None,
                "rel": None,
                "ulps": None,
                "bitwise": False,
            }
            row |= {"duration_torch": seconds, "ort_duration": None}
            try:
                if reason := self._unexported[index]:
                    raise TypeError(reason)
                inputs = [x for x in self.infer_arguments(index, flat=True) if x is not None]
                if len(inputs) != len(names):
                    raise ValueError(f"the call has {len(inputs)} tensors, but the graph takes {len(names)}")
                start = time.perf_counter()
                actual = list(run_session(session, dict(zip(names, inputs, strict=True))))
                row["ort_duration"] = time.perf_counter() - start
            except Exception as error:  # ONNX Runtime's errors have no common base class
                rows.append(row | {"error": f"{type(error).__name__}: {error}"})
            else:
                rows.append(row | _errors([x.cpu() for x in outputs if x is not None], actual, rtol, atol))
        return rows
