"""Mistral, Qwen2 and Qwen3, on tiny random models that stock transformers wrote."""

import onnxruntime
import pytest
import torch
from helpers import assert_same, onnx_logits, relative_error
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from samebits.convert import convert, export_onnx, load, patch_model
from samebits.convert.calibration.blocks import FloatModel
from samebits.convert.compress import Settings, compress
from samebits.convert.sources import open_source
from samebits.sparse_ops import BadInput, SparsifiedLinear, seeded, stable_randn
from samebits.verify import get_hash, verify_checkpoint
from samebits.verify.onnx_models import verify_onnx

IDS = seeded.integers((2, 24), 64, 0)
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 64}
FAMILIES = {
    "mistral": {"head_dim": 20},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 18, "attention_bias": True},
}


def write_stock(folder, kind, **changes):
    """No bias is 0 and no norm weight is 1, as they would be in a new model."""
    config = AutoConfig.for_model(
        kind, **SIZES, num_attention_heads=4, num_key_value_heads=2, **FAMILIES[kind] | changes
    )
    stock = AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for name, x in stock.named_parameters():
        x.copy_(stable_randn(x.shape, name) / 8 + ("norm" in name))
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize("kind", FAMILIES)
def test_convert(tmp_path, kind):
    stock = write_stock(tmp_path / "base", kind)
    convert(tmp_path / "base", None, tmp_path / "out")
    ours = load(tmp_path / "out")
    logits = ours(IDS).logits
    assert relative_error(logits, stock(IDS).logits) < 1e-3
    assert_same(ours(IDS, past_key_values=DynamicCache(config=ours.config)).logits, logits)
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(IDS), "pad_token_id": 0}
    assert torch.equal(ours.generate(IDS, **options), stock.generate(IDS, **options))
    assert get_hash(patch_model(stock)) == get_hash(ours)

    export_onnx(ours, tmp_path / "onnx")
    verdict = verify_checkpoint(tmp_path / "out", onnx=tmp_path / "onnx", base_model=tmp_path / "base")
    assert verdict.problems == []
    assert verdict.quality.mean_kl < 1e-5
    assert verify_onnx(tmp_path / "onnx", expect=verdict.output_hash).problems == []


@pytest.mark.parametrize("kind", FAMILIES)
def test_compress(tmp_path, kind):
    stock = write_stock(tmp_path / "base", kind)
    floats = FloatModel(open_source(tmp_path / "base"), torch.device("cpu"))
    hidden = floats.run(floats.block(1), floats.run(floats.block(0), floats.embed(IDS)[0]))
    assert relative_error(floats.head()(hidden), stock(IDS).logits) < 1e-5

    compress(tmp_path / "base", tmp_path / "out", Settings(0.2, (1,), samples=8, context=32), device="cpu")
    ours = load(tmp_path / "out")
    assert isinstance(ours.model.layers[1].self_attn.q_proj, SparsifiedLinear)
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 0.1


@pytest.mark.parametrize(
    ("kind", "changes"), [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})]
)
def test_a_sliding_window_is_a_limit(tmp_path, kind, changes):
    stock = write_stock(tmp_path / "base", kind, sliding_window=23, **changes)
    convert(tmp_path / "base", None, tmp_path / "out")
    ours = load(tmp_path / "out")
    session = onnxruntime.InferenceSession(export_onnx(ours, tmp_path / "onnx"))
    assert relative_error(onnx_logits(session, IDS[:, :23]), stock(IDS[:, :23]).logits) < 1e-3
    assert_same(ours(IDS[:, :23]).logits, onnx_logits(session, IDS[:, :23]))
    with pytest.raises(BadInput, match="24 tokens are more than the model's sliding window of 23"):
        ours(IDS)
    with pytest.raises(Exception, match="at most 23 tokens"):
        onnx_logits(session, IDS)


def test_a_window_that_no_layer_uses_is_no_limit(tmp_path):
    stock = write_stock(tmp_path, "qwen3", sliding_window=4, use_sliding_window=True, max_window_layers=2)
    expected = stock(IDS).logits
    assert relative_error(patch_model(stock)(IDS).logits, expected) < 1e-3
