"""Files that each release wrote still open, verify and replay, with the hashes that they had then."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same

from samebits.convert import from_onnx, load
from samebits.convert.checkpoint import config
from samebits.convert.finetune import TrainingReceipt
from samebits.convert.receipts import CHECKPOINT, TRAINING
from samebits.sparse_ops import arithmetic, seeded
from samebits.verify import get_hash
from samebits.verify.receipts import kinds as receipts

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/hashes.json"))
IDS = seeded.integers((1, 48), 64, 0)
LLAMA = "checkpoints/llama-sparse-16"
REPLAYS = {
    "verification": [LLAMA],
    "verification-of-a-prompt": [LLAMA, "--onnx", "onnx/llama-sparse-16"],
    "verification-of-qwen3": ["checkpoints/qwen3-sparse-8"],
    "generation": [LLAMA],
    "generation-of-a-chat": [LLAMA],
    "graph": ["graph/model.onnx"],
    "graph-with-inputs": ["graph/model.onnx", "--inputs", "graph/inputs.npz"],
    "graph-captured": ["graph/captured.onnx"],
    "graph-exported": ["onnx/llama-sparse-16"],
}


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def hashes(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return json.loads(Path("hashes.json").read_text())


def test_every_model_loads_with_its_hashes(hashes):
    assert len(hashes) == 18
    for path, expected in hashes.items():
        model = load(Path(path))
        assert {"model": get_hash(model), "output": get_hash(model(IDS).logits)} == expected, path


@pytest.mark.parametrize("name", ["llama-sparse-16", "mistral-dense-8", "qwen2-sparse-8", "qwen3-dense-16"])
def test_a_checkpoint_verifies(hashes, cli, name):
    result = cli("verify", f"checkpoints/{name}", "--expect", hashes[f"checkpoints/{name}"]["output"])
    assert result.status == 0, result.out + result.err


def test_single_layers(hashes):
    model, layers = load(LLAMA), load("layers")
    assert len(layers) == 13
    assert all(get_hash(layer) == get_hash(model.get_submodule(name)) for name, layer in layers.items())


@pytest.mark.parametrize("name", ["llama-sparse-16", "mistral-dense-8", "qwen3-sparse-8"])
def test_an_export_verifies_and_loads(hashes, cli, name):
    expected = hashes[f"checkpoints/{name}"]["output"]
    for subject in ([f"checkpoints/{name}", "--onnx", f"onnx/{name}"], [f"onnx/{name}"]):
        result = cli("verify", *subject, "--expect", expected)
        assert result.status == 0, result.out + result.err
    module = from_onnx(f"onnx/{name}")
    pasts = [torch.zeros(1, 2, 0, 8)] * (len(module.input_names) - 3)
    logits = module(IDS, torch.ones_like(IDS), torch.arange(48)[None], *pasts)[0]
    assert_same(logits, load(f"checkpoints/{name}")(IDS).logits)


@pytest.mark.parametrize("name", REPLAYS)
def test_a_receipt_replays(hashes, cli, name):
    result = cli("verify", *REPLAYS[name], "--replay", f"receipts/{name}.json", "--json")
    assert result.status == 0, result.out + result.err
    recorded = json.loads(Path(f"receipts/{name}.json").read_text())
    assert json.loads(result.out)["output_hash"] == recorded["output_hash"]


def test_a_fine_tuning_replays(hashes, cli, tmp_path):
    result = cli("finetune", LLAMA, "--text", "text.txt", "--replay", "tuned/finetune.json", "--output", tmp_path / "t")
    assert result.status == 0, result.out + result.err
    assert get_hash(load(tmp_path / "t")) == hashes["tuned"]["model"]


def test_later_versions_still_read_them(hashes, monkeypatch):
    monkeypatch.setitem(config.NEWEST, "format_version", 99)
    monkeypatch.setattr(arithmetic, "VERSION", 99)
    for kind in (CHECKPOINT, TRAINING):
        for key in kind.versions:
            monkeypatch.setitem(kind.versions, key, 99)
    for path in (LLAMA, "model.pt"):
        assert get_hash(model := load(path)) == hashes[path]["model"]
        assert model.config.format_version < 99  # so that saving it again does not shut out older releases
    assert receipts.Receipt.read("receipts/generation.json").model_hash == hashes[LLAMA]["model"]
    assert TrainingReceipt.read("tuned/finetune.json").output_hash == hashes["tuned"]["model"]
