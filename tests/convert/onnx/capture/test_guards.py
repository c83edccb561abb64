"""A captured model, and its saved file, give the module's result or refuse the shape."""

import json

import onnx
import pytest
import torch
from helpers import ROOT, relative_error
from onnx_models import write_model
from torch import nn

from samebits.convert import from_onnx, make_reproducible, save_onnx
from samebits.convert.onnx.importer.guards import KEY
from samebits.sparse_ops import BadInput, stable_randn
from samebits.verify import get_hash
from samebits.verify.onnx_models import verify_onnx


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


class Remembering(nn.Module):
    """Like a Swin, it keeps the smallest window that it has needed."""

    window = 3

    def forward(self, x):
        if x.shape[1] < self.window:
            self.window = x.shape[1]
        return x[:, : self.window].sum(1)


def branches(x):
    return x * 2 if 3 < x.shape[1] < 12 and x.shape[1] % 2 == 0 and x.shape[0] * x.shape[1] != 24 else -x


def shortcut(x):
    """For a batch of one it gives the same, but only up to a length."""
    return (x + x if x.shape[1] < 9 else -x) if x.shape[0] == 1 else x * 2


CONVOLUTION = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AvgPool2d(2))
# A module; then the inputs' shapes for its example, for calls that it must answer, and for calls that it must refuse.
KINDS = {
    "ranges and remainders": (Calling(branches), "2x6", "5x10 1x4 0x6", "2x2 2x12 2x7 4x6"),
    "equal axes": (Calling(lambda x, y: x + y if x.shape == y.shape else x), "2,2", "5,5 1,1", "3,2 3,1"),
    "a shortcut for one": (Calling(shortcut), "1x4", "1x8 3x20 1x1", "1x9"),
    "another result for one": (Calling(lambda x: x * x if x.shape[0] == 1 else x * 1), "2x3", "4x1", "1x3"),
    "an example of only one": (Calling(lambda x: x * x if x.shape[0] == 1 else x * 1), "1x3", "1x7", "2x3"),
    "empty": (Calling(lambda x: x * 2 if x.shape[0] else x.new_ones(1)), "3", "1 4", "0"),
    "an empty past": (Calling(lambda x, past: torch.cat([past, x])), "1,0", "1,5 3,0", ""),
    "a squeeze": (Calling(lambda x: x[:, 1:].squeeze().sum(-1)), "3x4", "5x3", "3x2"),
    "one channel": (CONVOLUTION, "1x1x4x4", "20x1x6x8", "2x2x4x4"),
    "a recurrence": (Calling(lambda x, gru: gru(x)[0], nn.GRU(2, 2)), "3x2x2", "6x1x2 1x4x2", ""),
    "attributes that change": (Remembering(), "2x5", "3x8", "2x2"),
}


def inputs(shapes):
    return [stable_randn(tuple(map(int, shape.split("x"))), i) for i, shape in enumerate(shapes.split(","))]


@pytest.mark.parametrize("kind", KINDS)
def test_right_or_refused(tmp_path, kind):
    stock, example, answered, refused = KINDS[kind]
    ours = make_reproducible(stock.eval(), tuple(map(torch.ones_like, inputs(example))))
    saved = from_onnx(save_onnx(ours, tmp_path / "model.onnx"))
    assert get_hash(saved) == get_hash(ours)
    for module in (ours, saved):
        for shapes in (example, *answered.split()):
            torch.testing.assert_close(module(*inputs(shapes)), stock(*inputs(shapes)))
        for shapes in refused.split():
            with pytest.raises(BadInput, match=r"was captured for .*\.shape\[|but the model takes"):
                module(*inputs(shapes))


def test_a_saved_file(tmp_path):
    stock = Calling(lambda x, linear: linear(x) if x.shape[1] < 6 else x, nn.Linear(8, 8)).eval()
    path = save_onnx(make_reproducible(stock, torch.ones(1, 4, 8)), tmp_path / "model.onnx")
    onnx.checker.check_model(path)
    assert [x.dim_value for x in onnx.load(path).graph.input[0].type.tensor_type.shape.dim] == [0, 0, 8]
    for private in (str(ROOT), "test_guards", "site-packages", "samebits-"):
        assert private.encode() not in path.read_bytes()
    again = save_onnx(from_onnx(path), tmp_path / "again.onnx")
    assert relative_error(from_onnx(again)(x := stable_randn((3, 5, 8), 0)), stock(x).detach()) < 1e-6
    assert verify_onnx(again, devices=["cpu"]).problems == []
    with pytest.raises(BadInput, match=r"inputs.0 is \[2, 7, 8\], but .* captured for inputs.0.shape\[1\] <= 5"):
        verify_onnx(again, tokens=7, devices=["cpu"])


def test_traces_are_dropped_from_subgraphs_too(tmp_path):
    text = """g (bool c, float x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }> }"""
    model = onnx.load(path := write_model(tmp_path, text))
    model.producer_name, inner = "pytorch", model.graph.node[0].attribute[0].g.node[0]
    inner.doc_string = "/private/model.py(3): forward"
    inner.metadata_props.add(key="pkg.torch.onnx.stack_trace", value="/private/model.py")
    inner.metadata_props.add(key="licence", value="kept")
    onnx.save(model, path)
    written = save_onnx(from_onnx(path), tmp_path / "again.onnx").read_bytes()
    assert (b"/private" in written, b"kept" in written) == (False, True)


@pytest.mark.parametrize(
    "guards",
    [
        {"regions": [["print(1)"]], "example": [[2]]},
        {"regions": [["size[3][0] > 1"]], "example": [[2]]},
        {"regions": [["size[0][0] >"]], "example": [[2]]},
        {"regions": [["size[0][0] > 1"]], "example": [[2, 2]]},
        {"regions": [], "example": [[2]]},
        {"regions": [[]]},
    ],
)
def test_damaged_guards(tmp_path, guards):
    model = onnx.load(path := write_model(tmp_path, "g (float[n] x) => (y) { y = Neg(x) }"))
    model.metadata_props.add(key=KEY, value=json.dumps(guards))
    onnx.save(model, path)
    with pytest.raises(BadInput, match=f"{KEY} is damaged"):
        from_onnx(path)
