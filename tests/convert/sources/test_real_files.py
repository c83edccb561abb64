"""Files as users really have them give the clean files' model, or a message that names the cause."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from helpers import edit_json, edit_tensors
from huggingface_hub.errors import GatedRepoError
from published import compressed_layer, pickled, whole_model
from safetensors.torch import load_file, save_file

from samebits.convert import convert, load
from samebits.convert.sources import weights
from samebits.sparse_ops import BadInput
from samebits.verify import get_hash

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4567\n"


def converted(files, factors=None, base=None):
    convert(base or files.base, factors or files.factors, files.root / "out", overwrite=True)
    return get_hash(load(files.root / "out"))


@pytest.fixture
def clean(files):
    """Rounds the factors to what every float type holds, empties a row of each b, and gives the model's hash."""
    for path in files.factors.glob("*/*/[ab]"):
        factor = torch.load(path).to_dense().bfloat16().half().float()
        torch.save(factor.index_fill(0, torch.tensor([2]), 0).to_sparse_csr(), path)
    return converted(files)


def csr(x, index=torch.int64, backwards=False):
    """With a stored zero wherever column 0 is empty."""
    kept = (x != 0).index_fill(1, torch.tensor([0]), True)
    rows, columns = (kept.flip(1) if backwards else kept).nonzero().T
    columns = x.shape[1] - 1 - columns if backwards else columns
    offsets = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
    return torch.sparse_csr_tensor(offsets.to(index), columns.to(index).contiguous(), x[rows, columns], x.shape)


FORMS = {
    "dense": lambda x: x,
    "transposed in memory": lambda x: x.T.contiguous().T,
    "CSC": lambda x: x.to_sparse_csc(),
    "COO, unsorted": lambda x: torch.sparse_coo_tensor(x.nonzero().flip(0).T, x[x != 0].flip(0), x.shape),
    "float16": lambda x: x.half().to_sparse_csr(),
    "bfloat16": lambda x: x.bfloat16().to_sparse_csc(),
    "float64": lambda x: x.double().to_sparse_coo(),
    "int32 indices and stored zeros": lambda x: csr(x, torch.int32),
    "unsorted columns": lambda x: csr(x, backwards=True),
    "Parameter": torch.nn.Parameter,
    "sparse Parameter": lambda x: torch.nn.Parameter(x.to_sparse_csr(), requires_grad=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_factor(files, clean, form):
    for path in files.factors.glob("*/*/[ab]"):
        torch.save(FORMS[form](torch.load(path).to_dense()), path)
    assert converted(files) == clean


def test_factors_saved_from_a_gpu(files, clean, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    for path in files.factors.glob("*/*/[ab]"):
        torch.save(torch.load(path, map_location="cpu"), path)
        assert b"cuda:7" in path.read_bytes()
    assert converted(files) == clean


def test_untidy_folders(files, clean):
    outer = files.root / "my factors é"
    (outer / "logs").mkdir(parents=True)
    inner = files.factors.rename(outer / "run 1")
    for stray in (".DS_Store", "args.pt", "0/log.txt", "0/._mlp.up_proj", "0/mlp.up_proj/.DS_Store", "../logs/1.txt"):
        (inner / stray).write_text("x")
    (inner / "0/mlp.up_proj/a").rename(inner / "0/mlp.up_proj/a.pt")
    for number, name in enumerate(("1", "0/mlp.gate_proj", "0/mlp.up_proj/b")):
        (inner / name).symlink_to((inner / name).rename(files.root / f"moved {number}"))
    assert converted(files, f"{outer}/") == clean
    shutil.copytree(inner, outer / "run 2")
    with pytest.raises(BadInput, match="several sets of factors"):
        converted(files, outer)


def test_compressed_layers(files, clean):
    for folder in files.factors.glob("*/*"):
        pickled(compressed_layer(folder), files.root / "compressed" / folder.relative_to(files.factors))
    assert converted(files, files.root / "compressed") == clean


def test_whole_models(files, clean, cli, monkeypatch):
    monkeypatch.setattr(weights, "MAPPED_BYTES", 30000)
    model = whole_model(files)
    model.save_pretrained(files.root / "around/saved", max_shard_size=20000)
    sources = [pickled(model, files.root / "whole.pt"), pickled(model.state_dict(), files.root / "state")]
    for source in (*sources, files.root / "around/saved", files.root / "around"):
        assert converted(files, source) == clean
        assert "1/mlp.up_proj" in cli("inspect", source, "--layers").out
    with pytest.raises(BadInput, match="tensor_type is legacy"):
        convert(files.base, sources[0], files.root / "other", tensor_type="legacy")
    with pytest.raises(BadInput, match="nor a whole model with compressed layers"):
        converted(files, files.base)


def test_a_whole_model_that_was_trained_is_not_mixed_with_its_base(files, clean):
    model = whole_model(files)
    model.model.norm.weight.data[3] = 7
    model.save_pretrained(saved := files.root / "saved")
    with pytest.raises(BadInput, match=r"model\.norm\.weight is not the base model's.*as --base_model too"):
        converted(files, saved)
    assert converted(files, saved, base=saved) != clean
    assert load(files.root / "out").model.norm.weight[3] == 7
    with pytest.raises(BadInput, match="as --tensors_path too"):
        convert(saved, None, files.root / "other")


@pytest.mark.parametrize("function", [os.system, eval, shutil.rmtree])
def test_a_dangerous_pickle_runs_nothing(files, function):
    class Trap:
        def __reduce__(self):
            ran = files.root / "ran"
            return function, ({os.system: f"touch {ran}", eval: f"open('{ran}', 'w')"}.get(function, str(files.onnx)),)

    for path, source in ((files.root / "whole.pt",) * 2, (files.factors / "0/mlp.up_proj/a", files.factors)):
        torch.save(Trap(), path)
        with pytest.raises(BadInput):
            converted(files, source)
    assert files.onnx.exists()
    assert not (files.root / "ran").exists()


@pytest.mark.parametrize(("stem", "suffix"), [("model", "safetensors"), ("pytorch_model", "bin")])
@pytest.mark.parametrize("shards", [1, 3])
def test_forms_of_a_base_model(files, stem, suffix, shards):
    """Each also has the tied weight under its other name, the older RoPE keys, and no tokenizer."""
    tensors, settings = (
        load_file(files.base / "model.safetensors"),
        json.loads((files.base / "config.json").read_text()),
    )
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    settings |= {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (base := files.root / "other base").mkdir()
    (base / "config.json").write_text(json.dumps(settings, indent=1), encoding="utf-8-sig", newline="\r\n")
    places = {name: f"{stem}{f'-{i % shards}' * (shards > 1)}.{suffix}" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        shard = {name: x.clone() for name, x in tensors.items() if places[name] == file}
        (torch.save if suffix == "bin" else save_file)(shard, base / file)
    if shards > 1:
        (base / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    assert converted(files, base=base) == get_hash(load(files.checkpoint))


def test_both_spellings_of_a_rope_scaling(files):
    scaling = {"factor": 4.0}
    edit_json(files.base / "config.json", rope_parameters=scaling | {"rope_type": "linear", "rope_theta": 500.0})
    expected, settings = converted(files), json.loads((files.base / "config.json").read_text())
    del settings["rope_parameters"]
    settings |= {"rope_theta": 500, "rope_scaling": scaling | {"type": "linear"}}
    (files.base / "config.json").write_text(json.dumps(settings))
    assert converted(files) == expected != get_hash(load(files.checkpoint))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError("401\nmore", response=mock.MagicMock()), "is gated"),
        (ConnectionError("no route\nmore"), "could not be fetched"),
    ],
)
def test_a_model_that_cannot_be_had(cli, tmp_path, monkeypatch, error, message):
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=error))
    result = cli("convert", "--base_model", "some/model", "--output", tmp_path / "out")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


@pytest.mark.parametrize(
    "name",
    [
        "base/model.safetensors",
        "base/tokenizer.json",
        "factors/1/mlp.up_proj/b",
        "checkpoint/samebits-00001.safetensors",
    ],
)
def test_git_lfs_pointers(files, name):
    (files.root / name).write_text(LFS)
    with pytest.raises(BadInput, match=f"{name} is a Git LFS pointer"):
        load(files.checkpoint) if name.startswith("checkpoint") else converted(files)


@pytest.mark.parametrize(
    ("suffix", "text"), [("txt", "w1 w2\n\n\nw3 w4\n"), ("jsonl", '{"text": "w1 w2"}\n\n\n{"text": "w3 w4"}\n')]
)
def test_text_from_windows(files, cli, suffix, text):
    paths = files.root / f"clean.{suffix}", files.root / f"windows.{suffix}"
    paths[0].write_text(text)
    paths[1].write_text(text, encoding="utf-8-sig", newline="\r\n")
    scores = [cli("eval", files.checkpoint, "--text", path) for path in paths]
    assert (scores[1].status, scores[1].out) == (0, scores[0].out)


def huge_factors(files):
    for name in "ab":
        torch.save(torch.zeros(1, 1).expand(2**17, 2**17), files.factors / "0/mlp.up_proj" / name)


def huge_header(files):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}).encode()
    (files.base / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (lambda f: edit_json(f.base / "config.json", num_hidden_layers=10**12), "num_hidden_layers is 1000000000000"),
        (lambda f: edit_json(f.base / "config.json", vocab_size=10**12), "it must be 1 to 1048576"),
        (lambda f: edit_json(f.base / "config.json", intermediate_size=2**17 + 1), "it must be 1 to 131072"),
        (lambda f: edit_json(f.base / "config.json", num_attention_heads=2**16, head_dim=12, hidden_size=2**16), "×"),
        (lambda f: edit_tensors(f.base / "model.safetensors", lambda x: x.clear()), "has no tensor"),
        (huge_factors, "but the layer is 80×48"),
        (huge_header, "truncated or not a safetensors file"),
    ],
)
def test_a_huge_claim_is_refused(files, claim, message):
    claim(files)
    with pytest.raises(BadInput, match=message):
        converted(files)


def test_huge_factors_are_not_inspected(files, cli):
    huge_factors(files)
    assert "at most 2^30 entries" in cli("inspect", files.factors).err
