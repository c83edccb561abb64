"""A model split over several processes gives the bytes of a whole one."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from helpers import LOOPBACK, tiny, torchrun
from hypothesis import given
from hypothesis import strategies as st
from triton_backend import needs_gpu

from samebits.convert import load
from samebits.convert.synthetic import seeded_model
from samebits.sparse_ops import seeded
from samebits.sparse_ops.parallel.split import even_bounds
from samebits.verify import get_hash

IDS = seeded.integers((2, 9), 64, 0)
SAMPLING = {"max_new_tokens": 5, "do_sample": True, "pad_token_id": 0}
RANK = """
import json, os, shutil, sys, torch
from torch import distributed
from samebits.convert import load
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import get_hash

rank, size, device, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
ids = seeded.integers((2, 9 + rank), 64, rank).to(device)

def refusal(call):
    try:
        call()
    except (BadInput, ConnectionError) as error:
        return f"{type(error).__name__}: {error}"

found = {}
for name in ("sparse", "narrow"):
    model = load(f"{folder}/{name}", device, tensor_parallel=True)
    torch.manual_seed(rank)
    text = model.generate(ids, max_new_tokens=5 + rank, do_sample=True, pad_token_id=0)
    found[name] = [get_hash(model), get_hash(model(ids).logits), text.tolist()]
    found[f"{name} bytes"] = sum(x.nbytes for x in model.buffers())
found["save"] = refusal(lambda: model.save_pretrained(f"{folder}/saved"))
for odd in ("damaged", "narrow", "absent"):
    found[f"one {odd}"] = refusal(lambda: load(f"{folder}/{odd if rank == 2 else 'sparse'}", tensor_parallel=True))
if rank < size - 1:
    found["lost"] = refusal(lambda: model(ids))
print(json.dumps(found), flush=True)
os._exit(0)
"""


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.data())
def test_bounds_are_even_and_leave_no_rank_idle(sizes, data):
    ranks = data.draw(st.integers(1, len(sizes)))
    bounds = even_bounds(torch.tensor(sizes), ranks)
    assert (bounds[0], bounds[-1], len(bounds)) == (0, len(sizes), ranks + 1)
    for first, last in pairwise(bounds):
        assert 0 < sum(sizes[first:last]) <= sum(sizes) / ranks + max(sizes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_three_ranks(tmp_path, device):
    """Each is given other inputs and another seed. At the end the last one dies."""
    seeded_model(tiny(), 0.5).save_pretrained(tmp_path / "sparse")
    narrow = seeded_model(tiny(tie_word_embeddings=False, head_dim=2, num_key_value_heads=1), 0.5, bits=8)
    narrow.save_pretrained(tmp_path / "narrow")  # its k_proj has fewer rows than there are ranks
    damaged = load(tmp_path / "sparse")
    damaged.model.layers[1].mlp.up_proj.a.values[-1] += 1
    damaged.save_pretrained(tmp_path / "damaged")
    (tmp_path / "damaged/samebits.json").write_bytes((tmp_path / "sparse/samebits.json").read_bytes())
    (tmp_path / "damaged/config.json").write_bytes((tmp_path / "sparse/config.json").read_bytes())

    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    commands = ([sys.executable, "-c", RANK, str(rank), "3", device, tmp_path] for rank in range(3))
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    reports = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    for name in ("sparse", "narrow"):
        whole, ids = load(tmp_path / name, device), IDS.to(device)
        torch.manual_seed(0)
        text = whole.generate(ids, **SAMPLING)
        share = sum(x.nbytes for x in whole.buffers()) / 3
        for report in reports:
            assert report[name] == [get_hash(whole), get_hash(whole(ids).logits), text.tolist()]
            assert report[f"{name} bytes"] == pytest.approx(share, rel=0.1)
    for report in reports:
        assert "only its share" in report["save"]
        assert "Damaged" in report["one damaged"]
        assert "layers.1.mlp.up_proj.a.values does not match" in report["one damaged"]
        assert "different checkpoints" in report["one narrow"]
        assert "absent" in report["one absent"]
    assert all(report["lost"].startswith("LostRank") for report in reports[:2])


def test_the_commands_speak_once(cli, files):
    options = [files.checkpoint, "--prompt", "w1 w2", "--seed", 3, "--max_new_tokens", 8]
    receipt = files.root / "receipt.json"
    assert torchrun(2, "generate", *options, "--receipt", receipt) == cli("generate", *options).out
    assert cli("verify", files.checkpoint, "--replay", receipt).status == 0

    options = [files.checkpoint, "--tokens", 4, "--devices", "cpu", "--onnx", files.onnx, "--json"]
    split, whole = json.loads(torchrun(2, "verify", *options)), json.loads(cli("verify", *options).out)
    assert (split["ok"], split["world_size"]) == (True, 2)
    assert split["model_hash"] == whole["model_hash"]
    assert [(x["runner"], x["hash"]) for x in split["runs"]] == [(x["runner"], x["hash"]) for x in whole["runs"]]
