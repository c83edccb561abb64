import json

import pytest
import torch
from helpers import edit_json, edit_tensors, listing, relative_error, torchrun

from samebits.convert import convert, load
from samebits.convert.compress import Settings, compress
from samebits.convert.compress.factorise import OURS, PUBLISHED, factorise
from samebits.convert.compress.fitting import Fitter
from samebits.convert.compress.plan import share_density
from samebits.convert.compress.selection import largest
from samebits.sparse_ops import BadInput, DenseLinear, SparsifiedLinear, seeded
from samebits.verify import get_hash
from samebits.verify.quality import agreement

QUICK = {"samples": 16, "context": 64}
OPTIONS = ["--samples", 16, "--context", 64]
IDS = seeded.integers((8, 64), 64, "held out")


@pytest.fixture
def text(files):
    path = files.root / "text.txt"
    path.write_text(" ".join(f"w{i}" for i in seeded.integers((1100,), 64, 0).tolist()))
    return path


@pytest.fixture
def dense(files):
    convert(files.base, None, files.root / "dense")
    return load(files.root / "dense")


@pytest.mark.parametrize("shape", [(96, 96), (64, 160), (160, 64)])
@pytest.mark.parametrize("schedule", [PUBLISHED, OURS])
def test_two_factors_beat_pruning(shape, schedule):
    weight, count = seeded.uniform(shape, 0) + seeded.uniform(shape, 1), shape[0] * shape[1] // 2
    a, b = factorise(weight, torch.eye(shape[1]), count, schedule)
    assert 0.99 * count < a.count_nonzero() + b.count_nonzero() <= count
    assert relative_error(a @ b, weight) < 0.85 * relative_error(weight * largest(weight, count), weight)


def test_the_budget_goes_where_it_matters():
    sizes = torch.tensor([1.0, 2.0, 4.0, 1.0], dtype=torch.float64)
    densities = share_density(sizes.new_tensor([0, 0.72, 0, 50]), sizes, 0.5)
    assert float(densities @ sizes) == pytest.approx(4)
    assert (densities - densities[0]).tolist()[:3] == pytest.approx([0, 0.1, 0])
    assert densities[3] == 0.9


def test_our_method_beats_the_published_one(files, text, dense):
    def distance(published):
        output = files.root / f"published {published}"
        compress(files.base, output, Settings(0.6, published=published, **QUICK), calibration_file=text)
        model = load(output)
        layers = [x for x in model.modules() if isinstance(x, SparsifiedLinear)]
        assert len(layers) == 14
        assert 0.39 < sum(x.density * x.m * x.n for x in layers) / sum(x.m * x.n for x in layers) <= 0.4
        return agreement(model(IDS).logits, dense(IDS).logits).mean_kl

    assert distance(False) < 0.8 * distance(True)


def test_some_blocks_from_its_own_text(files, cli):
    options = ["--blocks", "1-1", "--bits", 8, "--save_legacy", files.root / "ab", *OPTIONS]
    result = cli("compress", "--base_model", files.base, "--output", files.root / "out", *options)
    assert result.status == 0
    assert "left" in result.err
    model = load(files.root / "out")
    assert [type(block.mlp.up_proj) for block in model.model.layers] == [DenseLinear, SparsifiedLinear]
    convert(files.base, files.root / "ab", files.root / "again", bits=8)
    assert get_hash(load(files.root / "again")) == get_hash(model)
    assert not list(files.root.glob("*partial*"))


def test_an_interrupted_run_goes_on(files, monkeypatch):
    fit_block, fitted = Fitter.fit_block, []

    def fit_or_stop(self, index, *arguments):
        fitted.append(index)
        if fitted == [0, 1]:
            raise KeyboardInterrupt
        return fit_block(self, index, *arguments)

    compress(files.base, files.root / "whole", Settings(**QUICK))
    monkeypatch.setattr(Fitter, "fit_block", fit_or_stop)
    with pytest.raises(KeyboardInterrupt):
        compress(files.base, files.root / "out", Settings(**QUICK))
    assert not (files.root / "out").exists()
    with pytest.raises(BadInput, match=r"unfinished run whose sparsity was 0\.5"):
        compress(files.base, files.root / "out", Settings(0.7, **QUICK))
    compress(files.base, files.root / "out", Settings(**QUICK))
    assert fitted == [0, 1, 1]
    assert get_hash(load(files.root / "out")) == get_hash(load(files.root / "whole"))


def test_two_ranks(files, text, dense):
    options = ["--base_model", files.base, "--calibration", text, "--output", files.root / "two", "--device", "cpu"]
    assert torchrun(2, "compress", *options, *OPTIONS).count("wrote") == 1
    compress(files.base, files.root / "one", Settings(**QUICK), calibration_file=text)
    one, two = (agreement(load(files.root / x)(IDS).logits, dense(IDS).logits).mean_kl for x in ("one", "two"))
    assert two == pytest.approx(one, rel=0.3)


def test_dead_rows_and_columns(files, text):
    def kill(weights):
        weights["model.layers.0.mlp.up_proj.weight"][:30] = 0
        weights["model.layers.0.input_layernorm.weight"][:9] = 0

    edit_tensors(files.base / "model.safetensors", kill)
    compress(files.base, files.root / "out", Settings(blocks=(0,), **QUICK), calibration_file=text)
    assert load(files.root / "out")(IDS).logits.isfinite().all()


def test_layers_of_zeros_and_those_that_they_feed(files):
    def kill(weights):
        for name in ("self_attn.v_proj", "post_attention_layernorm"):
            weights[f"model.layers.0.{name}.weight"].zero_()

    edit_tensors(files.base / "model.safetensors", kill)
    edit_json(files.base / "config.json", bos_token_id=-1)
    errors, settings = {}, Settings(blocks=(0,), samples=2, context=16)
    compress(files.base, files.root / "out", settings, progress=lambda x, _: errors.update({x.name: x.error}))
    assert errors["model.layers.0.self_attn.v_proj"] == 0
    assert max(errors[f"model.layers.0.{name}"] for name in ("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")) < 0.5


@pytest.mark.parametrize("sparsity", [0.9, 0.95])
def test_very_sparse_factors_still_convert(files, sparsity):
    errors = []
    compress(files.base, files.root / "out", Settings(sparsity, **QUICK), progress=lambda x, _: errors.append(x.error))
    assert 0.9 < max(errors) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sparsity", 50], "sparsity is 50"),
        (["--blocks", 3], "0 to 1"),
        (["--device", "cuda:99"], "not present"),
        (["--calibration", "missing.txt"], "missing.txt"),
        (["--calibration", "text.txt"], "enough text for 2 samples"),
        (["--calibration", "text.txt", "--seed", 1], "no use with --calibration"),
        (["--calibration", ""], "name is empty"),
        (["--context", 2**20 + 1], "more than the limit of 1048576"),
        (["--samples", 10**12], "lower --samples"),
        (["--output", "checkpoint"], "already exists"),
        (["--save_legacy", "factors"], "already exists"),
    ],
)
def test_bad_input(files, text, cli, monkeypatch, options, message):
    monkeypatch.chdir(files.root)
    before = listing(files.root)
    result = cli("compress", "--base_model", "base", "--output", "out", *options)
    assert result.status == 2
    assert message in result.err
    assert listing(files.root) == before


def test_eval(files, text, cli):
    options = ["--text", text, "--context", 100, "--base_model", files.base, "--json"]
    report = json.loads(cli("eval", files.checkpoint, *options, "--windows", 3).out)
    ids = seeded.integers((3, 100), 64, 0)
    assert report["perplexity"] == pytest.approx(float(load(files.checkpoint)(ids, labels=ids).loss.exp()), rel=1e-5)
    assert report["base_perplexity"] == pytest.approx(report["perplexity"], rel=1e-3)
    assert (report["tokens"], 0 < report["mean_kl"] < 1e-5) == (297, True)
    assert "11 windows" in cli("eval", files.checkpoint, *options, "--windows", 12).err
