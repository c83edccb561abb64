"""Files that the published tools wrote, and a real model from the hub."""

import json
import tarfile

import pytest
from helpers import SHARED, needs_shared, relative_error, torchrun
from safetensors.torch import load_file

from samebits.convert import convert, load
from samebits.convert.hub import load_tokenizer
from samebits.convert.sources import open_source
from samebits.convert.sources.factors import with_factors
from samebits.convert.text.tokens import token_ids
from samebits.verify import get_hash, inputs, verify_checkpoint
from samebits.verify.quality import agreement
from samebits.verify.quality.stock import stock_model

pytestmark = needs_shared
TINY, SMOLLM = SHARED / "fixtures/tiny", "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(("layout", "error"), [("legacy", 1e-3), ("compressed", 3e-3), ("whole-model.pt", 3e-3)])
def test_the_tiny_fixtures(tmp_path, layout, error):
    convert(TINY / "tiny-llama", TINY / layout, tmp_path)
    expected = load_file(TINY / "expected.safetensors")
    assert relative_error(load(tmp_path)(expected["input_ids"]).logits, expected["logits"]) < error
    assert verify_checkpoint(tmp_path, base_model=TINY / "tiny-llama", tensors_path=TINY / layout).ok


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm")
    with tarfile.open(SHARED / "fixtures/smollm2-135m-block0.tar.xz") as archive:
        archive.extractall(folder / "factors", filter="data")
    for bits in (16, 8):
        convert(SMOLLM, folder / "factors", folder / str(bits), bits=bits)
    return folder


def test_smollm_has_one_hash(smollm):
    verdict = verify_checkpoint(smollm / "16")
    assert verdict.problems == []
    assert verdict.output_hash == "13dea59b464f1784534096a175b9228e0d1c782d6d814ba64ca0c40c423d54dd"


@pytest.mark.parametrize("ranks", [2, 3])
def test_smollm_split_over_processes(smollm, ranks):
    report = json.loads(torchrun(ranks, "verify", smollm / "16", "--tokens", 2, "--devices", "cpu", "--json"))
    whole = load(smollm / "16")
    logits = whole(inputs.seeded_ids(whole.config.vocab_size, 2)).logits
    assert (report["ok"], report["world_size"]) == (True, ranks)
    assert (report["model_hash"], report["output_hash"]) == (get_hash(whole), get_hash(logits))


def test_smollm_is_close_to_stock(smollm):
    text = (SHARED / "data/wiki.test.raw").read_text(encoding="utf-8")[:10000]
    ids, base = token_ids(load_tokenizer(smollm / "16"), text, 1024)[None], open_source(SMOLLM)
    assert ids[0].tolist() == load_tokenizer(SMOLLM)(text).input_ids[:1024]
    wide, narrow = (load(smollm / bits)(ids).logits for bits in ("16", "8"))
    assert agreement(wide, stock_model(with_factors(base, smollm / "factors"))(ids).logits).mean_kl < 5e-5
    assert agreement(narrow, wide).mean_kl < 2e-3


def test_smollm_makes_sense(smollm, cli):
    assert "four, five" in cli("generate", smollm / "16", "--prompt", "one, two, three,", "--max_new_tokens", 4).out
