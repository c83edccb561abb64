"""Models that other libraries quantised, pruned or adapted, as those libraries saved them."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from helpers import OTHERS, assert_same, edit_json, edit_tensors, listing, relative_error, torchrun
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from samebits.convert import convert, export_onnx, from_onnx, load, patch_model
from samebits.sparse_ops import BadInput, formats, seeded
from samebits.verify import get_hash, verify_checkpoint

SOURCES = sorted(path.parent.name for path in OTHERS.glob("*/expected.npz"))
UP, IDS = "model.layers.0.mlp.up_proj", seeded.integers((1, 9), 64, 0)


@pytest.fixture(autouse=True)
def beside_the_base_model(monkeypatch):
    """An adapter names it by a relative path."""
    monkeypatch.chdir(OTHERS)


def copied(name, tmp_path):
    return shutil.copytree(OTHERS / name, tmp_path / name)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.mark.parametrize("name", SOURCES)
def test_the_weights_are_the_librarys_own(name, tmp_path):
    convert(name, None, tmp_path / "c")
    model, stored = load(tmp_path / "c"), sum(x.stat().st_size for x in (OTHERS / name).glob("*.safetensors"))
    for key, expected in np.load(OTHERS / name / "expected.npz").items():
        weight = model.get_submodule(key.removesuffix(".weight")).to_dense().double()
        probe = (torch.arange(weight.shape[1]).double() ** 2).cos()
        assert relative_error(weight @ probe, torch.from_numpy(expected)) < (3e-3 if name == "ct-nvfp4" else 5e-4), key
    assert name.startswith("lora") or sum(x.nbytes for x in model.buffers()) < 1.15 * stored


@pytest.mark.parametrize("name", ["gptq-4bit-asym-actorder", "mlx-mixed", "ct13-24-fp8", "bnb-nf4-double", "lora-dora"])
def test_every_runner_agrees(name, tmp_path):
    convert(name, None, tmp_path / "c")
    verdict = verify_checkpoint(tmp_path / "c", devices=["cpu"], base_model=name)
    assert (verdict.problems, verdict.quality.mean_kl < 1e-4) == ([], True)
    assert (
        "not what the sources convert to"
        in verify_checkpoint(tmp_path / "c", devices=["cpu"], base_model="float").problems[0]
    )


@pytest.mark.parametrize("default_type", [torch.float32, torch.bfloat16])
def test_a_conversion_is_pinned(tmp_path, default_type, request):
    """They are the same with any instruction set and number of threads."""
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default_type)
    hashes = [convert(name, None, tmp_path / name).model_hash for name in SOURCES]
    assert get_hash(hashes) == "ac61d87cbded14da234bc792b1cd5ae94d1f78ac11642d81a2b0be3ea24f5956"


def test_reordered_columns_leave_and_return(tmp_path):
    convert("gptq-4bit-asym-actorder", None, tmp_path / "c", torch_pt_path=tmp_path / "m.pt")
    model = load(tmp_path / "c")
    assert model.get_submodule(UP).matrix.packed.order is not None
    assert_same(load(tmp_path / "m.pt")(IDS).logits, logits := model(IDS).logits)
    past = {f"past_key_values.0.{x}": torch.zeros(1, 2, 0, 32) for x in ("key", "value")}
    feeds = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "position_ids": torch.arange(9)[None]} | past
    assert_same(from_onnx(export_onnx(model, tmp_path / "o"))(*feeds.values())[0], logits)
    expected = verify_checkpoint(tmp_path / "c", devices=["cpu"]).output_hash
    assert json.loads(torchrun(2, "verify", tmp_path / "c", "--json"))["output_hash"] == expected


def test_the_summary_names_what_is_not_applied(cli, tmp_path):
    out = cli("convert", "--base_model", "ct-fp8-static-kv", "--output", tmp_path / "c").out
    assert all(x in out for x in ("not applied", "input_activations = float8", "kv_cache_scheme", "k_scale"))
    assert json.loads((tmp_path / "c/config.json").read_text()).keys() & {"quantization_config"} == set()


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("awq", "scales"),
        ("gptq-3bit", "qzeros"),
        ("ct-w8a8", "weight_scale"),
        ("ct-w3-asym", "weight_zero_point"),
        ("ct13-w4-actorder", "weight_g_idx"),
        ("ct13-24-fp8", "weight_scale"),
        ("ct13-bitmask", "bitmask"),
        ("fp8-block", "weight_scale_inv"),
        ("bnb-fp4", "weight.absmax"),
        ("bnb-int8", "SCB"),
        ("mlx-mixed", "scales"),
    ],
)
def test_a_missing_or_cut_tensor(cli, tmp_path, name, part):
    source, key = copied(name, tmp_path), f"{UP}.{part}"
    for edit in (lambda x: x.update({key: x[key][:-1].clone()}), lambda x: x.pop(key)):
        edit_tensors(source / "model.safetensors", edit)
        before, result = listing(tmp_path), cli("convert", "--base_model", source, "--output", tmp_path / "c")
        assert (result.status, "up_proj" in result.err, listing(tmp_path)) == (2, True, before), result.err
    assert f"{key} is missing" in result.err


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x[f"{UP}.scales"].fill_(torch.nan), "NaN"),
        (lambda x: x[f"{UP}.g_idx"].fill_(1), "g_idx|groups"),
        (lambda x: x.update({f"{UP}.bias": torch.ones(256)}), "bias is not zero"),
        (lambda x: x.update({f"{UP}.rotation": torch.ones(2)}), "rotation has no place"),
    ],
)
def test_a_tensor_that_cannot_be_honoured(tmp_path, edit, message):
    edit_tensors((source := copied("gptq-3bit", tmp_path)) / "model.safetensors", edit)
    with pytest.raises(BadInput, match=message):
        convert(source, None, tmp_path / "c")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "aqlm"}, "method 'aqlm'"),
        ("awq", {"version": "gemv"}, "version = 'gemv'"),
        ("gptq-3bit", {"is_marlin_format": True}, "is_marlin_format"),
        ("ct-w8a8", {"format": "marlin-24"}, "'marlin-24'"),
        ("ct-w8a8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-w8a8", {"sparsity_config": "x"}, "not an object"),
        ("fp8-block", {"weight_block_size": [128, 128]}, "blocks of 128×128"),
    ],
)
def test_a_setting_that_cannot_be_honoured(tmp_path, name, changes, message):
    edit_settings(source := copied(name, tmp_path), **changes)
    with pytest.raises(BadInput, match=message):
        convert(source, None, tmp_path / "c")


def test_groups_that_no_kernel_takes_are_widened(tmp_path):
    edit_settings(source := copied("fp8-block", tmp_path), weight_block_size=[32, 8])
    edit_tensors(
        source / "model.safetensors",
        lambda x: x.update({k: v.repeat_interleave(8, 1) for k, v in x.items() if "_inv" in k}),
    )
    assert "groups of 8" in convert(source, None, tmp_path / "c").notes[-1]
    convert("fp8-block", None, tmp_path / "d")
    assert relative_error(*(load(tmp_path / x).get_submodule(UP).to_dense() for x in "cd")) < 5e-4


def test_pruned_int8_keeps_its_codes(tmp_path):
    def prune(tensors):
        tensors[f"{UP}.weight"][:, ::2] = 0

    edit_tensors((source := copied("ct-w8a8", tmp_path)) / "model.safetensors", prune)
    convert(source, None, tmp_path / "c")
    stored, matrix = load_file(source / "model.safetensors"), load(tmp_path / "c").get_submodule(UP).matrix
    assert type(matrix.packed) is formats.Sparse8
    assert torch.equal(matrix.to_dense(), stored[f"{UP}.weight"] * stored[f"{UP}.weight_scale"].float())


@pytest.mark.parametrize("name", ["bnb-nf4-double", "bnb-int8", "ct-mixed", "ct-w8a8", "ct-fp8-static-kv"])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_loaded_model(name, has_run, tmp_path):
    summary, model = convert(name, None, tmp_path / "c"), AutoModelForCausalLM.from_pretrained(name, device_map="cpu")
    if has_run:  # which unpacks or repacks its weights
        model.eval()(IDS)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        patch_model(model)
    assert set(summary.notes) <= {str(x.message) for x in seen}
    if has_run and name == "bnb-nf4-double":  # on some processors that rounds its scales for good
        assert relative_error(model(IDS).logits, load(tmp_path / "c")(IDS).logits) < 0.03
    else:
        assert get_hash(model) == summary.model_hash


@pytest.mark.parametrize("name", ["ct-w8a8", "ct-fp8-block", "ct13-24-fp8"])
def test_codes_that_were_cast_to_floats(name, tmp_path):
    def cast(tensors, gain=1):
        tensors |= {key: x.float() * gain for key, x in tensors.items() if x.dtype in (torch.int8, torch.float8_e4m3fn)}

    edit_tensors((source := copied(name, tmp_path)) / "model.safetensors", cast)
    assert convert(source, None, tmp_path / "c").model_hash == convert(name, None, tmp_path / "d").model_hash
    edit_tensors((source := copied(name, tmp_path / "other")) / "model.safetensors", lambda x: cast(x, 0.9))
    with pytest.raises(BadInput, match="neither codes nor"):
        convert(source, None, tmp_path / "e")


def test_a_folder_that_says_two_things(tmp_path):
    edit_json((source := copied("gptq-3bit", tmp_path)) / "quantize_config.json", checkpoint_format="gptq_v2")
    with pytest.raises(BadInput, match="disagree on checkpoint_format"):
        convert(source, None, tmp_path / "c")
    shutil.copy("float/model.safetensors", source := copied("autogptq-4bit", tmp_path))
    with pytest.raises(BadInput, match="two models"):
        convert(source, None, tmp_path / "c")


def test_e5m2_is_widened_and_the_summary_says_so(tmp_path):
    source, key = copied("fp8-block", tmp_path), f"{UP}.weight"
    edit_tensors(source / "model.safetensors", lambda x: x.update({key: x[key].float().to(torch.float8_e5m2)}))
    summary = convert(source, None, tmp_path / "c")
    assert ("E5M2" in summary.notes[-1], next(x.bits for x in summary.layers if x.name == UP)) == (True, 16)
