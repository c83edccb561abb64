"""Writes an imported model back as ONNX: the same graph, with its present weights."""

from pathlib import Path
from typing import Any

from google.protobuf.message import Message
from onnx import ModelProto, NodeProto
from onnx_ir.tensor_adapters import TorchTensor

from ....sparse_ops import BadInput
from ...staging import kinds, staged_file
from ..tensors import write_model
from .importing import OnnxModule
from .recognition import is_our_export

SINGLE_FILE_BYTES = 2**30  # protobuf stops at twice this


def _own_data(path: Path) -> set[str]:
    data = path.with_name(f"{path.name}.data")
    is_own = data.is_file() and (not data.stat().st_size or data.name in kinds.external_data(path))
    return {data.name} if is_own else set()


def _drop_traces(message: Any, by_torch: bool) -> None:
    """Torch's exporters note where each node came from, with the paths and lines of the user's files."""

    def is_trace(key: str) -> bool:
        return key.startswith("pkg.torch.") or (by_torch and key == "namespace")

    if by_torch and isinstance(message, NodeProto):
        message.ClearField("doc_string")
    for field, value in message.ListFields():
        if field.name == "metadata_props":
            for entry in [entry for entry in value if is_trace(entry.key)]:
                value.remove(entry)
        elif field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                _drop_traces(part, by_torch)


def save_onnx(module: OnnxModule, path: str | Path, overwrite: bool = False, external_data: bool | None = None) -> Path:
    """Weights go to `<path>.data` if `external_data`, which is the default where they are large or tied."""
    if not isinstance(module, OnnxModule):
        raise BadInput(f"save_onnx takes a module from from_onnx or make_reproducible, not a {type(module).__name__}")
    if is_our_export(module.skeleton):
        raise BadInput("a samebits export cannot change, so there is nothing to save; copy its files")
    path, tensors, model = Path(path), module.initializers, ModelProto()
    model.CopyFrom(module.skeleton)
    _drop_traces(model, model.producer_name == "pytorch")
    if external_data is None:
        tied = len({id(x) for x in tensors.values()}) < len(tensors)
        external_data = tied or sum(x.nbytes for x in tensors.values()) > SINGLE_FILE_BYTES
    distinct = {id(x): TorchTensor(x.detach(), name) for name, x in tensors.items()}
    with staged_file(path, overwrite, _own_data) as file:
        write_model(model, {name: distinct[id(x)] for name, x in tensors.items()}, file, external_data)
    return path
