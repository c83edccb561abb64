"""Writes model.onnx and its external data, and finds where a file differs from a model's export."""

from pathlib import Path

import onnx
import onnx_ir
from google.protobuf.message import DecodeError
from onnx import TensorProto

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ...hf import SamebitsForCausalLM
from ...staging import reading, staged_folder
from ...staging.kinds import ONNX
from ..tensors import data_file, raw_bytes, read_tensor, write_model
from .bodies import foreign_function
from .building import Layout, build_onnx
from .companions import write_companions
from .interface import interface_difference

MODEL = "model.onnx"


def write_graph(model: SamebitsForCausalLM, path: Path, layout: Layout) -> None:
    model.check_unmodified()
    write_model(*build_onnx(model, layout), path, external=True)


def export_onnx(
    model: SamebitsForCausalLM,
    output: str | Path,
    overwrite: bool = False,
    *,
    last_logits: bool = False,
    unpacked: bool = False,
    tokenizer_from: str | Path | None = None,
) -> Path:
    """Writes `output/model.onnx` and `model.onnx.data`, one matrix at a time, and the configs and tokenizer.

    The tokenizer is that of the folder that the model was loaded from, unless `tokenizer_from` names another.
    """
    with reading(tokenizer_from or model.folder), staged_folder(output, overwrite, ONNX) as folder:
        write_graph(model, folder / MODEL, Layout(not unpacked, last_logits))
        write_companions(folder, model, tokenizer_from)
    return Path(output) / MODEL


def onnx_path(given: str | Path) -> Path:
    """From the file or its folder."""
    path = Path(given) / MODEL if Path(given).is_dir() else Path(given)
    if not path.is_file():
        raise BadInput(f"{path} does not exist; write it with `samebits export`")
    with about(path):
        data_file(path, f"{MODEL}.data")  # a link that leads elsewhere is no evidence against the export
    return path


def _tensor_difference(stored: TensorProto | None, ours: onnx_ir.TensorProtocol, path: Path) -> str | None:
    if stored is None:
        return "is missing"
    if (stored.data_type, tuple(stored.dims)) != (ours.dtype, ours.shape.numpy()):
        return "has another type or shape"
    if stored.data_location == TensorProto.EXTERNAL and stored.HasField("raw_data"):
        return "is both inside the file and outside it"
    try:
        return None if raw_bytes(read_tensor(stored, path)).tobytes() == ours.tobytes() else "differs"
    except BadInput as error:
        return f"cannot be read: {error}"


def find_difference(path: Path, model: SamebitsForCausalLM) -> str | None:
    """Compares the interface, every node and every value, used by a prompt or not, with what `model` exports."""
    try:
        found = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return "it is not a whole ONNX file"
    stored = {tensor.name: tensor for tensor in found.graph.initializer}
    expected, tensors = build_onnx(model, Layout.of(found))
    for name, tensor in tensors.items():
        if difference := _tensor_difference(stored.pop(name, None), tensor, path):
            return f"its tensor {name} {difference}"
    if found.graph.node != expected.graph.node or stored:
        return "its graph differs"
    return foreign_function(found) or interface_difference(found, expected)
