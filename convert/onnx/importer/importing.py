"""Any ONNX model as a torch module that gives the same bytes everywhere."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto, shape_inference
from torch import Tensor, nn

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ....sparse_ops.general import kernels, recycling
from ....sparse_ops.general.operations import tracked
from ....sparse_ops.general.versions import rules
from ....sparse_ops.model.exact import Exact
from ..operators import DTYPES, KEEP_16_BITS
from ..operators.table import cast
from ..tensors import drop_data, external_place
from .fusing import fused
from .guards import Guards
from .nodes import NARROW, Graph, Node
from .ordering import sort_nodes
from .plans import Plan
from .reader import Reader
from .recognition import is_our_export, recognised_nodes

Learnable = bool | str | Iterable[str] | None


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype | None
    shape: tuple[int | str, ...] | None  # a free axis has a name, which may be empty

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        kind = value.type.tensor_type
        shape = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param for x in kind.shape.dim
        )
        return cls(value.name, DTYPES.get(kind.elem_type), shape if kind.HasField("shape") else None)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size == "" else str(size) for size in self.shape]
        return f"{self.dtype} [{', '.join(sizes)}]"

    def checked(self, x: Any, device: torch.device) -> Tensor:
        if isinstance(x, np.ndarray | np.generic):
            x = torch.from_numpy(np.array(x)).to(device)
        if not isinstance(x, Tensor):
            raise BadInput(f"the input '{self.name}' is a {type(x).__name__}, but must be a tensor")
        fits = self.shape is None or (
            x.ndim == len(self.shape)
            and all(isinstance(a, str) or a == b for a, b in zip(self.shape, x.shape, strict=True))
        )
        if not fits or self.dtype not in (None, x.dtype):
            raise BadInput(f"the input '{self.name}' is {x.dtype} {list(x.shape)}, but the model takes {self}")
        if x.device != device:
            raise BadInput(f"the input '{self.name}' is on {x.device}, but the model is on {device}")
        return x


class OnnxModule(Exact):
    """Takes the graph's inputs in order or by name. Gives its output, or a tuple if it has several."""

    graph_digest: Tensor
    _plan: Plan | None = None

    def __init__(self, skeleton: ModelProto, graph: Graph, tensors: Mapping[str, Tensor], learnable: set[str]) -> None:
        """`skeleton` is the model without its initializers' data. One tensor under several names is tied."""
        super().__init__()
        self.skeleton, self.graph, self.weights = skeleton, graph, nn.Module()
        self.inputs = [Input.of(x) for x in skeleton.graph.input if x.name in graph.inputs]
        self.input_names, self.output_names = graph.inputs, graph.outputs
        self.guards, self._narrowed = Guards.read(skeleton), dict[int, torch.dtype]()
        self._defaults = {x.name: Input.of(x) for x in skeleton.graph.input if x.name in tensors}
        self._keys: dict[str, str] = {}
        keys, trained = {}, {id(tensors[name]) for name in learnable}
        for name, tensor in tensors.items():
            if id(tensor) not in keys:
                key = name.replace(".", "/") or "_"  # torch keeps dots for the paths of modules
                while hasattr(self.weights, key):
                    key += "_"
                keys[id(tensor)] = key
                if id(tensor) in trained:
                    self.weights.register_parameter(key, nn.Parameter(tensor))
                else:
                    self.weights.register_buffer(key, tensor)
            self._keys[name] = keys[id(tensor)]
        # As a buffer, so that `get_hash` covers the graph too.
        version = 1 if is_our_export(skeleton) else rules().VERSION  # an export has none of its sums
        described = json.dumps([version, graph.describe(), self._keys], sort_keys=True)
        digest = torch.tensor(list(hashlib.sha256(described.encode()).digest()), dtype=torch.uint8, device="cpu")
        self.register_buffer("graph_digest", digest, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.graph_digest.device

    @property
    def initializers(self) -> dict[str, Tensor]:
        """By ONNX name. The learnable ones are parameters."""
        held: dict[str, Any] = self.weights._buffers | self.weights._parameters
        return {name: held[key] for name, key in self._keys.items()}

    @property
    def nodes(self) -> dict[str, Node]:
        """By ONNX name, or by first output where a node has no name or shares one."""
        found: dict[str, Node] = {}
        for node in self.graph.modules():
            if isinstance(node, Node):
                found[node.outputs[0] if node.name in found else node.name] = node
        return found

    def widen_between_nodes(self) -> None:
        """16-bit floats are then rounded only by a Cast and at the outputs."""
        for node in self.graph.modules():
            if isinstance(node, Node) and not isinstance(node.function, nn.Module):
                node.widens = node.op_type not in KEEP_16_BITS
        outputs = [Input.of(x).dtype for x in self.skeleton.graph.output]
        if None in outputs:
            outputs = [Input.of(x).dtype for x in shape_inference.infer_shapes(self.skeleton).graph.output]
        self._narrowed = {place: dtype for place, dtype in enumerate(outputs) if dtype in NARROW}

    def leave_wide(self, outputs: Iterable[int]) -> None:
        for place in outputs:
            self._narrowed.pop(place, None)

    def let_go_of(self, names: Iterable[str]) -> None:
        """Initializers that `run_unchecked` will be given instead."""
        for key in {self._keys.pop(name) for name in names} - {*self._keys.values()}:
            delattr(self.weights, key)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plan": None}

    def _compute(self, values: dict[str, Tensor], device: torch.device) -> Sequence[Tensor]:
        """The reference always goes node by node, so that `verify` checks the plan too."""
        if kernels.native_for(self.graph_digest) and not tracked(*values.values()):
            if self._plan is None or self._plan.snapshot.is_stale():
                with torch.inference_mode(False):  # whose tensors would not show an edit
                    self._plan = Plan(self.graph)
            if not self._plan.is_watched:
                with recycling.running():
                    return self._plan(values)
        return self.graph(values, device, *(values[name] for name in self.input_names))

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        missing = [name for name in self.input_names if name not in feeds]
        if odd := missing or [name for name in feeds if name not in self.input_names and name not in self._defaults]:
            problem = "is missing" if missing else "is unknown"
            raise BadInput(f"the input '{odd[0]}' {problem}; the model takes {', '.join(self.input_names) or 'none'}")
        device = self.device
        given = {name: x.checked(feeds[name], device) for name, x in self._defaults.items() if name in feeds}
        inputs = {x.name: x.checked(feeds[x.name], device) for x in self.inputs}
        if self.guards is not None:
            self.guards.check(self.input_names, tuple(x.shape for x in inputs.values()))
        return given | inputs

    def run(self, feeds: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self.run_unchecked(self.checked(feeds))

    def run_unchecked(self, values: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """`values` has the inputs, and may stand in for initializers."""
        kernels.check_subnormals()
        device = self.device
        with torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext():
            outputs = enumerate(self._compute({**self.initializers, **values}, device))
            return tuple(cast(y, self._narrowed.get(place, y.dtype)).contiguous() for place, y in outputs)

    @torch.compiler.disable
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        feeds = dict(zip(self.input_names, inputs, strict=False))
        if len(feeds) < len(inputs) or feeds.keys() & named.keys():
            raise BadInput(f"there are too many inputs; the model takes {', '.join(self.input_names) or 'none'}")
        outputs = self.run(feeds | named)
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name}: {x}" for x in self.inputs)
        return f"{type(self).__name__}({inputs} -> {', '.join(self.output_names)}; {len(self.graph.nodes)} nodes)"


def _learnable_names(wanted: Learnable, tensors: Mapping[str, Tensor], graph: Graph) -> set[str]:
    if wanted is True:
        statistics = {name for node in graph if node.op_type == "BatchNormalization" for name in node.inputs[3:]}
        return {name for name, x in tensors.items() if x.dtype == torch.float32 and x.numel() > 1} - statistics
    names: set[str] = set()
    for pattern in [wanted] if isinstance(wanted, str) else wanted or ():
        found = [pattern] if pattern in tensors else [name for name in tensors if fnmatchcase(name, pattern)]
        if not (floats := [name for name in found if tensors[name].dtype == torch.float32]):
            examples = ", ".join([name for name, x in tensors.items() if x.dtype == torch.float32][:3]) or "none"
            raise BadInput(f"'{pattern}' matches no float32 initializer, so it cannot be learnt; some are: {examples}")
        names.update(floats)
    return names


def _initializers(model: ModelProto, reader: Reader, wanted: Iterable[str] | None) -> dict[str, Tensor]:
    """Empties the model's. Those that name the same external bytes share a tensor."""
    tensors: dict[str, Tensor] = {}
    shared: dict[Any, Tensor] = {}
    reader.refused.update("a sparse initializer" for _ in model.graph.sparse_initializer)
    for proto in model.graph.initializer:
        if wanted is None or proto.name in wanted:
            key = external_place(proto) or proto.name, proto.data_type, tuple(proto.dims)
            tensors[proto.name] = shared[key] = shared[key] if key in shared else reader.tensor(proto)
        drop_data(proto)
    return tensors


def read_model(path: Path) -> ModelProto:
    if not path.is_file():
        raise BadInput(f"{path} does not exist")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise BadInput(f"{path} is not an ONNX model, or is cut short") from error
    if not model.graph.output:
        raise BadInput(f"{path} is not an ONNX model, or has no outputs")
    return model


def model_file(given: str | Path) -> Path:
    path = Path(given).expanduser()
    return path / "model.onnx" if path.is_dir() else path


def from_onnx(
    path: str | Path, learnable_parameters: Learnable = None, device: torch.device | str = "cpu"
) -> OnnxModule:
    """A module whose outputs are the same bytes on every device and thread count, and in any batch.

    `learnable_parameters` are initializers' names or glob patterns, or True for all the float32 weights.
    Whatever cannot be made reproducible is refused here, all of it in one message.
    """
    model = read_model(path := model_file(path))
    with about(path):
        sort_nodes(model)
        reader, ours = Reader(model, path), is_our_export(model)
        if ours and learnable_parameters:
            raise BadInput("a samebits export holds integers, which cannot be learnt; use `samebits finetune`")
        for value in (*model.graph.input, *model.graph.output):
            reader.check_value(value)
        nodes = recognised_nodes(model, reader) if ours else reader.nodes(model.graph.node, "", {})
        stored = {x.name for x in model.graph.initializer}
        inputs = [x.name for x in model.graph.input if x.name not in stored]
        outputs = [x.name for x in model.graph.output]
        graph = Graph(inputs, fused(nodes, outputs), outputs)
        tensors = _initializers(model, reader, graph.captured if ours else None)
        reader.finish()
        if undefined := [name for name in graph.captured if name not in tensors]:
            raise BadInput(f"'{undefined[0]}' is read before anything gives it")
        # Parsed afresh, because protobuf frees nothing that a message once held.
        skeleton = ModelProto.FromString(model.SerializeToString())
        module = OnnxModule(skeleton, graph, tensors, _learnable_names(learnable_parameters, tensors, graph))
        if rules().VERSION > 1 and reader.types.intersection(NARROW):
            module.widen_between_nodes()
        return module.to(device)
