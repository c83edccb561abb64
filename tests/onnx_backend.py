"""Runs single operations of the ONNX export in ONNX Runtime, as a back end."""

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from samebits.convert.onnx.export.emitter import IR_VERSION, OPSETS, Emitter
from samebits.convert.onnx.export.writer import Name
from samebits.sparse_ops.arithmetic import Scoring
from samebits.sparse_ops.batch import Batch
from samebits.sparse_ops.formats.packed import Packed

INPUTS = {
    "rms_norm": 1,
    "head_norm": 1,
    "rotary": 1,
    "linear": 1,
    "embed": 1,
    "attend": 4,
    "scale": 1,
    "cap": 1,
    "columns": 1,
    "route": 1,
}  # the rest of the arguments are weights


class OnnxOperations:
    def __getattr__(self, operation):
        def run(*arguments):
            if operation == "attend":
                arguments = (*arguments[:3], arguments[3].mask, *arguments[4:])
            count = INPUTS.get(operation, 2)
            feeds = {f"x{i}": x.contiguous().numpy() for i, x in enumerate(arguments[:count])}
            weights = [x.scales if isinstance(x, Packed) else x for x in arguments[count:]]
            weights += [x for scoring in weights if isinstance(scoring, Scoring) for x in scoring]
            named = {f"w{i}": x for i, x in enumerate(weights) if torch.is_tensor(x)}
            emitter = Emitter(named, cached=False)
            names = [Name(emitter.graph, name) for name in feeds]
            y = getattr(emitter, operation)(*names[:3], *(Batch(None, x) for x in names[3:]), *arguments[count:])
            stored = [numpy_helper.from_array(x.numpy(), name) for name, x in emitter.weights.initializers.items()]
            inputs = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
                for name, x in feeds.items()
            ]
            outputs = [helper.make_tensor_value_info(y.text, TensorProto.FLOAT, None)]
            graph = helper.make_graph(emitter.graph.nodes, "one", inputs, outputs, stored)
            model = helper.make_model(
                graph, opset_imports=OPSETS, functions=emitter.functions.values(), ir_version=IR_VERSION
            )
            return torch.from_numpy(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0])

        return run
