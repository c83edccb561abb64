"""ONNX's tensors as torch's, from the model file or from external data beside it, and back."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnx import ModelProto, TensorProto, numpy_helper
from torch import Tensor

from ...sparse_ops import BadInput
from .operators import DTYPES

INLINE_BYTES = 1024
# A runtime can map a tensor that starts at a page. onnx_ir 1.0 has no such options, and aligns large tensors itself.
ALIGNED: dict[str, Any] = {} if onnx_ir.__version__.startswith("1.0.") else {"alignment": 4096, "align_threshold": 0}


def raw_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def external_place(proto: TensorProto) -> tuple[str, int] | None:
    """The file and the offset."""
    if proto.data_location != TensorProto.EXTERNAL:
        return None
    fields = {entry.key: entry.value for entry in proto.external_data}
    if not (offset := fields.get("offset", "0")).isdecimal():
        raise BadInput(f"the tensor {proto.name} has the offset '{offset}'")
    return fields.get("location", ""), int(offset)


def data_file(model: Path, location: str) -> Path:
    """A model must not read files elsewhere. In the hub's cache, it and its data are links into one folder."""
    path = model.parent / location
    homes = model.parent.resolve(), model.resolve().parent
    if PurePosixPath(location).is_absolute() or not any(path.resolve().is_relative_to(home) for home in homes):
        raise BadInput(f"its external data '{location}' is outside the model's folder; copy the files into one")
    return path


def read_tensor(proto: TensorProto, model: Path) -> Tensor:
    dtype, shape = DTYPES[proto.data_type], tuple(proto.dims)
    size = math.prod(shape) * dtype.itemsize
    if place := external_place(proto):
        if not (path := data_file(model, place[0])).is_file():
            raise BadInput(f"its external data {path} is missing; it must be copied with the model")
        if not 0 <= size <= path.stat().st_size - place[1]:
            raise BadInput(f"its external data {path} is cut short: the tensor {proto.name} lies beyond its end")
        data = np.fromfile(path, np.uint8, size, offset=place[1])
    else:
        try:
            data = numpy_helper.to_array(proto).flatten().view(np.uint8)
        except (ValueError, TypeError) as error:
            raise BadInput(f"the tensor {proto.name} does not hold the {list(shape)} values that it claims") from error
    return torch.from_numpy(data).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype, device="cpu")


def drop_data(proto: TensorProto) -> None:
    for field in (
        "raw_data",
        "float_data",
        "double_data",
        "int32_data",
        "int64_data",
        "external_data",
        "data_location",
    ):
        proto.ClearField(field)  # type: ignore[arg-type]


def write_model(model: ModelProto, tensors: Mapping[str, onnx_ir.TensorProtocol], path: Path, external: bool) -> None:
    """Fills in the initializers, one at a time. If `external`, large or shared ones go to `<path>.data`, once each."""
    uses = Counter(map(id, tensors.values()))
    outside = {id(x): x for x in tensors.values() if external and (x.nbytes >= INLINE_BYTES or uses[id(x)] > 1)}
    if external:
        placed = onnx_ir.external_data.convert_tensors_to_external(
            [*outside.values()], path.parent, f"{path.name}.data", **ALIGNED
        )
        outside = dict(zip(outside, placed, strict=True))
    for proto in model.graph.initializer:
        name, tensor = proto.name, tensors[proto.name]
        proto.ClearField("dims")
        onnx_ir.serde.serialize_tensor_into(proto, outside.get(id(tensor), tensor))
        proto.name = name
    path.write_bytes(model.SerializeToString())
