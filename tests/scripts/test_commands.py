import csv
import json
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same, flip_byte, needs_linux

from samebits.convert import load
from samebits.sparse_ops import Damaged, Reference, seeded, use_backend
from samebits.verify import get_hash
from samebits.verify.bench import llama_cpp, products, timing
from samebits.verify.pinned import DEMO_OUTPUT


def test_help_imports_no_torch():
    code = "import sys, samebits.scripts.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_selftest(cli):
    result = cli("selftest")
    assert result.status == 0
    assert "ONNX Runtime" in result.out


def test_demo(cli):
    result = cli("demo")
    assert result.status == 0
    assert f"computed  {DEMO_OUTPUT}" in result.out


def test_convert_ends_with_a_table(cli, files):
    output = files.root / "[red]out"
    result = cli("convert", "--base_model", files.base, "--tensors_path", files.factors, "--output", output, "--layers")
    row = next(line.split() for line in result.out.splitlines() if line.startswith("0/mlp.up_proj"))
    layer = load(output).model.layers[0].mlp.up_proj
    assert row[1:6] == ["80×48", "48", f"{layer.density:.1%}", "16", f"{products.weight_bytes(layer):,}"]
    assert 0 < float(row[6]) < 1e-3
    assert "[red]out" in result.out
    assert f"model hash: {get_hash(load(output))}" in result.out


def test_the_legacy_command_line(files):
    command = [sys.executable, ROOT / "scripts/convert_legacy_format.py", "--base_model", files.base]
    command += ["--tensors_path", f"{files.factors}/", "--tensor_type", "legacy", "--sparse_strategy", "csr"]
    subprocess.run([*command, "--save_per_layer", "layers", "--torch_pt_path", "model.pt"], cwd=files.root, check=True)
    model, file = load(files.checkpoint), files.root / "layers/factors/1/mlp.up_proj"
    assert get_hash(load(files.root / "model.pt")) == get_hash(model)
    x = seeded.uniform((2, 48), 0)
    assert_same(load(file)(x), model.model.layers[1].mlp.up_proj(x))
    assert torch.load(file, weights_only=True)["m"] == 80
    found = load(files.root / "layers")
    assert len(found) == 13
    assert all(get_hash(layer) == get_hash(model.get_submodule(name)) for name, layer in found.items())
    flip_byte(file, file.read_bytes().index(found["model.layers.1.mlp.up_proj"].a.values.numpy().tobytes()))
    with pytest.raises(Damaged, match="SHA-256"):
        load(file)


def test_inspect_opens_saved_layers(cli, files):
    cli("convert", "--base_model", files.base, "--tensors_path", files.factors, "--save_per_layer", files.root / "all")
    for folder in ("all", "all/factors"):
        result = cli(
            "inspect", files.root / folder, "--plot", files.root / "p.png", "--layer", "1/mlp.up_proj", "--overwrite"
        )
        assert (result.status, "13 of 13 layers are sparse" in result.out) == (0, True)
    assert "go with --plot" in cli("inspect", files.checkpoint, "--layer", "1/mlp.up_proj").err


def test_generate(cli, files):
    def text(*options):
        result = cli("generate", files.checkpoint, "--prompt", "w5 w6", "--max-new-tokens", 12, *options)
        assert result.status == 0
        assert "first token in" in result.err
        return result.out.split()

    def greedy(*ids):
        return [f"w{i}" for i in load(files.checkpoint).generate(torch.tensor([ids]), max_new_tokens=12)[0].tolist()]

    assert text() == greedy(5, 6)
    assert text("--chat") == greedy(7, 5, 6, 8)[4:]
    with use_backend(Reference()):
        sampled = text("--seed", 1)
    assert text("--seed", 1) == sampled != text("--seed", 2)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(products, "TURN_SECONDS", 1e-4)
    for module in (products, timing):
        monkeypatch.setattr(module, "rotation_bytes", lambda device: 1 << 16)


@needs_linux
def test_bench_a_checkpoint(cli, files, quick):
    output, plot = files.root / "rows.json", files.root / "plot.png"
    options = ["--tokens", 1, 20, "--rounds", 1, "--prompt_tokens", 8, "--peers", "transformers", "--contexts", 64, 640]
    assert cli("bench", files.checkpoint, *options, "--output", output, "--plot", plot).status == 0
    report = json.loads(output.read_text())
    runners = {"samebits", "torch sparse CSR", "transformers float32", *products.DENSE}
    assert {row["runner"] for row in report["timings"]} == runners
    ours, peer = report["timings"][-2:]
    assert ours["speedup"] == pytest.approx(peer["seconds"] / ours["seconds"])
    short, long = report["memory"]["contexts"]
    assert long["cache_bytes"] == 10 * short["cache_bytes"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_without_linux(cli, files, quick, monkeypatch):
    monkeypatch.setattr("samebits.verify.bench.memory.STATUS", files.root / "absent")
    result = cli("bench", files.checkpoint, "--contexts", 64)
    assert (result.status, result.out, "only Linux" in result.err) == (2, "", True)


@pytest.mark.parametrize("command", [["verify"], ["generate", "--prompt", "w1"]])
def test_an_unknown_instruction_set_is_refused_at_once(cli, files, monkeypatch, command):
    monkeypatch.setenv("SAMEBITS_ISA", "AVX2")
    result = cli(*command, files.checkpoint)
    assert (result.status, result.out, "SAMEBITS_ISA is 'AVX2'" in result.err) == (2, "", True)


def test_bench_keeps_names_as_text(cli, files, quick):
    cli("convert", "--base_model", files.base, "--tensors_path", files.factors, "--save_per_layer", files.root / "all")
    layer = (files.root / "all/factors/0/mlp.up_proj").rename(files.root / "=1+$x^$")
    outputs = ["--output", files.root / "rows.csv", "--plot", files.root / "plot.svg"]
    assert cli("bench", layer, "--tokens", 1, "--rounds", 1, *outputs).status == 0
    with (files.root / "rows.csv").open(encoding="utf-8-sig") as stream:
        assert {row["work"] for row in csv.DictReader(stream)} == {"'=1+$x^$ 80×48"}


def test_bench_fails_without_a_peer_that_was_asked_for(cli, monkeypatch):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)
    result = cli("bench", "small", "--peers", "llama.cpp")
    assert result.status == 2
    assert "not installed" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--only layers --tokens 10000000000", "context limit"),
        ("--contexts 10000000", "context limit"),
        ("--bits 8", "--bits does not go"),
        ("--only model --tokens 7", "--tokens does not go"),
        ("--batch 3", "--batch does not go"),
    ],
)
def test_bench_refuses_at_once(cli, files, words, message):
    result = cli("bench", files.checkpoint, *words.split())
    assert (result.status, message in result.err) == (2, True)
