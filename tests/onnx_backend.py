"""Runs single operations of the ONNX export in ONNX Runtime, as a back end."""

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from samebits.convert.onnx.emitter import IR_VERSION, OPSETS, Emitter
from samebits.convert.onnx.graph import Name
from samebits.sparse_ops.packed import Packed

INPUTS = {"rms_norm": 1, "rotary": 1, "linear": 1, "embed": 1, "attend": 4}  # the rest of the arguments are weights


class OnnxOperations:
    def __getattr__(self, operation):
        def run(*arguments):
            count = INPUTS.get(operation, 2)
            feeds = {f"x{i}": x.contiguous().numpy() for i, x in enumerate(arguments[:count])}
            weights = [x.scales if isinstance(x, Packed) else x for x in arguments[count:]]
            named = {f"w{i}": x for i, x in enumerate(weights) if torch.is_tensor(x)}
            emitter = Emitter(named, lambda name, array: numpy_helper.from_array(array, name))
            y = getattr(emitter, operation)(*(Name(emitter.graph, name) for name in feeds), *arguments[count:])
            inputs = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
                for name, x in feeds.items()
            ]
            outputs = [helper.make_tensor_value_info(y.text, TensorProto.FLOAT, None)]
            graph = helper.make_graph(emitter.graph.nodes, "one", inputs, outputs, emitter.initializers.values())
            model = helper.make_model(
                graph, opset_imports=OPSETS, functions=emitter.functions.values(), ir_version=IR_VERSION
            )
            return torch.from_numpy(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0])

        return run
