"""Small ONNX models: from ONNX's text form, and from its node tests."""

import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from samebits.convert import from_onnx
from samebits.sparse_ops import BadInput, seeded, stable_randn


def write_model(folder, text, weights=None, opset=20, external=False):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "mine" : 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x.numpy(), name) for name, x in (weights or {}).items())
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights")
    return folder / "model.onnx"


@cache
def node_cases():
    """Those that are not refused, each with its module."""
    loaded = []
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as folder:
        for case in load_model_tests(kind="node"):
            path = Path(folder, f"{case.name}.onnx")
            onnx.save(case.model, path)
            try:
                loaded.append((case, from_onnx(path)))
            except BadInput as error:
                assert "cannot make these reproducible" in str(error) or "uses opset" in str(error)
    return loaded


def as_tensor(x):
    x = np.array(numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x)
    return torch.from_numpy(x.astype(np.float32)).bfloat16() if x.dtype.name == "bfloat16" else torch.from_numpy(x)


def run_case(module, inputs):
    feeds = {name: as_tensor(x).to(module.device) for name, x in zip(module.input_names, inputs, strict=True)}
    return [y.cpu() for y in module.run(feeds)]


# Most kinds of operator, on sizes that reach every kernel's wide path.
TOUR = """tour (int64[n, 40] ids, float[n, 3, 20, 20] image) => (float[n, 40, 50] logits) {
    last = Constant<value_ints = [-1]>()
    flat = Constant<value_ints = [0, 1, -1]>()
    scales = Constant<value_floats = [1.0, 1.0, 1.5, 0.7]>()
    margins = Constant<value_ints = [0, 0, 1, 1, 0, 0, 1, 1]>()
    three = Constant<value_float = 3.0>()
    k = Constant<value_ints = [50]>()

    c0 = Pad<mode = "reflect">(image, margins)
    c1 = Conv(c0, filters, shift)
    c2 = BatchNormalization(c1, shift, shift, shift, spread)
    c3 = Relu(c2)
    c4 = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(c3)
    c5 = ConvTranspose<strides = [2, 2]>(c4, filters)
    c6 = Resize<mode = "cubic">(c5, "", scales)
    c7 = AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(c6)
    c8 = Reshape(c7, flat)
    c9 = LpNormalization(c8)
    seen = MatMul(c9, project)

    e = Gather(table, ids)
    x = Add(e, seen)
    normed = LayerNormalization(x, gain, gain)
    q = MatMul(normed, w)
    a = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 4>(q, normed, x)
    r = RMSNormalization(a, gain)
    g = Gelu(r)  t = Tanh(g)  s = Sin(x)  cos = Cos(q)  erf = Erf(r)  sig = Sigmoid(q)  cubed = Pow(t, three)
    log = Log(sig)  exp = Exp(s)  powered = Pow(exp, cos)  root = Sqrt(exp)  over = Div(erf, root)
    running = CumSum(t, last)
    most = ReduceMax(x, last)
    half = Cast<to = 10>(running)  twice = Mul(half, half)  whole = Cast<to = 1>(twice)
    sum = Sum(cubed, log, powered, over, running, most)
    less = Min(sum, whole)
    scores = Einsum<equation = "btd,vd->btv">(less, table)
    ranked, order = TopK(scores, k)
    chances = Softmax(ranked)
    placed = ScatterElements<axis = 2, reduction = "add">(scores, order, chances)
    logits = LogSoftmax(placed)
}"""


def write_tour(folder):
    shapes = {"filters": (8, 3, 3, 3), "shift": 8, "project": (234, 532), "table": (50, 532), "w": (532, 532)}
    weights = {name: stable_randn(shape, name) / 16 for name, shape in shapes.items()}
    weights |= {"spread": stable_randn(8, "spread").abs() + 1, "gain": stable_randn(532, "gain")}
    return write_model(folder, TOUR, weights, opset=23)


def tour_inputs(device="cpu"):
    return seeded.integers((3, 40), 50, 0).to(device), stable_randn((3, 3, 20, 20), 0, device)
