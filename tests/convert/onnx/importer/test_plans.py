"""The CPU's plan gives the bytes of the nodes one by one, and 16-bit floats stay wide between them."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same, relative_error
from onnx_models import write_model

from samebits.convert import from_onnx
from samebits.sparse_ops import BadInput, Native, Reference, instruction_sets, stable_randn, use_backend
from samebits.sparse_ops.general import kernels, recycling
from samebits.sparse_ops.general.versions import general_version

SHAPE = (3, 20, 37, 35)  # large enough to be deferred, and no multiple of any vector
WEIGHTS = {"c": (35,), "d": (20, 1, 1), "e": (20,), "w": (20, 20, 3, 3), "m": (3, 1, 1, 35), "s": ()}
GRAPHS = {
    "gelu": "a = Add(x, c) b = Div(a, s) f = Erf(b) g = Add(f, s) h = Mul(a, g) y = Mul(h, s)",
    "a value that two chains read": "a = Mul(x, d) b = Tanh(a) f = ReduceMean(b) g = Sub(a, f) y = Relu(g)",
    "a small operand": "a = Abs(d) b = Sqrt(a) f = Reciprocal(b) g = Mul(f, x) y = Add(m, g)",
    "a residual block": """a = Conv<pads = [1, 1, 1, 1]>(x, w, e) v = Abs(e) b = BatchNormalization(a, e, e, e, v)
        f = Add(b, x) g = Relu(f) y = MaxPool<kernel_shape = [3, 2], strides = [2, 1]>(g)""",
    "attention": "a = Div(x, m) b = Softmax(a) f = IsNaN(b) y = Where(f, s, b)",
    "a mask": "a = Less(m, s) b = Mul(x, x) y = Where(a, b, c)",
    "norms": "a = LayerNormalization(x, c, c) b = Add(a, x) f, mean, rest = LayerNormalization(b, c) y = Mul(f, mean)",
    "powers": "two = Constant<value_float = 2.0>() a = Pow(x, two) b = Pow(a, s) f = Pow(s, x) y = Min(b, f)",
    "layouts": "a = Transpose<perm = [0, 2, 1, 3]>(x) b = Sigmoid(a) f = Mul(b, m) y = Reshape(f, flat)",
    "repeats": "a = Exp(x) b = Exp(x) f = Identity(b) g = Add(a, f) y = Identity(g)",
    "other types": "a = Cast<to = 11>(x) b = Add(a, a) f = Cast<to = 7>(b) g = Mul(f, f) y = Cast<to = 1>(g)",
    "a long chain": " ".join(f"{'y' if i == 79 else f'v{i + 1}'} = Add({f'v{i}' if i else 'x'}, c)" for i in range(80)),
    "a branch": """a = Mul(x, s) b = Identity(a) on = Less(s, s) y = If(on) <
        then_branch = t () => (float[] p) { p = Neg(a) }, else_branch = u () => (float[] q) { q = Add(a, b) }>""",
}


def module_of(folder, body):
    weights = {name: stable_randn(shape, name) for name, shape in WEIGHTS.items()} | {"flat": torch.tensor([-1])}
    return from_onnx(
        write_model(folder, f"g (float[N, C, H, W] x) => (float[] y) {{ {body} }}".replace("float[] ", ""), weights)
    )


def odd_input():
    x = stable_randn(SHAPE, 0)
    x[0, 0, 0, :6] = torch.tensor([0.0, -0.0, 1e-42, -3e38, torch.inf, torch.nan])
    return x


def with_one_nan(y):
    return torch.where(y.isnan(), torch.nan, y)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_plan_gives_the_references_bytes(tmp_path, name):
    module = module_of(tmp_path, GRAPHS[name])
    for x in (stable_randn(SHAPE, 0), odd_input(), stable_randn(SHAPE, 1).mT.contiguous().mT):
        with use_backend(Reference()):
            expected = with_one_nan(module(x))
        for isa in instruction_sets():
            with use_backend(Native(isa)):
                assert_same(with_one_nan(module(x)), expected)


def test_a_chain_is_one_pass_unless_it_is_watched(tmp_path, monkeypatch):
    module, x, run, passes = module_of(tmp_path, GRAPHS["gelu"]), stable_randn(SHAPE, 0), kernels.run_program, []
    monkeypatch.setattr(kernels, "run_program", lambda *given: passes.append(len(given[1])) or run(*given))
    y = module(x)
    assert passes == [3]
    with module.nodes["b"].register_forward_hook(lambda *call: call[2] * 0):
        assert_same(module(x), (x + module.initializers["c"]) * module.initializers["s"] * module.initializers["s"])
    assert_same(module(x), y)


def test_edits_are_seen(tmp_path):
    module = module_of(tmp_path, "k = Constant<value_float = 2.0>() a = Neg(k) b = Mul(x, a) y = Mul(b, s)")
    x = torch.ones(1, 1, 1, 1)
    module(x)
    module.initializers["s"].fill_(5)
    module.nodes["k"].value.fill_(3)
    assert module(x).item() == -15


def test_an_error_names_its_node(tmp_path):
    with pytest.raises(BadInput, match="Add 'a'"):
        module_of(tmp_path, GRAPHS["gelu"])(torch.ones(3, 20, 37, 36))


def test_a_result_keeps_its_memory_while_any_view_does(tmp_path):
    module = module_of(tmp_path, GRAPHS["gelu"])
    kept = module(x := stable_randn(SHAPE, 0))[1].numpy()
    expected = kept.copy()
    places = {module(x + i).data_ptr() for i in range(5)}
    assert (kept == expected).all()
    assert len(places) == 1
    del kept
    for _ in range(3):
        recycling.empty((recycling.KEPT // 6,), x), recycling.empty((recycling.KEPT // 6,), x)
    assert sum(map(len, recycling._spare)) <= recycling.KEPT


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(tmp_path, duplicate):
    module, x = module_of(tmp_path, GRAPHS["a branch"]), stable_randn(SHAPE, 0)
    y, other = module(x), duplicate(module)
    module.initializers["s"].zero_()
    assert_same(other(x), y)


NORM = """g (float16[4, 256] x) => (float16[4, 256] y) {
    m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Mul(c, c) t = Transpose(s) u = Concat<axis = 0>(t, zeros)
    v = ReduceMean<axes = [0]>(u) w = Transpose(v) d = Sqrt(w) y = Div(c, d)
}"""


def test_16_bit_floats_stay_wide_between_nodes(tmp_path):
    """The squares are beyond float16."""
    path = write_model(tmp_path, NORM, {"zeros": torch.zeros(1, 4).half()}, opset=17)
    y = from_onnx(path)(x := (stable_randn((4, 256), 0) * 200).half())
    assert y.dtype == torch.float16
    centred = x.double() - x.double().mean(1, keepdim=True)
    assert relative_error(y, centred / (centred.square().sum(1, keepdim=True) / 257).sqrt()) < 3e-4
    with use_backend(Reference()):
        assert_same(from_onnx(path)(x), y)
    with general_version(1):
        assert not from_onnx(path)(x).any()


@pytest.mark.parametrize("output", ["float[N] y, float16[N] z", "y, z"])
def test_a_cast_still_rounds(tmp_path, output):
    text = f"g (float[N] x) => ({output}) {{ h = Cast<to = 10>(x) y = Cast<to = 1>(h) z = Add(h, h) }}"
    y, z = from_onnx(write_model(tmp_path, text))(x := stable_randn((50,), 0))
    assert_same(y, x.half().float())
    assert_same(z, x.half() * 2)
