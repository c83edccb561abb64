import json
from itertools import pairwise

import pytest
import torch
from conftest import write_tokenizer
from helpers import assert_same, edit_json, edit_tensors, flip_byte, listing, relative_error, tiny, torchrun
from transformers import AutoModelForCausalLM
from triton_backend import needs_gpu

from samebits.convert import convert, export_onnx, from_onnx, load
from samebits.convert.calibration.blocks import QuickLinear
from samebits.convert.calibration.tokens import from_file
from samebits.convert.quantize import Settings, quantize
from samebits.convert.quantize.fitting import Fitter
from samebits.convert.sources import open_source
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import BadInput, Damaged, DenseLinear, formats, seeded
from samebits.sparse_ops.model.matrix import Matrix
from samebits.verify import get_hash, verify_checkpoint
from samebits.verify.quality import agreement

QUICK = {"samples": 16, "context": 64}
OPTIONS = ["--samples", 16, "--context", 64]
IDS = seeded.integers((8, 64), 64, "held out")
WIDE = {"hidden_size": 192, "intermediate_size": 330}  # enough for the scales not to outweigh the codes


def make_base(folder, **changes):
    base, _ = write_sources(folder, tiny(**WIDE, **changes))
    write_tokenizer(base)
    (folder / "text.txt").write_text(" ".join(f"w{i}" for i in seeded.integers((1200,), 64, 0).tolist()))
    return base


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Read only."""
    quantize(make_base(folder := tmp_path_factory.mktemp("quantized")), folder / "q", Settings(**QUICK))
    return folder


def distance(model, base):
    return agreement(model(IDS).logits, AutoModelForCausalLM.from_pretrained(base)(IDS).logits.detach()).mean_kl


def bits_on_disk(checkpoint, base):
    size = sum(x.stat().st_size for x in checkpoint.glob("*.safetensors"))
    return 8 * size / AutoModelForCausalLM.from_pretrained(base).num_parameters()


def test_it_fills_its_size_and_more_bits_come_closer(folder, tmp_path):
    distances = []
    for bits in (3, 4.5, 6.25, 8.1):
        summary = quantize(folder / "base", tmp_path / "q", Settings(bits, **QUICK), overwrite=True)
        assert bits - 0.15 < summary.bits == bits_on_disk(tmp_path / "q", folder / "base") <= bits
        model = load(tmp_path / "q")
        assert summary.model_hash == get_hash(model)
        distances.append(distance(model, folder / "base"))
        assert summary.quality["mean_kl"] == pytest.approx(distances[-1], rel=0.5)
    assert all(later < earlier / 3 for earlier, later in pairwise(distances))


def test_it_beats_plain_rounding(folder, tmp_path):
    convert(folder / "base", None, tmp_path / "plain")
    plain = load(tmp_path / "plain")
    for name, layer in list(plain.named_modules()):
        if isinstance(layer, DenseLinear):
            plain.set_submodule(name, DenseLinear(Matrix(formats.Coded.quantise(layer.weight))))
    assert distance(load(folder / "q"), folder / "base") < 0.7 * distance(plain, folder / "base")


def test_bits_go_where_the_loss_is(tmp_path):
    def quieten(weights):
        weights["model.layers.1.mlp.down_proj.weight"] *= 0.01

    edit_tensors((base := make_base(tmp_path)) / "model.safetensors", quieten)
    bits = {x.name: x.bits for x in quantize(base, tmp_path / "q", Settings(**QUICK)).layers}
    assert bits["model.layers.1.mlp.up_proj"] == 2 < bits["model.layers.0.mlp.up_proj"]


@pytest.mark.parametrize(
    "changes", [{"model_type": "qwen2", "tie_word_embeddings": False}, {"model_type": "qwen3", "head_dim": 20}]
)
def test_other_families(tmp_path, cli, changes):
    quantize(base := make_base(tmp_path, **changes), tmp_path / "q", Settings(6, **QUICK))
    assert distance(load(tmp_path / "q"), base) < 0.01
    assert cli("verify", tmp_path / "q", "--base_model", base, "--devices", "cpu").status == 0


def test_the_summary(folder, tmp_path, cli):
    options = ["--base_model", folder / "base", "--calibration", folder / "text.txt", "--output", tmp_path / "q"]
    made, again = cli("quantize", *options, *OPTIONS), cli("inspect", tmp_path / "q")
    assert made.out.rpartition("wrote")[0] in again.out
    assert len(made.out.splitlines()) < 15
    assert "on 128 held-out calibration tokens" in made.out
    assert get_hash(load(tmp_path / "q")) in made.out
    assert "0/mlp.up_proj" in cli("inspect", tmp_path / "q", "--layers").out
    assert "KL was not measured" in cli("quantize", *options, "--samples", 18, "--context", 64, "--overwrite").out


def test_every_command_takes_it(folder, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in (
        "export --output onnx",
        "verify --onnx onnx --receipt v.json",
        "generate --prompt w3 --seed 1 --max_new_tokens 5 --receipt g.json",
        "verify --replay v.json",
        "verify --replay g.json",
        "export --format hf --output hf",
        f"eval --text {folder}/text.txt",
    ):
        result = cli(words.split()[0], folder / "q", *words.split()[1:])
        assert result.status == 0, result.out + result.err
    assert distance(load(folder / "q"), "hf") < 1e-3
    result = cli("finetune", folder / "q", "--text", folder / "text.txt", "--output", "tuned")
    assert (result.status, "low-bit codes" in result.err) == (2, True)


def test_its_export_takes_a_byte_a_weight_and_comes_back(folder, tmp_path):
    path = export_onnx(model := load(folder / "q"), tmp_path / "onnx")
    again = from_onnx(path)
    weights = sum(x.rows * -(-x.columns // 64) * 64 for x in model.modules() if isinstance(x, Matrix))
    assert weights < path.with_suffix(".onnx.data").stat().st_size < 1.2 * weights
    feeds = {name: torch.zeros(8, 2, 0, 48) for name in again.input_names[3:]}
    logits = again(IDS, torch.ones_like(IDS), torch.arange(64).expand(8, 64), **feeds)[0]
    assert_same(logits, model(IDS).logits)


def test_compiled(folder):
    model = load(folder / "q")
    assert_same(torch.compile(model, backend="aot_eager")(IDS, use_cache=False).logits, model(IDS).logits)


@pytest.mark.parametrize("change", [lambda x: x.flip(0), lambda x: x / 3])
def test_another_base_model_is_noticed(folder, tmp_path, cli, change):
    def shuffle(weights):
        weights[name] = change(weights[name := "model.layers.1.mlp.up_proj.weight"])

    edit_tensors((base := make_base(tmp_path)) / "model.safetensors", shuffle)
    result = cli("verify", folder / "q", "--base_model", base, "--devices", "cpu")
    assert (result.status, "not quantized from this base model" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("name", "part", "factor"),
    [
        ("model.layers.0.input_layernorm.weight", 3, 1000),
        ("model.norm.weight", slice(110), 0),
        ("model.layers.0.self_attn.v_proj.weight", ..., 1e-22),
        ("model.layers.1.mlp.down_proj.weight", ..., 1e-3),
        ("model.embed_tokens.weight", ..., 0),
    ],
)
def test_its_own_base_model_is_accepted(tmp_path, name, part, factor):
    base = make_base(tmp_path, tie_word_embeddings=False)
    edit_tensors(base / "model.safetensors", lambda weights: weights[name][part].mul_(factor))
    quantize(base, tmp_path / "q", Settings(3, samples=4, context=32))
    assert verify_checkpoint(tmp_path / "q", devices=["cpu"], tokens=2, base_model=base).problems == []


def test_fitted_text_is_not_called_held_out(folder, tmp_path):
    (text := tmp_path / "same.txt").write_text("w7 " * 500)
    assert quantize(folder / "base", tmp_path / "q", Settings(5, 2, 32), calibration_file=text).quality is None


def test_only_its_files_name_the_new_version(folder, files, tmp_path):
    def version(checkpoint):
        return json.loads((checkpoint / "config.json").read_text())["format_version"]

    model = load(files.checkpoint)
    model.model.layers[0].mlp.up_proj = DenseLinear(Matrix(formats.Int8.quantise(seeded.uniform((80, 48), 0))))
    model.save_pretrained(tmp_path / "mixed")
    assert [version(x) for x in (files.checkpoint, folder / "q", tmp_path / "mixed")] == [1, 2, 2]


@pytest.mark.parametrize("part", ["values", "tables", "scales", "column_scales"])
def test_damage_is_refused(folder, tmp_path, part):
    load(folder / "q").save_pretrained(tmp_path / "q")
    name = f"model.layers.0.mlp.up_proj.matrix.{part}"
    edit_tensors(tmp_path / "q/samebits-00001.safetensors", lambda x: x.update({name: x[name].flip(0)}))
    with pytest.raises(Damaged, match=part):
        load(tmp_path / "q")


@pytest.mark.parametrize("stop_at", [0, 1])
def test_an_interrupted_run_goes_on(folder, tmp_path, monkeypatch, stop_at):
    fit, fitted = Fitter.block, []

    def fit_or_stop(self, index, *arguments):
        fitted.append(index)
        if len(fitted) == stop_at + 1:
            raise KeyboardInterrupt
        return fit(self, index, *arguments)

    monkeypatch.setattr(Fitter, "block", fit_or_stop)
    with pytest.raises(KeyboardInterrupt):
        quantize(folder / "base", tmp_path / "q", Settings(**QUICK))
    with pytest.raises(BadInput, match=r"unfinished run whose bits was 4\.5"):
        quantize(folder / "base", tmp_path / "q", Settings(5, **QUICK))
    flip_byte(piece := tmp_path / "q.partial/layers/model.embed_tokens.pt", middle := piece.stat().st_size // 3)
    with pytest.raises(BadInput, match=r"embed_tokens\.pt is damaged"):
        quantize(folder / "base", tmp_path / "q", Settings(**QUICK))
    flip_byte(piece, middle)
    assert quantize(folder / "base", tmp_path / "q", Settings(**QUICK)).model_hash == get_hash(load(folder / "q"))
    assert (len(fitted), [x.name for x in tmp_path.iterdir()]) == (3, ["q"])


def test_several_ranks(folder, tmp_path):
    options = ["--base_model", folder / "base", "--output", tmp_path / "q", "--device", "cpu", *OPTIONS]
    assert torchrun(2, "quantize", *options).count("wrote") == 1
    one, two = (distance(load(x / "q"), folder / "base") for x in (folder, tmp_path))
    assert two == pytest.approx(one, rel=0.3)
    report = json.loads(torchrun(3, "verify", folder / "q", "--devices", "cpu", "--json"))
    assert (report["ok"], report["model_hash"]) == (True, get_hash(load(folder / "q")))


@needs_gpu
def test_on_a_gpu(folder, tmp_path):
    quantize(folder / "base", tmp_path / "q", Settings(**QUICK), device="cuda")
    model = load(tmp_path / "q")
    assert distance(model, folder / "base") < 1.3 * distance(load(folder / "q"), folder / "base")
    assert_same(load(tmp_path / "q", "cuda")(IDS.cuda()).logits.cpu(), model(IDS).logits)


def test_dead_layers_huge_columns_and_two_tokens(tmp_path):
    def spoil(weights):
        for name in ("self_attn.v_proj", "post_attention_layernorm"):
            weights[f"model.layers.0.{name}.weight"].zero_()
        weights["model.layers.1.mlp.up_proj.weight"][:70] = 0
        weights["model.layers.1.input_layernorm.weight"][5] *= 1e5
        for name in "qkv":
            weights[f"model.layers.1.self_attn.{name}_proj.weight"][:, 5] /= 1e5

    edit_tensors((base := make_base(tmp_path)) / "model.safetensors", spoil)
    edit_json(base / "config.json", bos_token_id=-1)
    for amount in (QUICK, {"samples": 1, "context": 2}):
        quantize(base, tmp_path / "q", Settings(8.1, **amount), overwrite=True)
        stock = AutoModelForCausalLM.from_pretrained(base)(IDS).logits.detach()
        assert relative_error(load(tmp_path / "q")(IDS).logits, stock) < 0.1
        assert not load(tmp_path / "q").model.layers[0].self_attn.v_proj.weight.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", 2.4], "from 2.5 to 8.1"),
        (["--bits", "nan"], "from 2.5 to 8.1"),
        (["--bits", 3], "bits at the least"),
        (["--calibration", "missing.txt"], "missing.txt"),
        (["--output", "checkpoint"], "already exists"),
        (["--base_model", "checkpoint", "--output", "checkpoint", "--overwrite"], "is an input"),
    ],
)
def test_bad_input(files, cli, monkeypatch, options, message):
    monkeypatch.chdir(files.root)
    before, base = listing(files.root), [] if "--base_model" in options else ["--base_model", "base"]
    result = cli("quantize", *base, "--output", "out", "--bits", 8, *options)
    assert (result.status, message in result.err) == (2, True), result.err
    assert listing(files.root) == before


@pytest.mark.parametrize(("windows", "expected"), [(5, [0, 1, 2, 3, 4]), (40, [0, 10, 20, 30, 11, 31])])
def test_samples_are_spread_over_the_file(folder, tmp_path, windows, expected):
    (tmp_path / "text").write_text(" ".join(f"w{i} w{i}" for i in range(windows)))
    ids = from_file(open_source(folder / "base"), tmp_path / "text", Settings(samples=4, context=2))
    assert ids[:, 0].tolist() == expected


def test_calibration_keeps_what_an_attention_sink_hides():
    layer, x = QuickLinear(512, 64, bias=False).requires_grad_(False), seeded.uniform((1, 9, 512), 0)
    layer.weight[1:, 7], x[0, 0, 7] = 0, 1e5
    assert relative_error(layer(x)[0, 0, 1:], (x @ layer.weight.T)[0, 0, 1:]) < 1e-3
