import json
import os
import shutil

import pytest
import torch
from helpers import assert_same, edit_json, edit_tensors, flip_byte, listing, relative_error, tiny
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

from samebits.convert import convert, load, patch_model
from samebits.convert.checkpoint import storage
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import BadInput, Damaged, DenseLinear, SparsifiedLinear, seeded
from samebits.verify import get_hash

IDS = seeded.integers((2, 40), 64, 0)
LONG = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 1024}
VARIANTS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one key head, wide heads": {"num_key_value_heads": 1, "head_dim": 20},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "llama3": {"rope_parameters": LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "yarn": {"rope_parameters": LONG | {"rope_type": "yarn"}},
    "yarn, tuned": {
        "rope_parameters": LONG
        | {"rope_type": "yarn", "truncate": False, "beta_fast": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_wiring_is_stock_llama(tmp_path, variant):
    base, factors = write_sources(tmp_path, tiny(**VARIANTS[variant]))
    convert(base, factors, tmp_path / "out")
    ours, stock = load(tmp_path / "out"), LlamaForCausalLM.from_pretrained(base).requires_grad_(False)
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-3
    torch.testing.assert_close(ours.model.rotary_emb.frequencies, stock.model.rotary_emb.inv_freq, rtol=1e-6, atol=0)
    assert float(ours.model.rotary_emb.amplitude) == pytest.approx(stock.model.rotary_emb.attention_scaling)
    assert patch_model(stock, factors) is stock
    assert get_hash(stock) == get_hash(ours)
    assert_same(stock(IDS).logits, ours(IDS).logits)


def test_what_is_stored(files):
    model, names = load(files.checkpoint), load_file(next(files.checkpoint.glob("*.safetensors")))
    assert not any(name.startswith("lm_head") for name in names)
    assert model.lm_head.matrix is model.model.embed_tokens.matrix
    assert isinstance(model.model.layers[0].mlp.down_proj, SparsifiedLinear)
    assert isinstance(model.model.layers[1].mlp.down_proj, DenseLinear)


@pytest.mark.parametrize("factors", [True, False])
def test_eight_bits(files, factors):
    for bits in (16, 8):
        convert(files.base, files.factors if factors else None, files.root / str(bits), bits=bits)
    wide, narrow = (load(files.root / bits) for bits in ("16", "8"))
    assert {x.dtype for name, x in narrow.named_buffers() if name.endswith("values")} == {torch.int8}
    assert 1e-3 < relative_error(narrow(IDS).logits, wide(IDS).logits) < 3e-2


def test_shards_do_not_change_the_hash(files, monkeypatch):
    monkeypatch.setattr(storage, "SHARD_BYTES", 10000)
    convert(files.base, files.factors, files.root / "sharded")
    assert len(list((files.root / "sharded").glob("*.safetensors"))) > 3
    assert get_hash(load(files.root / "sharded")) == get_hash(load(files.checkpoint))


def rewrite(path, change):
    torch.save(change(torch.load(path)), path)


def swap(folder):
    (folder / "a").rename(folder / "c"), (folder / "b").rename(folder / "a"), (folder / "c").rename(folder / "b")


def change_csr(part, place, value):
    def change(x):
        getattr(x, part)()[place] = value
        return x

    return lambda f: rewrite(f.factors / "0/mlp.up_proj/a", change)


def change_base(edit):
    return lambda f: edit_tensors(f.base / "model.safetensors", edit)


def change_config(**changes):
    return lambda f: edit_json(f.base / "config.json", **changes)


def repeat_a_column(x):
    x.col_indices()[1] = x.col_indices()[0]
    return x


UP = "0/mlp.up_proj"
BAD = {
    "no factors": (lambda f: shutil.rmtree(f.factors), "factors does not exist"),
    "no base": (lambda f: shutil.rmtree(f.base), "base does not exist"),
    "no layers": (lambda f: [shutil.rmtree(x) for x in f.factors.iterdir()], "no matching layer"),
    "unknown layer": (lambda f: (f.factors / UP).rename(f.factors / "0/mlp.upp"), "0/mlp.upp: it matches no layer"),
    "unknown block": (lambda f: (f.factors / "1").rename(f.factors / "2"), "2/mlp.gate_proj: it matches no layer"),
    "misnamed block": (lambda f: (f.factors / "1").rename(f.factors / "one"), "one/mlp.gate_proj: it matches no"),
    "half a pair": (lambda f: (f.factors / UP / "b").unlink(), f"{UP}/b is missing"),
    "swapped": (lambda f: swap(f.factors / UP), f"{UP}: a is 48×48 and b is 80×48, but the layer is 80×48. Are a and"),
    "swapped squares": (lambda f: swap(f.factors / "1/self_attn.o_proj"), "1/self_attn.o_proj: a·b is no closer"),
    "wrong shape": (lambda f: rewrite(f.factors / UP / "a", lambda a: a.to_dense()[1:]), f"{UP}: a is 79×48"),
    "zero": (lambda f: rewrite(f.factors / UP / "a", lambda a: a * 0), f"{UP}: a·b is no closer"),
    "column too high": (change_csr("col_indices", 3, 48), f"{UP}: a has bad indices"),
    "negative column": (change_csr("col_indices", 3, -1), f"{UP}: a has bad indices"),
    "falling offsets": (change_csr("crow_indices", 3, 10**6), f"{UP}: a has bad indices"),
    "repeated column": (lambda f: rewrite(f.factors / UP / "a", repeat_a_column), f"{UP}: a has bad indices"),
    "NaN": (change_csr("values", 3, torch.nan), f"{UP}: a holds NaN"),
    "truncated factor": (lambda f: os.truncate(f.factors / UP / "a", 900), f"{UP}/a is not a whole"),
    "not a tensor": (lambda f: torch.save({}, f.factors / UP / "a"), f"{UP}: a is not a matrix"),
    "infinite base": (
        change_base(lambda x: x["model.norm.weight"].fill_(torch.inf)),
        "model.norm.weight holds NaN or inf",
    ),
    "missing base weight": (change_base(lambda x: x.pop("model.norm.weight")), "no tensor model.norm.weight"),
    "truncated base": (lambda f: os.truncate(f.base / "model.safetensors", 9000), "truncated"),
    "gpt2": (change_config(model_type="gpt2"), "architecture 'gpt2' is unsupported"),
    "gelu": (change_config(hidden_act="gelu"), "'gelu' is unsupported"),
    "dynamic": (change_config(rope_parameters=LONG | {"rope_type": "dynamic"}), "'dynamic' is unsupported"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input(files, cli, case):
    damage, message = BAD[case]
    damage(files)
    before = listing(files.root)
    for output in (["--output", files.root / "new" / "out"], ["--output", files.checkpoint, "--overwrite"]):
        result = cli("convert", "--base-model", files.base, "--tensors-path", files.factors, *output)
        assert result.status == 2
        assert message in result.err
        assert listing(files.root) == before


def test_a_failed_patch_leaves_the_model(files):
    stock = LlamaForCausalLM.from_pretrained(files.base)
    before = get_hash(stock)
    swap(files.factors / "1/mlp.up_proj")
    with pytest.raises(BadInput, match="swapped"):
        patch_model(stock, files.factors)
    assert type(stock) is LlamaForCausalLM
    assert get_hash(stock) == before


def test_an_output_is_replaced_only_when_asked(files):
    (files.checkpoint / "notes.txt").write_text("mine")
    before = listing(files.root)
    with pytest.raises(BadInput, match="already exists"):
        convert(files.base, None, files.checkpoint)
    with pytest.raises(BadInput, match="is an input"):
        convert(files.base, None, files.base, overwrite=True)
    with pytest.raises(BadInput, match="over the factors"):
        convert(files.base, files.factors, save_per_layer=files.root, overwrite=True)
    assert listing(files.root) == before
    convert(files.base, None, files.checkpoint, overwrite=True)
    assert isinstance(load(files.checkpoint).model.layers[0].mlp.up_proj, DenseLinear)
    assert listing(files.root).keys() == before.keys()


def shard(files):
    return next(files.checkpoint.glob("*.safetensors"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda f: flip_byte(shard(f), -1),
        lambda f: os.truncate(shard(f), 30000),
        lambda f: shard(f).unlink(),
        lambda f: edit_tensors(shard(f), lambda x: x.pop("model.norm.eps")),
        lambda f: edit_json(f.checkpoint / "config.json", rms_norm_eps=1e-6),
        lambda f: edit_json(f.checkpoint / "config.json", num_hidden_layers=1),
        lambda f: edit_json(f.checkpoint / "config.json", num_key_value_heads=4),
        lambda f: edit_json(f.checkpoint / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e5}),
    ],
)
def test_damage_is_refused(files, cli, damage):
    damage(files)
    with pytest.raises(Damaged):
        load(files.checkpoint)
    result = cli("verify", files.checkpoint, "--json")
    assert (result.status, json.loads(result.out)["ok"]) == (1, False)


def test_weights_that_could_overflow_are_refused_despite_their_hashes(files):
    edit_tensors(shard(files), lambda x: x["model.layers.1.mlp.up_proj.b.values"].fill_(30000))
    digests = {name: get_hash(x) for name, x in load_file(shard(files)).items()}
    edit_json(files.checkpoint / "samebits.json", sha256={shard(files).name: digests})
    with pytest.raises(Damaged, match=r"layers\.1\.mlp\.up_proj\.b: a block of its weights has a norm of 2"):
        load(files.checkpoint)


def test_other_folders_are_refused(files):
    with pytest.raises(BadInput, match="not a samebits checkpoint"):
        load(files.base)
    edit_json(files.checkpoint / "config.json", format_version=3)
    with pytest.raises(BadInput, match="upgrade samebits"):
        load(files.checkpoint)
