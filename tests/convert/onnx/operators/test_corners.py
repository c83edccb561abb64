"""Corners of ONNX's specification that its node tests leave out."""

import math

import onnx
import pytest
import torch
from helpers import assert_same, in_runtime
from onnx.reference import ReferenceEvaluator
from onnx_models import write_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from samebits.convert import from_onnx, save_onnx
from samebits.convert.onnx.importer.corrections import corrected_since
from samebits.sparse_ops import BadInput, seeded, stable_randn
from samebits.verify import get_hash

X = stable_randn((2, 3, 3, 4), 0)


@pytest.fixture
def model(tmp_path):
    def write(body, opset=20, outputs="y", **weights):
        return write_model(tmp_path, f"g () => ({outputs}) {{ {body} }}", weights, opset=opset)

    return write


def as_in_runtime(path):
    torch.testing.assert_close(list(from_onnx(path).run({})), in_runtime(path, {}, optimised=False))


@pytest.mark.parametrize("mask", [torch.tensor([[True], [False], [True]]), stable_randn((2, 1, 3, 1), 1)])
def test_an_attention_mask_with_a_last_axis_of_one(model, mask):
    body, outputs = "y, k, v = Attention(x, x, x, mask, x, x)", "y, k, v"
    keys = torch.cat([X, X], 2)
    found = from_onnx(model(body, 23, outputs, x=X, mask=mask))()[0]
    torch.testing.assert_close(found, F.scaled_dot_product_attention(X, keys, keys, mask))
    later = model(body, 24, outputs, x=X, mask=mask)  # which pads it
    torch.testing.assert_close(from_onnx(later)()[0].numpy(), ReferenceEvaluator(str(later)).run(None, {})[0])


@pytest.mark.parametrize(("precision", "dtype"), [(0, torch.float16), (1, torch.float32)])
def test_a_quotient_has_the_precision_of_its_scale(model, precision, dtype):
    x, scale, zero = stable_randn(4000, 0).half(), torch.tensor(0.0213).half(), torch.tensor(3, dtype=torch.int8)
    path = model(f"y = QuantizeLinear<precision = {precision}>(x, scale, zero)", 23, x=x, scale=scale, zero=zero)
    found = from_onnx(path)()
    assert_same(found, torch.from_numpy(ReferenceEvaluator(str(path)).run(None, {})[0]))
    assert_same(found, ((x.to(dtype) / scale.to(dtype)).round() + 3).clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize(
    ("body", "a", "b", "expected"),
    [
        (
            "Pow(a, b)",
            [7, -3, 2**40 + 1, -2, 0],
            [22.0, 39.0, 1.0, 63.0, 0.0],
            [7**22, -(3**39), 2**40 + 1, -(2**63), 1],
        ),
        ("Pow(a, b)", [10**16 - 1, 49, 5, -1, -4, 9], [0.5, 0.5, -1, -3, 0.5, 99], [10**8 - 1, 7, 0, -1, 0, 2**63 - 1]),
        ("Div(a, b)", [-(2**63), -7, -7], [-1, -1, 2], [-(2**63), 7, -3]),
        ("ReduceL2(a)", [3 * (2**40 + 1), 4 * (2**40 + 1)], [], [5 * (2**40 + 1)]),
        ("ReduceLogSumExp(a, b)", [[2**40 + 1, 0], [-5, -5]], [1], [[2**40 + 1], [-4]]),
        ("Gemm<alpha = 2.0>(a, b)", [[2**30 + 1]], [[3]], [[6 * (2**30 + 1)]]),
    ],
)
def test_integers_are_not_rounded(model, body, a, b, expected):
    assert from_onnx(model(f"y = {body}", a=torch.tensor(a), b=torch.tensor(b)))().tolist() == expected


@pytest.mark.parametrize(
    ("op", "gates", "activations"),
    [
        ("LSTM", 4, '"Sigmoid", "Tanh", "Tanh", "Sigmoid", "Tanh", "Tanh"'),
        ("LSTM", 4, '"sigmoid", "relu", "tanh", "Tanh", "Sigmoid", "Relu"'),
        ("GRU", 3, '"Sigmoid", "Tanh", "Sigmoid", "Relu"'),
    ],
)
def test_recurrent_operators_name_their_activations(model, op, gates, activations):
    weights = {"x": X[0], "w": stable_randn((2, 2 * gates, 4), 1), "r": stable_randn((2, 2 * gates, 2), 2)}
    body = f'y = {op}<hidden_size = 2, direction = "bidirectional", layout = 0, activations = [{activations}]>(x, w, r)'
    as_in_runtime(model(body, **weights))
    assert from_onnx(model(body, **weights | {"x": X[0, :0]}))().shape == (0, 2, 3, 2)
    with pytest.raises(BadInput, match=f"{op} with the activation Softsign"):
        from_onnx(model(body.replace('"Tanh"', '"Softsign"'), **weights))


@pytest.mark.parametrize("declared", ["int32[2, 3, 3, 4] s", "int32[2, n, 3, 4] s", "s"])
@pytest.mark.parametrize(("turns", "going"), [(0, True), (3, False)])
def test_a_loop_with_no_turns(model, declared, turns, going):
    body = f"""y, z = Loop(turns, going, x) <body = b (int64 i, bool c, float[2, 3, 3, 4] old) => (bool d, new, {declared}) {{
        d = Identity(c)  new = Neg(old)  s = Cast<to = 6>(old) }}>"""  # noqa: E501
    as_in_runtime(model(body, outputs="y, z", x=X, turns=torch.tensor(turns), going=torch.tensor(going)))


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (12, "y = Celu<alpha = -2.0>(x)", F.celu(X, -2.0)),
        (6, "y = PRelu(x, slopes)", F.prelu(X, X[0, 0, :, 0])),
        (6, "y = Add<broadcast = 1>(x, x)", X + X),
        (6, "y = Dropout<is_test = 1>(x)", X),
        (1, "y = Relu<consumed_inputs = [0]>(x)", X.relu()),
        (13, "y = Hardmax(empty)", X[..., :0]),
        (13, "y, s, z = DynamicQuantizeLinear(empty)", X[..., :0].byte()),
    ],
)
def test_old_and_odd_forms(model, opset, body, expected):
    torch.testing.assert_close(from_onnx(model(body, opset, x=X, slopes=X[0, 0, :, 0], empty=X[..., :0]))(), expected)


@pytest.mark.parametrize(
    "node",
    [
        "ConvInteger(x, w)",
        "ConvInteger<pads = [1, 2, 0, 1], strides = [2, 1], dilations = [1, 2]>(x, w, zero, zero)",
        'ConvInteger<group = 2, auto_pad = "SAME_LOWER">(x, half, zero)',
    ],
)
def test_integer_convolutions(model, node):
    x, w = (seeded.integers(shape, 256, 0).byte() for shape in ((2, 200, 6, 7), (4, 200, 3, 2)))
    as_in_runtime(model(f"y = {node}", x=x, w=w, half=w[:, :100], zero=torch.tensor(131).byte()))


def test_unsorted_nodes(tmp_path):
    def written(turn):
        inner, called = (" ".join(turn(x)) for x in (["t = Neg(e)", "p = Add(t, x)"], ["m = Abs(a)", "b = Sqrt(m)"]))
        branch = f"y = If(c) <then_branch = f () => (p) {{ {inner} }}, else_branch = g () => (q) {{ q = Neg(x) }}>"
        outer = " ".join(turn(["r = mine.F(x)", "e = Exp(r)", branch]))
        text = f"""g (bool c, float[n] x) => (float[n] y) {{ {outer} }}
            <domain: "mine", opset_import: ["" : 20]> F (a) => (b) {{ {called} }}"""
        return from_onnx(write_model(tmp_path, text))

    ordered, backwards, x = written(list), written(reversed), X.flatten()
    torch.testing.assert_close(backwards(torch.tensor(True), x), x - x.abs().sqrt().exp())
    assert get_hash(backwards) == get_hash(ordered)
    onnx.checker.check_model(save_onnx(backwards, tmp_path / "sorted.onnx"))
    with pytest.raises(BadInput, match="depends on its own result"):
        from_onnx(write_model(tmp_path, "g (float x) => (y) { y = Add(x, z)  z = Neg(y) }"))


def test_only_nodes_that_may_have_changed_are_called_corrected(model):
    body = """floats = Pow(x, x)  n = Cast<to = 7>(x)  whole = Pow(n, x)  usual = Celu(x)
        y = If(c) <then_branch = a () => (p) { p = Celu<alpha = -1.0>(x) }, else_branch = b () => (q) { q = Abs(x) }>"""
    module = from_onnx(model(body, x=X, c=torch.tensor(True)))
    assert corrected_since(module, "0.1.0").keys() == {"whole", "y"}
    assert corrected_since(module, "0.2.0.dev0") == {}


class FlushingAtomics(TorchDispatchMode):
    """As CUDA's atomic additions of float32 do."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        if function.__name__.startswith(("scatter_add", "index_add")) and y.dtype == torch.float32:
            y.masked_fill_(y.abs() < 2.0**-126, 0)
        return y


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMax<axes = [1]>(x)",
        "y = MaxPool<kernel_shape = [2, 2]>(x)",
        "y = LogSoftmax(x)",
        "y, i = TopK(x, k)",
        "y = GatherElements(x, picks)",
    ],
)
def test_subnormal_gradients_do_not_pass_through_atomic_additions(model, body):
    path = model(body, 13, x=X, k=torch.tensor([2]), picks=seeded.integers(X.shape, 2, 0))
    plain, flushing = (from_onnx(path, ["x"]) for _ in range(2))
    gradient = stable_randn(plain().shape, 1) * math.ldexp(1, -135)
    plain().backward(gradient)
    with FlushingAtomics():
        flushing().backward(gradient)
    assert plain.initializers["x"].grad.any()
    assert_same(flushing.initializers["x"].grad, plain.initializers["x"].grad)
