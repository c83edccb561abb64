"""An output destroys only what an earlier output wrote."""

import json
import os
import shutil
import stat

import pytest
import torch
from helpers import ROOT, edit_json, edit_tensors, listing
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.convert import convert, export_hf, from_onnx, load, save_onnx
from samebits.convert.staging import staged_file, staged_folder
from samebits.convert.staging.kinds import ONNX
from samebits.sparse_ops import BadInput

RELEASED = ROOT / "tests/released/0.1.0"
MINE = [
    "100/thesis.tex",
    "0/notes",
    "007",
    "model-notes.safetensors",
    "samebits-backup.safetensors",
    "model.onnx.data.bak",
    "README.md",
    "runs/config.json",
]
KINDS = {
    "checkpoint": "tuned",
    "onnx": "onnx/qwen3-sparse-8",
    "hf": "hf",
    "legacy": "legacy",
    "layers": "layers/factors",
}


def command(files, kind, folder):
    """It writes `folder/factors`."""
    sources = ["convert", "--base_model", files.base, "--tensors_path", files.factors]
    return {
        "checkpoint": [*sources, "--output", folder / "factors"],
        "layers": [*sources, "--save_per_layer", folder],
    }.get(kind, ["export", files.checkpoint, "--format", kind, "--output", folder / "factors"])


def add_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


@pytest.mark.parametrize("earlier", ["nothing", "0.1.0", "recorded"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_earlier_output_goes_and_all_else_stays(cli, files, kind, earlier):
    used, clean = files.root / "used", files.root / "clean"
    if earlier == "recorded":
        assert cli(*command(files, kind, used)).status == 0
    elif earlier == "0.1.0":
        shutil.copytree(RELEASED / KINDS[kind], used / "factors")
    # The new output has fewer files: no tokenizer, and no second block's factors.
    for path in (*files.base.glob("tok*"), *files.base.glob("chat*")):
        path.unlink()
    shutil.rmtree(files.factors / "1")
    convert(files.base, files.factors, files.checkpoint, overwrite=True)
    assert cli(*command(files, kind, clean)).status == 0
    for folder in (used, clean):
        add_files(folder / "factors", MINE)
    before = listing(used)
    assert "already exists" in cli(*command(files, kind, used)).err
    assert listing(used) == before
    result = cli(*command(files, kind, used), "--overwrite")
    assert result.status == 0, result.err
    assert listing(used) == listing(clean)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("checkpoint", "config.json"),
        ("checkpoint", "chat_template.jinja"),
        ("checkpoint", "special_tokens_map.json"),
        ("checkpoint", "samebits.json"),
        ("hf", "model.safetensors"),
        ("hf", "tokenizer.json"),
        ("onnx", "model.onnx"),
        ("onnx", "model.onnx.data"),
        ("legacy", "0/mlp.up_proj/a"),
        ("legacy", "9/mlp.up_proj/b.pt"),
        ("legacy", "0"),
        ("layers", "0/mlp.up_proj"),
    ],
)
def test_a_file_of_the_users_is_neither_replaced_nor_adopted(cli, files, kind, name):
    add_files(files.root / "out/factors", [name])
    before = listing(files.root)
    result = cli(*command(files, kind, files.root / "out"), "--overwrite")
    assert (result.status, f"holds {name}, which is not known" in result.err) == (2, True), result.err
    assert listing(files.root) == before


def test_other_tools_files_of_the_same_layout_are_refused(cli, files):
    for dtype in (torch.bfloat16, torch.float32):
        stock = AutoModelForCausalLM.from_pretrained(files.base).to(dtype).float()
        stock.save_pretrained(files.root / "hf/factors")
        assert cli(*command(files, "hf", files.root / "hf"), "--overwrite").status == 2
    shutil.copytree(files.factors, files.root / "legacy/factors")
    torch.save(torch.load(path := files.root / "legacy/factors/0/mlp.up_proj/a"), path)
    shutil.copytree(RELEASED / "graph", files.root / "onnx/factors")
    before = listing(files.root)
    for kind in ("legacy", "onnx"):
        assert cli(*command(files, kind, files.root / kind), "--overwrite").status == 2
    assert listing(files.root) == before


def test_an_eight_bit_export_is_known_without_its_record(files):
    model = load(RELEASED / "checkpoints/qwen2-dense-8")
    (export_hf(model, files.root / "hf") / ".samebits-hf.json").unlink()
    export_hf(load(files.checkpoint), files.root / "hf", overwrite=True)
    assert json.loads((files.root / "hf/config.json").read_text())["model_type"] == "llama"


def test_an_export_that_was_trained_in_place_is_the_users(cli, files):
    assert cli(*command(files, "hf", files.root / "out")).status == 0
    edit_tensors(files.root / "out/factors/model.safetensors", lambda x: [y.add_(1e-3) for y in x.values()])
    assert "holds model.safetensors" in cli(*command(files, "hf", files.root / "out"), "--overwrite").err


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_trained_from_an_export_is_the_users(cli, files, in_place):
    """Its embedding is still the export's."""
    assert cli(*command(files, "hf", files.root / "out")).status == 0
    stock, mine = AutoModelForCausalLM.from_pretrained(files.root / "out/factors"), "out" if in_place else "mine"
    stock.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    stock.save_pretrained(files.root / mine / "factors")
    assert "which is not known" in cli(*command(files, "hf", files.root / mine), "--overwrite").err


@pytest.mark.parametrize("name", ["samebits-00001.safetensors", "samebits.json", "generation_config.json"])
def test_a_damaged_checkpoint_can_be_made_again(files, name):
    load(files.checkpoint).save_pretrained(files.checkpoint)
    os.truncate(files.checkpoint / name, 50)
    convert(files.base, None, files.checkpoint, overwrite=True)
    assert load(files.checkpoint).config.vocab_size == 64


def test_a_record_reaches_nothing_outside_its_folder(cli, files):
    shutil.copytree(files.onnx, other := files.root / "other")
    (files.onnx / "link").symlink_to(other)
    mark = json.loads((record := files.onnx / ".samebits-onnx.json").read_text())["files"]
    outside = ["../other/model.onnx", str(other / "model.onnx"), "link/model.onnx"]
    edit_json(record, files=mark | dict.fromkeys(outside, mark["model.onnx"]))
    assert cli("export", files.checkpoint, "--output", files.onnx, "--overwrite").status == 0
    assert (other / "model.onnx").is_file()


def test_two_kinds_of_output_share_a_folder_unless_both_have_a_config(cli, files):
    for kind in ("legacy", "onnx", "legacy", "onnx"):
        result = cli("export", files.checkpoint, "--output", files.root / "both", "--format", kind, "--overwrite")
        assert result.status == 0, result.err
    assert cli("verify", files.checkpoint, "--onnx", files.root / "both", "--tokens", 2).status == 0
    assert (files.root / "both/0").is_dir()
    before = listing(other := shutil.copytree(files.checkpoint, files.root / "other"))
    assert "holds a samebits checkpoint" in cli("export", files.checkpoint, "--output", other, "--overwrite").err
    assert listing(other) == before


def test_save_pretrained_keeps_the_tokenizer_and_drops_a_stale_receipt(files):
    shutil.copytree(RELEASED / "tuned", folder := files.root / "tuned")
    load(files.checkpoint).save_pretrained(folder)
    assert not (folder / "finetune.json").exists()
    assert AutoTokenizer.from_pretrained(folder).chat_template
    convert(files.base, None, folder, overwrite=True)  # the tokenizer is still on record

    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    for part in (tokenizer, model.config, model.generation_config, model, tokenizer, model):
        part.save_pretrained(files.root / "saved")
    assert AutoTokenizer.from_pretrained(files.root / "saved").chat_template
    with pytest.raises(BadInput, match="not known to be"):
        model.save_pretrained(files.base)


@pytest.mark.parametrize("overwrite", [False, True])
def test_what_appears_during_the_work_is_kept(tmp_path, overwrite):
    with (
        pytest.raises(BadInput, match=r"holds model\.onnx"),
        staged_folder(tmp_path / "out", overwrite, ONNX) as folder,
    ):
        (folder / "model.onnx").write_text("ours")
        add_files(tmp_path / "out", ["model.onnx"])
    with pytest.raises(BadInput, match="exists|pipe"), staged_file(tmp_path / "file", overwrite) as path:  # noqa: RUF043
        path.write_text("ours")
        os.mkfifo(tmp_path / "file") if overwrite else (tmp_path / "file").write_text("mine")
    assert listing(tmp_path) == {"out": False, "out/model.onnx": b"my model.onnx", "file": not overwrite and b"mine"}


def test_a_replaced_file_keeps_its_permissions_and_a_link_its_target(tmp_path):
    (private := tmp_path / "private").write_text("old")
    private.chmod(0o600)
    (tmp_path / "link").symlink_to(private)
    for name in ("private", "link"):
        with staged_file(tmp_path / name, True) as path:
            path.write_text(name)
    assert (private.read_text(), stat.S_IMODE(private.stat().st_mode)) == ("private", 0o600)


def test_a_saved_graph_and_its_data_change_together(tmp_path):
    module, path = from_onnx(RELEASED / "graph/model.onnx"), tmp_path / "m.onnx"
    for external in (True, True, False):
        save_onnx(module, path, overwrite=True, external_data=external)
        assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"][: 1 + external]
    add_files(tmp_path, ["m.onnx.data"])
    save_onnx(module, path, overwrite=True)
    with pytest.raises(BadInput, match="data is in the way"):
        save_onnx(module, path, overwrite=True, external_data=True)
    assert (tmp_path / "m.onnx.data").read_text() == "my m.onnx.data"


@pytest.mark.parametrize("name", ["case.safetensors", "case-2.safetensors"])
def test_a_reproducer_replaces_only_a_reproducer(cli, files, name):
    shutil.copy(files.base / "model.safetensors", files.root / name)
    result = cli("verify", files.checkpoint, "--reproducer", files.root / "case.safetensors", "--overwrite")
    assert (result.status, f"{name} is not an earlier reproducer" in result.err) == (2, True)
