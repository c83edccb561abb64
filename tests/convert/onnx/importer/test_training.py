"""Imported models in an ordinary torch loop."""

import onnx
import pytest
import torch
from helpers import assert_same, general_backends, in_runtime, relative_error
from onnx_models import tour_inputs, write_model, write_tour
from torch.nn import functional as F

from samebits.convert import from_onnx, save_onnx
from samebits.sparse_ops import LAMB, AdamW, BadInput, clip_grad_norm_, cross_entropy, stable_randn, use_backend
from samebits.sparse_ops.devices import devices_present
from samebits.verify import get_hash
from samebits.verify.onnx_models import distance
from samebits.verify.runners import threads

TRAINED = {
    AdamW: "a9f04c10a0aff9892f1cc24706a481ed917e22d084654f417bd18ba655b0febd",
    LAMB: "310be9c7d19d9b46fd83089ab3301f39df8ea1003496c27521c2d93cf2df9750",
}
X, W, V = (2, 4, 7, 6), (4, 2, 3, 2), (6,)
PICKS = torch.tensor([[3, 0], [3, 3]])
CONSTANTS = """picks = Constant<value = int64[2, 2] {3, 0, 3, 3}>()  last = Constant<value_ints = [-1]>()
    twice = Constant<value_ints = [1, 2, 1, 2]>()  margins = Constant<value_ints = [0, 0, 1, 2, 0, 0, 1, 2]>()"""
# A graph of x, w and v, and the same in torch.
GRAPHS = {
    "a = Mul(x, v)  b = Sub(v, a)  c = Exp(v)  d = Div(b, c)  y = Add(d, v)": lambda x, w, v: (v - x * v) / v.exp() + v,
    "a = Abs(x)  y = Pow(a, v)": lambda x, w, v: x.abs() ** v,
    "a = Max(x, v)  b = Relu(a)  c = Less(x, v)  y = Where(c, v, b)": lambda x, w, v: torch.where(
        x < v, v, x.max(v).relu()
    ),
    "a = Transpose<perm = [0, 1, 3, 2]>(x)  b = MatMul(a, x)  y = MatMul(b, v)": lambda x, w, v: x.mT @ x @ v,
    'y = Einsum<equation = "abcd,aecd,d->be">(x, x, v)': lambda x, w, v: torch.einsum("abcd,aecd,d->be", x, x, v),
    "y = Conv<group = 2, strides = [2, 1], pads = [1, 0, 1, 0]>(x, w)": lambda x, w, v: F.conv2d(
        x, w, None, (2, 1), (1, 0), 1, 2
    ),
    "y = ConvTranspose<strides = [2, 1]>(x, w)": lambda x, w, v: F.conv_transpose2d(x, w, None, (2, 1)),
    "y = MaxPool<kernel_shape = [3, 3]>(x)": lambda x, w, v: F.max_pool2d(x, 3, 1),
    "y = AveragePool<kernel_shape = [3, 2]>(x)": lambda x, w, v: F.avg_pool2d(x, (3, 2), 1),
    'y = Resize<mode = "linear">(x, "", "", size)': lambda x, w, v: F.interpolate(x, (9, 4), mode="bilinear"),
    "y = LayerNormalization(x, v, v)": lambda x, w, v: F.layer_norm(x, V, v, v),
    "y = RMSNormalization(x, v)": lambda x, w, v: F.rms_norm(x, V, v, 1e-5),
    "a = Softmax<axis = 1>(x)  b = LogSoftmax(x)  y = Add(a, b)": lambda x, w, v: x.softmax(1) + x.log_softmax(-1),
    "y = Attention<is_causal = 1>(x, x, x)": lambda x, w, v: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "a = ReduceMax(x, last)  b = ReduceMean(x)  c = ReduceL2(x, last)  y = Sum(a, b, c)": lambda x, w, v: (
        x.amax(-1, True) + x.mean() + x.norm(dim=-1, keepdim=True)
    ),
    "y = CumSum(x, last)": lambda x, w, v: x.cumsum(-1),
    "y = Gather<axis = 1>(x, picks)": lambda x, w, v: x[:, PICKS],
    "y = Tile(x, twice)": lambda x, w, v: x.repeat(1, 2, 1, 2),
    'y = Pad<mode = "reflect">(x, margins)': lambda x, w, v: F.pad(x, (2, 2, 1, 1), "reflect"),
}


@pytest.mark.parametrize("body", GRAPHS)
def test_gradients_agree_with_float64_autograd(tmp_path, body):
    weights = {name: stable_randn(shape, name) for name, shape in zip("xwv", (X, W, V), strict=True)}
    text = f"g () => (y) {{ {CONSTANTS}  size = Constant<value_ints = [2, 4, 9, 4]>()  {body} }}"
    module = from_onnx(write_model(tmp_path, text, weights, opset=23), learnable_parameters=True)
    true = {name: x.double().requires_grad_() for name, x in weights.items()}
    ours, expected = module(), GRAPHS[body](**true)
    ours.backward(seed := stable_randn(ours.shape, 0))
    expected.backward(seed.double())
    for name, x in module.initializers.items():
        assert x.grad is None if true[name].grad is None else relative_error(x.grad, true[name].grad) < 1e-6


def train(module, kind, steps=2):
    optimizer, (ids, image), losses = kind(module.parameters(), lr=0.003), tour_inputs(module.device), []
    for _ in range(steps):
        loss = cross_entropy(module(ids, image), ids.roll(1, 1))
        optimizer.zero_grad()
        loss.backward()
        clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("device", devices_present())
@pytest.mark.parametrize("kind", TRAINED)
def test_training_gives_one_hash(tmp_path, device, kind):
    path, hashes = write_tour(tmp_path), set()
    for backend, count in general_backends(device):
        module = from_onnx(path, learnable_parameters=True, device=device)
        with use_backend(backend), threads(count):
            losses = train(module, kind)
        hashes.add(get_hash(module))
    assert hashes == {TRAINED[kind]}
    assert losses[1] < losses[0]


@pytest.mark.parametrize("external", [False, True])
def test_saved_and_loaded_again(tmp_path, external):
    before = onnx.load(path := write_tour(tmp_path / "first"))
    module = from_onnx(path, ["w", "t*"])
    train(module, AdamW, 1)
    after = onnx.load(saved := save_onnx(module, tmp_path / "second/trained.onnx", external_data=external))
    onnx.checker.check_model(saved)
    assert sorted(x.name for x in saved.parent.iterdir()) == ["trained.onnx", "trained.onnx.data"][: 1 + external]
    for field in ("node", "input", "output"):
        assert getattr(after.graph, field) == getattr(before.graph, field)
    pairs = list(zip(before.graph.initializer, after.graph.initializer, strict=True))
    assert all(old.name == new.name for old, new in pairs)
    assert [old.name for old, new in pairs if old.raw_data != new.raw_data] == ["table", "w"]

    again, feeds = from_onnx(saved, ["w", "t*"]), dict(zip(module.input_names, tour_inputs(), strict=True))
    assert get_hash(again) == get_hash(module)
    assert distance(again.run(feeds), in_runtime(saved, feeds)) < 1e-4
    assert train(again, AdamW, 1) == train(module, AdamW, 1)
    assert_same(again.initializers["w"].detach(), module.initializers["w"].detach())
    with pytest.raises(BadInput, match="already exists"):
        save_onnx(module, saved)
