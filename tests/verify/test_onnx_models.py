"""`samebits verify` and `samebits bench` on ONNX models."""

import json

import numpy as np
import pytest
import torch
from helpers import edit_json
from onnx_models import write_model

from samebits.convert import from_onnx
from samebits.sparse_ops import instruction_sets, stable_randn
from samebits.sparse_ops.general import kernels
from samebits.verify import get_hash
from samebits.verify.feeds import seeded_feeds

TEXT = """main (int64[batch, length] ids, float[batch, length, 1] mask, float[batch, 1, 8] x) => (float[a, b, 8] y) {
    e = Gather(table, ids)  m = Mul(e, mask)  s = Add(m, x)  h = MatMul(s, w)  y = Sqrt(h)
}"""
WEIGHTS = {"table": stable_randn((11, 8), 0).abs() + 9, "w": stable_randn((8, 8), 1).abs()}


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path, TEXT, WEIGHTS)


def test_verify(cli, path):
    result = cli("verify", path, "--json", "--tokens", 200)
    verdict, module = json.loads(result.out), from_onnx(path)
    feeds = seeded_feeds(module, 2, 200, 0)
    assert (result.status, verdict["ok"], verdict["model_hash"]) == (0, True, get_hash(module))
    assert feeds["ids"].unique().tolist() == list(range(11))
    assert {run["hash"] for run in verdict["runs"]} == {get_hash(module(**feeds))}
    assert {f"native {isa}" for isa in instruction_sets()} < {run["runner"] for run in verdict["runs"]}
    assert verdict["runtime_error"] < 1e-6
    assert cli("verify", path.parent, "--tokens", 200, "--expect", verdict["output_hash"]).status == 0
    assert cli("verify", path, "--tokens", 200, "--seed", 1, "--expect", verdict["output_hash"]).status == 1


def test_a_wrong_kernel_is_found(cli, path, monkeypatch):
    run = kernels._run

    def shorter(native, op, sizes, *operands):
        is_wrong = (native.isa, op) == ("portable", kernels.Op.PRODUCT)
        run(native, op, (*sizes[:3], sizes[3] - is_wrong, *sizes[4:]), *operands)

    monkeypatch.setattr(kernels, "_run", shorter)
    result = cli("verify", path, "--receipt", path.with_name("receipt.json"))
    assert result.status == 1
    assert "native portable on cpu differs from the reference; first at MatMul 'h'" in result.out
    assert not path.with_name("receipt.json").exists()


@pytest.mark.parametrize("suffix", ["html", "csv"])
def test_a_report(cli, path, suffix):
    result = cli("verify", path, "--report", report := path.with_name(f"report.{suffix}"), "--json")
    text = report.read_text()
    assert json.loads(result.out)["output_hash"] in text
    assert "native portable" in text and "distance from ONNX Runtime" in text


def test_nan_fails(cli, tmp_path):
    result = cli("verify", write_model(tmp_path, TEXT, WEIGHTS | {"w": -WEIGHTS["w"]}))
    assert (result.status, "gave NaN" in result.out) == (1, True)


def test_receipts(cli, path, tmp_path):
    def replay(*more):
        return json.loads(cli("verify", path, "--replay", receipt, "--json", *more).out)

    receipt = tmp_path / "receipt.json"
    assert cli("verify", path, "--seed", 5, "--tokens", 3, "--receipt", receipt).status == 0
    assert replay()["ok"]
    edit_json(receipt, nodes=json.loads(receipt.read_text())["nodes"] | {"Add 's'": "0"})
    assert replay()["problems"] == ["the computation differs from the receipt's; first at Add 's'"]

    feeds = {name: x.numpy() for name, x in seeded_feeds(from_onnx(path), 1, 5, 0).items()}
    np.savez(inputs := tmp_path / "inputs.npz", **feeds)
    assert cli("verify", path, "--inputs", inputs, "--receipt", receipt, "--overwrite").status == 0
    assert replay("--inputs", inputs)["ok"]
    assert "pass the receipt's --inputs" in cli("verify", path, "--replay", receipt).err
    np.savez(inputs, **feeds | {"x": -feeds["x"]})
    assert replay("--inputs", inputs)["differs"] == "input"
    write_model(tmp_path, TEXT, WEIGHTS | {"w": torch.ones(8, 8)})
    assert replay("--inputs", inputs)["differs"] == "model"


def test_bad_input(cli, path, tmp_path):
    (junk := tmp_path / "junk.npz").write_text("junk")
    (empty := tmp_path / "empty.json").write_text("{}")
    odd = write_model(tmp_path / "odd", "g (float[a, b] x) => (y) { y = MatMul(x, w) }", WEIGHTS)
    for arguments, message in [
        ([tmp_path / "absent.onnx"], "does not exist"),
        ([path, "--prompt", "hello"], "--prompt does not go with an ONNX model"),
        ([path, "--inputs", junk], "cannot be read as named tensors"),
        ([path, "--replay", empty], "is not the receipt of an ONNX model"),
        ([odd], "if seeded inputs do not suit this model, pass --inputs"),
    ]:
        result = cli("verify", *arguments)
        assert (result.status, result.out) == (2, "")
        assert message in result.err


def test_bench(cli, path, tmp_path):
    assert cli("bench", path, "--rounds", 1, "--output", tmp_path / "rows.json").status == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert list(row["seconds"]) == ["samebits", "ONNX Runtime"]
    assert row["error"] < 1e-6
    assert "neither an ONNX file nor one of" in cli("bench", "general", "--models", "gpt5").err
