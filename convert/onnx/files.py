"""Writes model.onnx and its external data, and finds where a file differs from a model's export."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ...sparse_ops import BadInput
from ..hf import SamebitsForCausalLM
from ..staging import staged_folder
from ..staging.kinds import ONNX
from .bodies import foreign_function
from .emitter import build_onnx
from .interface import interface_difference
from .tensors import raw_bytes, read_tensor

MODEL, DATA = "model.onnx", "model.onnx.data"
INLINE_BYTES = 1024


def export_onnx(model: SamebitsForCausalLM, output: str | Path, overwrite: bool = False) -> Path:
    """Writes `output/model.onnx` and `model.onnx.data`, one matrix at a time."""
    with staged_folder(output, overwrite, ONNX) as folder, (folder / DATA).open("wb") as data:

        def store(name: str, array: np.ndarray) -> TensorProto:
            if array.nbytes < INLINE_BYTES:
                return numpy_helper.from_array(array, name)
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = TensorProto(name=name, dims=array.shape, data_type=dtype, data_location=TensorProto.EXTERNAL)
            data.write(bytes(-data.tell() % 64))
            for key, value in (("location", DATA), ("offset", data.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            data.write(array.data)
            return tensor

        (folder / MODEL).write_bytes(build_onnx(model, store).SerializeToString())
    return Path(output) / MODEL


def onnx_path(given: str | Path) -> Path:
    """From the file or its folder."""
    path = Path(given) / MODEL if Path(given).is_dir() else Path(given)
    if not path.is_file():
        raise BadInput(f"{path} does not exist; write it with `samebits export`")
    return path


def _tensor_difference(stored: TensorProto | None, array: np.ndarray, path: Path) -> str | None:
    if stored is None:
        return "is missing"
    if (stored.data_type, tuple(stored.dims)) != (helper.np_dtype_to_tensor_dtype(array.dtype), array.shape):
        return "has another type or shape"
    if stored.data_location == TensorProto.EXTERNAL and stored.HasField("raw_data"):
        return "is both inside the file and outside it"
    try:
        return None if raw_bytes(read_tensor(stored, path)).tobytes() == array.tobytes() else "differs"
    except BadInput as error:
        return f"cannot be read: {error}"


def find_difference(path: Path, model: SamebitsForCausalLM) -> str | None:
    """Compares the interface, every node and every value, used by a prompt or not, with what `model` exports."""
    try:
        found = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return "it is not a whole ONNX file"
    stored, wrong = {tensor.name: tensor for tensor in found.graph.initializer}, []

    def compare(name: str, array: np.ndarray) -> TensorProto:
        if difference := _tensor_difference(stored.pop(name, None), array, path):
            wrong.append(f"its tensor {name} {difference}")
        return TensorProto(name=name)

    expected = build_onnx(model, compare)
    if wrong:
        return wrong[0]
    if found.graph.node != expected.graph.node or stored:
        return "its graph differs"
    return foreign_function(found) or interface_difference(found, expected)
