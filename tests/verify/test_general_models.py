"""Real models from the hub: close to stock, and one hash on every instruction set and thread count."""

import runpy

import pytest
from helpers import ROOT, assert_same

from samebits.convert import from_onnx
from samebits.verify import get_hash
from samebits.verify.bench.general import MODELS, Pair
from samebits.verify.onnx_models import distance, graph_runners


def one_hash(pair):
    outputs = [runner.run(pair.feeds)[0] for runner in graph_runners(pair.ours, ["cpu"])]
    assert distance(outputs[0], pair.stock_outputs()) < 1e-5
    (digest,) = {get_hash(found[0]) for found in outputs}
    return digest


@pytest.mark.parametrize("name", ["distilgpt2", "resnet-50", "gpt-oss-experts"])
def test_a_torch_model(name):
    one_hash(MODELS[name](1, 16))


def test_minilm():
    pair = MODELS["all-minilm-l6-v2"](3, 24)
    pair.feeds["attention_mask"][1, 9:] = 0
    assert one_hash(pair) == "fc774740c30d978280fe9d17d71aec9181666b2c16b801c607d2ff401b0f9115"
    assert_same(pair.ours(**{name: x[1:2] for name, x in pair.feeds.items()}), pair.ours(**pair.feeds)[1:2])


def test_the_smollm2_example(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/reproduce_smollm2.py"))
    stock, ids = example["export"](path := tmp_path / "model.onnx")
    ours = from_onnx(path)
    assert example["check"](ours, ids)
    assert capsys.readouterr().out.count(example["EXPECTED"]) >= 2
    assert one_hash(Pair(ours, {"input_ids": ids}, stock)) == example["EXPECTED"]
