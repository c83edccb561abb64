import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, edit_json, flip_byte

from samebits.convert import load
from samebits.sparse_ops import BadInput, Damaged, Sampler
from samebits.verify import Engine, Request, get_hash

OLD = ROOT / "tests/released/0.1.0"


@pytest.mark.parametrize("folder", sorted((OLD / "checkpoints").iterdir()), ids=lambda folder: folder.name)
def test_it_opens_what_load_opens(folder):
    engine, model = Engine(folder), load(folder)
    assert engine.model_hash == get_hash(model)
    expected = model.generate(torch.tensor([[3, 4]]), max_new_tokens=6, do_sample=False)[0, 2:].tolist()
    assert engine.generate(Request([3, 4], max_new_tokens=6)).tokens == expected


def test_a_seed_keeps_the_text_and_the_hashes_of_the_first_release():
    old = json.loads((OLD / "receipts/generation.json").read_text())
    request = Request(old["prompt"], None, len(old["new_tokens"]), Sampler(**old["sampling"]), receipt=True)
    (engine,) = (
        x for folder in (OLD / "checkpoints").iterdir() if (x := Engine(folder)).model_hash == old["model_hash"]
    )
    new = engine.generate(request).receipt
    assert [new[key] for key in ("new_tokens", "output_hash", "layers")] == [
        old[x] for x in ("new_tokens", "output_hash", "layers")
    ]


def test_threads_share_the_steps(talker):
    engine = Engine(talker.model, talker.draft, batch=2)
    requests = [Request("hello " * i, None, 30, Sampler(temperature=1, seed=i), logprobs=1) for i in range(1, 25)]
    expected = [(x.text, x.logprobs) for x in map(Engine(talker.model).generate, requests)]
    with ThreadPoolExecutor(6) as threads:
        assert [(x.text, x.logprobs) for x in threads.map(engine.generate, requests)] == expected
    assert [(x.text, x.logprobs) for x in engine.generate_all(requests)] == expected


def test_a_dropped_stream_is_cancelled(talker):
    engine = Engine(talker.model)
    next(engine.stream(Request("a", sampler=Sampler(temperature=1, logit_bias={2: -100}))))
    engine.generate(Request("b", max_new_tokens=1))
    assert not engine.scheduler.is_busy


def test_refusals(talker, files, tmp_path):
    for options, message in [
        ({"draft": files.checkpoint}, "another tokenizer"),
        ({"memory": 10}, "one page"),
        ({"memory": 10**5, "context": 1000}, "memory holds"),
        ({"memory": 10**19}, "no room"),
    ]:
        with pytest.raises(BadInput, match=message):
            Engine(talker.model, **options)
    for changes in ({"num_hidden_layers": 3}, {"hidden_size": "wide"}, {"rope_parameters": None}, {"head_dim": 2.5}):
        edit_json(shutil.copytree(talker.model, tmp_path / "copy", dirs_exist_ok=True) / "config.json", **changes)
        with pytest.raises(BadInput):
            Engine(tmp_path / "copy")
    flip_byte(files.checkpoint / "samebits-00001.safetensors", -1)
    with pytest.raises(Damaged, match="SHA-256"):
        Engine(files.checkpoint)
