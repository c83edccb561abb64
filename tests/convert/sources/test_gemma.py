"""A Gemma out of a multimodal folder, and with an adapter."""

import copy

import peft
import pytest
from families import FAMILIES, SIZES, WINDOW, stock_model
from helpers import byte_tokenizer, relative_error
from transformers import AutoConfig, AutoModelForImageTextToText

from samebits.convert import convert, load, patch_model
from samebits.convert.hub import load_tokenizer
from samebits.sparse_ops import BadInput, seeded

IDS = seeded.integers((2, 8 * WINDOW), 64, 0)


def test_the_text_model_of_a_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = copy.deepcopy(SIZES | FAMILIES["gemma3_text"])
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, eos_token_id=[1, 7])
    stock = AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
    stock.model.language_model.load_state_dict(stock_model("gemma3_text").model.state_dict())
    for name, original in (("saved", True), ("held", False)):
        stock.save_pretrained(tmp_path / name, save_original_format=original)
        (note,) = convert(tmp_path / name, None, tmp_path / "out", overwrite=True).notes
        assert "only the text model" in note
        ours = load(tmp_path / "out")
        assert (relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-3, ours.config.eos_token_id) == (True, [1, 7])
    with pytest.raises(BadInput, match="vision tower"):
        patch_model(stock)

    byte_tokenizer(None).save_pretrained(tmp_path / "held")
    (tmp_path / "held/chat_template.json").write_text('{"chat_template": "hello"}')
    for index, targets in enumerate((r".*language_model.*\.(q|down)_proj", ["q_proj"])):
        settings = peft.LoraConfig(
            target_modules=targets, init_lora_weights=False, rank_pattern={"language_model.*q_proj": 3}
        )
        (adapted := peft.get_peft_model(copy.deepcopy(stock), settings)).save_pretrained(tmp_path / f"lora{index}")
        convert(tmp_path / "held", None, merged := tmp_path / f"merged{index}", adapter=tmp_path / f"lora{index}")
        assert relative_error(load(merged)(IDS).logits, adapted(input_ids=IDS).logits.detach()) < 1e-3
    assert load_tokenizer(merged).chat_template == "hello"


def test_an_adapter_that_saves_a_scaled_embedding():
    settings = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"], init_lora_weights=False)
    expected = (adapted := peft.get_peft_model(stock_model("gemma2"), settings))(IDS).logits.detach()
    assert relative_error(patch_model(adapted)(IDS).logits, expected) < 1e-3
