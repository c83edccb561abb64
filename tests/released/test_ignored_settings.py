"""Release 0.1.0 converted these from configs of which it ignored a part. They are still the models that they were."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from helpers import assert_same, edit_json, relative_error
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.convert import convert, export_hf, load
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import get_hash, verify_checkpoint

FOLDER = Path(__file__).parent / "0.1.0/ignored-settings"
IDS = seeded.integers((1, 48), 64, 0)
IGNORED = {"not-causal": "is_causal", "original-context": "original_max_position_embeddings", "qwen-window": None}


@pytest.mark.parametrize("name", IGNORED)
def test_it_loads_with_its_hashes(name):
    with pytest.warns(UserWarning, match=f"{IGNORED[name]}, which samebits 0.1.0") if IGNORED[name] else nullcontext():
        model = load(FOLDER / name)
    hashes = {"model": get_hash(model), "output": get_hash(model(IDS).logits)}
    assert hashes == json.loads((FOLDER / "hashes.json").read_text())[name]


@pytest.mark.filterwarnings("ignore:this checkpoint's config")
@pytest.mark.parametrize("name", ["not-causal", "original-context"])
def test_its_export_computes_what_it_does(name, tmp_path):
    model = load(FOLDER / name)
    stock = AutoModelForCausalLM.from_pretrained(export_hf(model, tmp_path / "hf")).requires_grad_(False)
    assert relative_error(stock(IDS).logits, model(IDS).logits) < 1e-3


def test_a_window_whose_blocks_were_not_recorded(tmp_path):
    folder, kinds = shutil.copytree(FOLDER / "qwen-window", tmp_path / "old"), ["full_attention", "sliding_attention"]
    with pytest.raises(BadInput, match="which blocks have the sliding window"):
        export_hf(load(folder), tmp_path / "hf")
    edit_json(folder / "config.json", base_layer_types=kinds)
    config = AutoConfig.from_pretrained(export_hf(load(folder), tmp_path / "hf"))
    assert (config.layer_types, config.sliding_window) == (kinds, 48)


def test_a_window_is_still_a_limit_until_it_is_converted_again(tmp_path):
    folder, kinds = shutil.copytree(FOLDER / "qwen-window", tmp_path / "old"), ["full_attention", "sliding_attention"]
    edit_json(folder / "config.json", base_layer_types=kinds)
    with pytest.raises(BadInput, match="sliding window of 48; to go past it, `samebits convert`"):
        load(folder)(longer := IDS.repeat(1, 2))
    assert verify_checkpoint(folder, base_model=folder).problems == []
    convert(folder, None, tmp_path / "new")
    logits = (new := load(tmp_path / "new"))(longer).logits
    assert_same(logits[:, :48], load(folder)(IDS).logits)
    stock = AutoModelForCausalLM.from_pretrained(export_hf(new, tmp_path / "hf")).requires_grad_(False)
    assert relative_error(stock(longer).logits, logits) < 1e-3
