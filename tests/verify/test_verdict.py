import json

import onnx
import pytest
import torch
from helpers import assert_same, flip_byte
from safetensors.torch import load_file

from samebits.convert import convert, export_onnx, load
from samebits.sparse_ops import BadInput, Native, Reference, SciPy, instruction_sets, use_backend
from samebits.sparse_ops.backends.native.assembler import Op
from samebits.verify import get_hash


@pytest.fixture
def verify(cli, files):
    def run(*options):
        result = cli("verify", files.checkpoint, "--json", *options)
        report = json.loads(result.out)
        assert result.status == (0 if report["ok"] else 1)
        return report

    return run


def test_one_hash_on_every_row(verify, files):
    report = verify("--onnx", files.onnx, "--prompt", "w3 w4 w5")
    model, ids = load(files.checkpoint), torch.tensor([[3, 4, 5]])
    assert (report["ok"], report["world_size"]) == (True, 1)
    assert (report["model_hash"], report["input_hash"]) == (get_hash(model), get_hash(ids))
    assert {run["hash"] for run in report["runs"]} == {report["output_hash"]} == {get_hash(model(ids).logits)}
    kernels = {run["runner"]: run["kernel"] for run in report["runs"]}
    assert {"dense reference", "SciPy CSR", "ONNX Runtime", "native, cached decoding"} < kernels.keys()
    assert all(kernels[f"native {isa}"].startswith(isa) for isa in instruction_sets())


def test_expect(verify):
    assert verify("--expect", verify()["output_hash"].upper())["ok"]
    assert not verify("--expect", verify("--seed", 1)["output_hash"])["ok"]


def test_a_text_file_as_windows_saves_it(verify, files):
    (files.root / "text").write_bytes(b"\xef\xbb\xbfw3 w4\r\n\r\nw5 w6\r\n")
    assert verify("--text", files.root / "text", "--tokens", 3)["input_hash"] == get_hash(torch.tensor([[3, 4, 5]]))


@pytest.fixture
def faulty_kernel(monkeypatch):
    """The portable kernels get one output of some products wrong."""
    emit = Native.emit

    def faulty(self, op, sizes, *arguments):
        y = emit(self, op, sizes, *arguments)
        if self.isa == "portable" and sizes[0] in (80, 101) and op == Op.LINEAR:
            y.view(torch.int32).view(-1)[7] += 2**20
        return y

    monkeypatch.setattr(Native, "emit", faulty)
    monkeypatch.setattr("samebits.sparse_ops.engine.stepper.Recording.can_replay", lambda _: False)


def test_a_fault_in_a_kernel(verify, cli, files, faulty_kernel):
    report = verify("--reproducer", files.root / "case.safetensors")
    assert [run["runner"] for run in report["runs"] if run["hash"] != report["output_hash"]] == ["native portable"]
    (divergence,) = report["partings"]
    assert (divergence["runner"], divergence["module"]) == ("native portable", "model.layers.0.mlp.gate_proj")
    assert (divergence["difference"]["element"], divergence["difference"]["ulps"]) == ([0, 0, 7], 2**20)
    case, layer = load_file(divergence["reproducer"]), load(files.checkpoint).get_submodule(divergence["module"])
    for isa, name in ((instruction_sets()[0], "expected"), ("portable", "actual")):
        with use_backend(Native(isa)):
            assert_same(layer(case["input.0"]), case[name])
    assert float(case["actual"][0, 0, 7]) == divergence["difference"]["actual"]
    assert cli("selftest").status == 1


def test_a_fault_inside_the_onnx_graph(verify, files):
    graph = onnx.load(files.onnx / "model.onnx", load_external_data=False)
    scales = next(x for x in graph.graph.initializer if x.name == "model.layers.1.self_attn.v_proj.a.scales")
    scales.raw_data = scales.raw_data[:10] + bytes([scales.raw_data[10] ^ 1]) + scales.raw_data[11:]
    (files.onnx / "model.onnx").write_bytes(graph.SerializeToString())
    partings = verify("--onnx", files.onnx, "--reproducer", files.root / "case.safetensors")["partings"]
    assert [(x["module"], x["difference"]["element"]) for x in partings] == [
        ("model.layers.1.self_attn.v_proj", [0, 0, 2])
    ] * 2


def test_a_run_that_did_not_happen(verify, monkeypatch):
    monkeypatch.setattr(SciPy, "linear", lambda *_: 1 / 0)
    assert verify()["problems"] == ["SciPy CSR on cpu failed: ZeroDivisionError: division by zero"]


def test_an_onnx_value_that_the_prompt_never_uses(verify, files):
    """The embedding of an unused token, in a model whose head is separate."""
    model = load(files.checkpoint)
    model.lm_head.matrix = type(model.lm_head.matrix)(
        model.lm_head.matrix.packed.holding(values=-model.lm_head.matrix.values, scales=model.lm_head.matrix.scales * 2)
    )
    model.config.tie_word_embeddings = False
    model.save_pretrained(files.checkpoint)
    path = export_onnx(model, files.onnx, overwrite=True)
    assert verify("--onnx", files.onnx, "--prompt", "w3")["ok"]
    table = next(x for x in onnx.load(path, load_external_data=False).graph.initializer if "embed_tokens" in x.name)
    flip_byte(files.onnx / "model.onnx.data", next(int(x.value) for x in table.external_data if x.key == "offset") + 60)
    report = verify("--onnx", files.onnx, "--prompt", "w3")
    assert len({run["hash"] for run in report["runs"]}) == 1
    assert table.name in report["problems"][0]


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_truncated_export(verify, files, name):
    (files.onnx / name).write_bytes((files.onnx / name).read_bytes()[:20000])
    assert "is not the export" in verify("--onnx", files.onnx)["problems"][0]


def test_the_sources(verify, files):
    sources = ("--base_model", files.base, "--tensors_path", files.factors)
    report = verify(*sources)
    assert report["ok"]
    assert 0 < report["quality"]["mean_kl"] < 1e-5
    assert report["quality"]["top1_agreement"] > 0.9
    convert(files.base, None, files.checkpoint, overwrite=True)
    assert verify()["ok"]
    assert "not what the sources convert to" in verify(*sources)["problems"][0]


def test_logits_that_are_not_finite(verify, monkeypatch):
    """No checkpoint that loads is known to give them."""
    linear = Reference.linear
    monkeypatch.setattr(Reference, "linear", lambda *arguments: linear(*arguments) * torch.nan)
    assert "NaN or infinity" in verify()["problems"][0]


@pytest.mark.parametrize("options", [["--onnx", "no/such/folder"], ["--prompt", ""], ["--tensors_path", "."]])
def test_bad_arguments(cli, files, options):
    assert cli("verify", files.checkpoint, *options).status == 2


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("cpu,cuda:99", "'cuda:99' is not present"),
        ("mps", "has no float64"),
        ("gpu", "not a device"),
        (",", "no device"),
    ],
)
def test_a_device_that_cannot_be_had(cli, files, devices, message):
    result = cli("verify", files.checkpoint, "--devices", devices)
    assert result.status == 2
    assert message in result.err


def test_a_model_does_not_move_to_an_inexact_device(model):
    with pytest.raises(BadInput, match="has no float64"):
        model.to("mps")
    assert {x.device.type for x in model.buffers()} == {"cpu"}
