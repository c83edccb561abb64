import runpy

import pytest
import torch
from helpers import ROOT
from torch import nn

from samebits.verify import InputObserver
from samebits.verify.guard.compare import largest_errors


@pytest.mark.parametrize("name", ["observe_attention.py", "observe_experts.py"])
def test_the_examples(name, capsys):
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(ROOT / "examples" / name))
    assert not caught.value.code
    assert capsys.readouterr().out.count("'SUCCESS': True") == 4


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


@pytest.fixture
def observer():
    module, observer = Times(2.0), InputObserver()
    with observer(module):
        for rows in (2, 3):
            module(torch.ones(rows, 4))
    assert "forward" not in vars(module)
    return observer


def rows_for(observer, factor, path, dynamic=True):
    shapes = observer.infer_dynamic_shapes() if dynamic else None
    torch.onnx.export(Times(factor).eval(), observer.infer_arguments(), path, dynamic_shapes=shapes, verbose=False)
    return observer.check_discrepancies(path)


def test_a_row_for_each_call(observer, tmp_path):
    def facts(*arguments):
        return [(x["SUCCESS"], x["bitwise"], x["ulps"], x["abs"], x["rel"]) for x in rows_for(observer, *arguments)]

    assert facts(2.0, tmp_path / "same.onnx") == [(True, True, 0, 0, 0)] * 2
    assert facts(2 + 2.0**-21, str(tmp_path / "near.onnx")) == [(True, False, 2, 2.0**-21, 2.0**-22)] * 2


def test_nan_and_a_wrong_shape_fail(observer, tmp_path):
    nan, wrong = rows_for(observer, torch.nan, tmp_path / "nan.onnx", dynamic=False)
    assert (nan["SUCCESS"], nan["error"]) == (False, "an output holds NaN")
    assert not wrong["SUCCESS"]
    assert "dimension" in wrong["error"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_ulps_across_zero(dtype):
    least = torch.zeros(1, dtype=dtype).nextafter(torch.ones(1, dtype=dtype))
    assert largest_errors(least, -least)[2] == 2


def test_what_an_export_leaves_out_fails(tmp_path):
    module, observer = Times(2.0), InputObserver()
    extras = iter([None, {1}, "attribute"])

    def forward(x):
        y, extra = x.view(2, 4) * 2, next(extras)
        if extra == "attribute":
            y.extra, extra = x, None
        return y, extra

    module.forward = forward
    with observer(module):
        with pytest.raises(RuntimeError):
            module(torch.ones(3))
        for value in range(3):
            module(torch.full((2, 4), float(value)))
    whole, in_a_set, in_an_attribute = rows_for(observer, 2.0, tmp_path / "part.onnx", dynamic=False)
    assert (whole["SUCCESS"], in_a_set["SUCCESS"], in_an_attribute["SUCCESS"]) == (True, False, False)
    assert "gave a set" in in_a_set["error"]
    assert "output[0].extra is left out" in in_an_attribute["error"]
