"""Seeded damage to each kind of file that we read. It may be harmless or refused, but it must not be a crash.

SAMEBITS_FUZZ=2000 pytest tests/convert/test_fuzz.py tries more.
"""

import contextlib
import copy
import json
import os
import random
import zipfile

import pytest
import torch
from published import compressed_layer, pickled, whole_model

from samebits.convert import convert, load
from samebits.convert.checkpoint.storage import recorded
from samebits.convert.hf import build_model
from samebits.convert.hf.streaming import stream_model
from samebits.convert.sources import open_source
from samebits.convert.sources.factor_files import read_factors
from samebits.convert.sources.factors import with_factors
from samebits.sparse_ops import BadInput, SparsifiedLinear
from samebits.verify import Engine, Request
from samebits.verify.receipts.replay import read_any_receipt

ROUNDS = int(os.environ.get("SAMEBITS_FUZZ", 25))
ODD_VALUES = [None, True, -1, 0, 3, 2**40, 10**400, 0.5, float("nan"), "", "x", [], [1], {}, {"x": 1}]
ODD_TENSORS = [torch.zeros(0), torch.tensor(1), torch.ones(3, 3), torch.eye(3).to_sparse(), torch.ones(2).bool()]


def changed_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 8]) * bool(data)):
        data[draw.randrange(len(data))] = draw.choice([0, 1, 127, 255, draw.randrange(256)])
    return bytes(data[: draw.randrange(len(data) + 1)] if draw.random() < 0.1 else data)


def changed_tree(tree, draw, odd):
    """One value somewhere in it is replaced or dropped."""
    if not isinstance(tree, dict | list) or not tree or draw.random() < 0.05:
        return draw.choice(odd)
    tree, key = copy.copy(tree), draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if draw.random() < 0.15:
        del tree[key]
    else:
        tree[key] = changed_tree(tree[key], draw, odd)
    return tree


def damage(path, draw):
    if path.suffix == ".json":
        path.write_text(json.dumps(changed_tree(json.loads(path.read_text()), draw, ODD_VALUES)))
    elif path.suffix == ".ours" and draw.random() < 0.8:
        torch.save(changed_tree(torch.load(path), draw, ODD_VALUES + ODD_TENSORS), path)
    elif zipfile.is_zipfile(path):  # inside the archive, or its checksums would stop nearly everything
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = draw.choice([x for x in members if x.endswith(".pkl")] if draw.random() < 0.6 else list(members))
        with zipfile.ZipFile(path, "w") as archive:
            for member, data in (members | {name: changed_bytes(members[name], draw)}).items():
                archive.writestr(member, data)
    else:
        data = path.read_bytes()
        header = 8 + int.from_bytes(data[:8], "little")
        path.write_bytes(changed_bytes(data[:header], draw) + data[header:])


def open_checkpoint(files):
    with contextlib.suppress(BadInput):
        Engine(files.checkpoint).generate(Request([1, 2], max_new_tokens=2))
    load(files.checkpoint)(torch.tensor([[1, 2]]))
    stream_model(files.checkpoint).lm_head.to_dense()
    recorded(files.checkpoint, "errors")


def convert_base(files):
    build_model(open_source(files.base))


def read_whole(files):
    base = with_factors(open_source(files.base), files.root / "whole")
    for name in base.layers:
        base.dense(name, *base.architecture.projections()[name][:2])


READERS = {
    "factors/0/mlp.up_proj/a": lambda f: SparsifiedLinear.from_legacy(
        read_factors(f.factors / "0/mlp.up_proj", 80, 48)
    ),
    "compressed": lambda f: SparsifiedLinear.from_legacy(read_factors(f.root / "compressed", 80, 48)),
    "whole": read_whole,
    "base/config.json": convert_base,
    "base/model.safetensors": convert_base,
    "checkpoint/config.json": open_checkpoint,
    "checkpoint/generation_config.json": open_checkpoint,
    "checkpoint/samebits.json": open_checkpoint,
    "checkpoint/samebits-00001.safetensors": open_checkpoint,
    "model.ours": lambda f: load(f.root / "model.ours"),
    "layer.ours": lambda f: load(f.root / "layer.ours"),
    "receipt.json": lambda f: read_any_receipt(f.root / "receipt.json"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_damage_is_never_a_crash(files, cli, name):
    pickled(compressed_layer(files.factors / "0/mlp.up_proj"), files.root / "compressed")
    pickled(whole_model(files), files.root / "whole")
    convert(files.base, files.factors, torch_pt_path=files.root / "model.ours", save_per_layer=files.root / "layers")
    (files.root / "layers/factors/0/mlp.up_proj").rename(files.root / "layer.ours")
    (files.checkpoint / "generation_config.json").write_text('{"eos_token_id": [1], "do_sample": true, "top_k": 5}')
    cli("generate", files.checkpoint, "--prompt=w1", "--max_new_tokens=2", "--receipt", files.root / "receipt.json")
    READERS[name](files)
    path, crashes = files.root / name, {}
    original = path.read_bytes()
    for seed in range(ROUNDS):
        path.unlink()  # the last round's may still be mapped
        path.write_bytes(original)
        damage(path, random.Random(seed))
        try:
            with contextlib.suppress(BadInput):
                READERS[name](files)
        except Exception as error:
            crashes[f"{type(error).__name__}: {error}"[:100]] = seed
    assert crashes == {}
    path.unlink()
    path.write_bytes(original[:20])
    with pytest.raises(BadInput):  # so this reader does read this file
        READERS[name](files)
