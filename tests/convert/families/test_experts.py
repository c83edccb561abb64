"""Mixtures of experts: how others store them, their routing, and fitting them."""

import json

import pytest
import torch
from families import MIXTURES, stock_model, write_stock
from helpers import assert_same, edit_json, edit_tensors, relative_error, torchrun
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from samebits.convert import convert, export_legacy, export_onnx, load, patch_model
from samebits.convert.compress import Settings, compress
from samebits.convert.quantize import Settings as Quantizing
from samebits.convert.quantize import quantize
from samebits.sparse_ops import BadInput, Reference, formats, seeded
from samebits.verify import get_hash, verify_checkpoint
from samebits.verify.onnx_models import verify_onnx

IDS = seeded.integers((2, 40), 64, 0)
QUICK = {"samples": 8, "context": 32}


def stock_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)(IDS).logits


def test_ties_go_to_the_lower_number():
    routes = Reference().route(torch.tensor([1.0, 3.0, -0.0, 3.0, 0.0, 3.0]), 5, 6)
    assert routes[:5].tolist() == [1, 3, 5, 0, 2]
    assert torch.allclose(routes[5:], torch.tensor([3.0, 3, 3, 1, 0, 0]).softmax(0)[:5])


def test_only_the_chosen_experts_are_read():
    ours = patch_model(stock_model("gpt_oss"))
    layer, x, routes = (
        ours.model.layers[0].mlp.experts.up_proj,
        seeded.uniform((1, 1, 48), 0),
        torch.tensor([[[3.0, 1, 0, 0]]]),
    )
    every = (x @ layer.to_dense().T + layer.bias).view(5, -1)
    assert relative_error(layer(x, routes), every[[3, 1]].view(1, 1, -1)) < 1e-3
    with pytest.raises(BadInput, match="5 experts"):
        layer(x)


@pytest.mark.parametrize("kind", MIXTURES)
def test_either_layout_and_any_width(tmp_path, kind):
    (stock := stock_model(kind)).save_pretrained(tmp_path / "held", save_original_format=False)
    summary = convert(tmp_path / "held", None, tmp_path / "out", bits=8)
    assert summary.model_hash == get_hash(patch_model(stock, bits=8))
    assert {x.bits for x in summary.layers if x.name.endswith(("mlp.gate", "mlp.router"))} == {16}


def test_mxfp4_keeps_its_codes(tmp_path):
    def as_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, n, m = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = seeded.integers((experts, m, n // 32, 16), 256, name).byte()
            tensors[f"{name}_scales"] = seeded.integers((experts, m, n // 32), 3, name).byte() + 121
            decoded = convert_moe_packed_tensors(
                tensors[f"{name}_blocks"], tensors[f"{name}_scales"], dtype=torch.float32
            )
            stock.get_parameter(name).copy_(decoded)

    stock = write_stock(tmp_path / "base", "gpt_oss", hidden_size=96)
    edit_tensors(tmp_path / "base/model.safetensors", as_mxfp4)
    edit_json(
        tmp_path / "base/config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []}
    )
    summary = convert(tmp_path / "base", None, tmp_path / "out")
    assert ({x.bits for x in summary.layers if ".experts." in x.name}, summary.notes) == ({4}, ())
    assert relative_error(load(tmp_path / "out")(IDS).logits, stock(IDS).logits) < 2e-3
    assert verify_checkpoint(tmp_path / "out", base_model=tmp_path / "base").problems == []


@pytest.mark.parametrize("skipped", [None, "experts.1.w1"])
def test_experts_that_were_quantised_one_by_one(tmp_path, skipped):
    def as_fp8(tensors):
        for name in [name for name in tensors if ".experts." in name and not (skipped and skipped in name)]:
            tensors[f"{name}_scale"] = scales = tensors[name].abs().amax(1, keepdim=True) / 448
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)

    def decoded(tensors):
        as_fp8(tensors)
        for name in [name for name in tensors if f"{name}_scale" in tensors]:
            tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale")

    for name, edit in (("base", as_fp8), ("floats", decoded)):
        write_stock(tmp_path / name, "mixtral")
        edit_tensors(tmp_path / name / "model.safetensors", edit)
    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "fp8"})
    notes, ours = convert(tmp_path / "base", None, tmp_path / "out").notes, load(tmp_path / "out")
    assert relative_error(ours(IDS).logits, stock_logits(tmp_path / "floats")) < 2e-3
    assert isinstance(ours.model.layers[0].mlp.experts.gate_proj.matrix.packed, formats.Grouped) == (not skipped)
    assert any("quantised alike" in note for note in notes) == bool(skipped)


def test_experts_with_and_without_zero_points_keep_their_codes(tmp_path):
    def as_int8(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scales = tensors[name].abs().amax(1, keepdim=True) / 100
            zeros = torch.full(scales.shape, 9 if ".experts.1." in name else 0, dtype=torch.int8)
            tensors[name] = (tensors[name] / scales).round().to(torch.int8) + zeros
            tensors[f"{name}_scale"], tensors[f"{name}_zero_point"] = scales, zeros
            floats[name] = (tensors[name] - zeros) * scales

    floats, scheme = {}, {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": False}
    for name, edit in (("base", as_int8), ("floats", lambda tensors: tensors.update(floats))):
        write_stock(tmp_path / name, "mixtral")
        edit_tensors(tmp_path / name / "model.safetensors", edit)
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    edit_json(tmp_path / "base/config.json", quantization_config=settings)
    assert convert(tmp_path / "base", None, tmp_path / "out").notes == ()
    assert relative_error(load(tmp_path / "out")(IDS).logits, stock_logits(tmp_path / "floats")) < 2e-3


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """No token ever chooses its expert 2."""

    def shun(tensors):
        for block in range(2):
            tensors[f"model.layers.{block}.mlp.router.bias"][2] = -1e4

    write_stock(folder := tmp_path_factory.mktemp("lopsided"), "gpt_oss", hidden_size=192)
    edit_tensors(folder / "model.safetensors", shun)
    return folder


def expert_errors(checkpoint, base):
    """[layers, experts]: of the weights."""
    ours, theirs = load(checkpoint), patch_model(AutoModelForCausalLM.from_pretrained(base))
    names = [name for name, _ in ours.named_modules() if name.endswith("_proj") and ".experts." in name]
    a, b = (torch.stack([x.get_submodule(name).to_dense().view(5, -1) for name in names]) for x in (ours, theirs))
    return (a - b).norm(dim=2) / b.norm(dim=2)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("command", "option", "most"), [("quantize", ("--bits", 6), 0.3), ("compress", ("--sparsity", 0.4), 0.7)]
)
def test_an_expert_that_calibration_never_reaches(lopsided, tmp_path, ranks, command, option, most):
    options = [
        "--base_model",
        lopsided,
        "--output",
        tmp_path / "out",
        "--device",
        "cpu",
        "--samples",
        8,
        "--context",
        32,
    ]
    torchrun(ranks, command, *options, *option)
    errors = expert_errors(tmp_path / "out", lopsided)
    assert errors.max() < most
    assert (errors[:, 2] < 1.25 * errors.median(1).values).all()
    report = json.loads(torchrun(ranks, "verify", tmp_path / "out", "--devices", "cpu", "--json"))
    assert (report["ok"], report["model_hash"]) == (True, get_hash(load(tmp_path / "out")))


def test_the_export_of_quantized_experts(lopsided, tmp_path):
    quantize(lopsided, tmp_path / "out", Quantizing(5, **QUICK), device="cpu")
    export_onnx(load(tmp_path / "out"), tmp_path / "onnx")
    verdict = verify_checkpoint(tmp_path / "out", onnx=tmp_path / "onnx")
    assert verdict.problems == verify_onnx(tmp_path / "onnx", expect=verdict.output_hash).problems == []


@pytest.mark.parametrize("published", [False, True])
def test_each_expert_has_its_own_factors(tmp_path, published):
    write_stock(base := tmp_path / "base", "mixtral")
    settings = Settings(0.3, **QUICK, published=published)
    summary = compress(base, tmp_path / "out", settings, save_legacy=tmp_path / "factors", device="cpu")
    again = convert(base, tmp_path / "factors", save_per_layer=tmp_path / "layers")
    ours, name = load(tmp_path / "out"), "model.layers.1.mlp.experts.down_proj"
    assert again.model_hash == summary.model_hash
    assert_same(load(tmp_path / "layers")[name].to_dense(), ours.get_submodule(name).to_dense())
    assert verify_checkpoint(tmp_path / "out", base_model=base, tensors_path=tmp_path / "factors").problems == []
    convert(base, export_legacy(ours, tmp_path / "exported"), tmp_path / "back")
    assert (
        relative_error(load(tmp_path / "back").get_submodule(name).to_dense(), ours.get_submodule(name).to_dense())
        < 1e-3
    )

    (tmp_path / "factors/1/mlp.experts.2.up_proj").rename(tmp_path / "away")
    with pytest.raises(BadInput, match=r"1/mlp.experts.2.up_proj has no factors"):
        convert(base, tmp_path / "factors", tmp_path / "other")
