import shutil

import peft
import pytest
import torch
from helpers import OTHERS, byte_tokenizer, edit_json, edit_tensors, relative_error, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.convert import convert, load, patch_model
from samebits.convert.hub import load_tokenizer
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import get_hash

BASE, IDS = OTHERS / "float", seeded.integers((1, 9), 64, 0)


def adapted(base, added=0, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=2, task_type="CAUSAL_LM", **settings))
    for x in model.parameters():
        x.data += x.requires_grad * 0.1 * torch.randn(x.shape)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "modules_to_save": ["mlp"]},
        {"target_modules": ["q_proj"], "layers_to_transform": 1},
        {"target_modules": ["v_proj"], "lora_bias": True},
        {"target_modules": ["v_proj"], "bias": "all"},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "added": 3},
        {"target_modules": ["v_proj"], "added": 3},
    ],
    ids=str,
)
def test_it_computes_what_peft_does(tmp_path, tied, settings):
    config = AutoConfig.for_model(**tiny(tie_word_embeddings=tied, attention_bias=True, initializer_range=0.1))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    (model := adapted(tmp_path / "base", **settings)).save_pretrained(tmp_path / "adapter")
    summary = convert(tmp_path / "adapter", None, tmp_path / "c")
    assert relative_error(load(tmp_path / "c")(IDS).logits, model(IDS).logits.detach()) < 2e-3
    assert get_hash(patch_model(model)) == summary.model_hash


def test_the_option_and_a_folder_with_both(cli, tmp_path):
    adapter, both = OTHERS / "lora", shutil.copytree(BASE, tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    out = cli("convert", "--base_model", BASE, "--adapter", adapter, "--output", tmp_path / "c").out
    assert convert(both, None, tmp_path / "d").model_hash in out
    assert cli("verify", tmp_path / "c", "--base_model", BASE, "--adapter", adapter).status == 0
    assert cli("verify", tmp_path / "c", "--base_model", BASE).status == 1
    assert "needs --base_model" in cli("verify", tmp_path / "c", "--adapter", adapter).err
    with pytest.raises(BadInput, match="adapter of its own"):
        convert(both, None, tmp_path / "e", adapter=adapter)


def test_on_a_quantised_model(tmp_path):
    summary = convert(OTHERS / "bnb-fp4", None, tmp_path / "c", adapter=OTHERS / "lora-embedding-head")
    assert [x.bits for x in summary.layers if "q_proj" in x.name or "k_proj" in x.name] == [4, 16]
    assert "widened" in summary.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"r": 5}, r"not floats \[\d+, 5\]"),
        ({"target_modules": ["q_proj"]}, "has tensors for .*k_proj, which its config does not"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "q_proj, which its config does not"),
        ({"target_modules": ".*(proj|head)"}, "has no tensors for lm_head"),
        ({"modules_to_save": ["lm_head"]}, "among its modules_to_save"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"base_model_name_or_path": "./absent"}, "give it as --adapter"),
    ],
)
def test_what_cannot_be_merged(tmp_path, changes, message):
    adapter = shutil.copytree(OTHERS / "lora", tmp_path / "a")
    edit_json(adapter / "adapter_config.json", **{"base_model_name_or_path": str(BASE)} | changes)
    with pytest.raises(BadInput, match=message):
        convert(adapter, None, tmp_path / "c")


def test_an_adapter_of_a_deeper_model(tmp_path):
    adapter = shutil.copytree(OTHERS / "lora", tmp_path / "a")
    edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda x: x.update({k.replace(".0.", ".1."): v.clone() for k, v in x.items()}),
    )
    with pytest.raises(BadInput, match=r"layers\.1.*does not have"):
        convert(BASE, None, tmp_path / "c", adapter=adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.merge_adapter(), "not merged"),
        (lambda model: model.base_model.disable_adapter_layers(), "must be active"),
        (lambda model: model.get_base_model().model.layers[0].self_attn.v_proj.scale_layer(2), "another scaling"),
    ],
)
def test_a_loaded_adapter_that_was_changed(edit, message):
    edit(model := adapted(BASE))
    with pytest.raises(BadInput, match=message):
        patch_model(model)


def test_its_own_end_token_and_template(tmp_path):
    base, adapter = (shutil.copytree(OTHERS / name, tmp_path / name) for name in ("float", "lora"))
    byte_tokenizer().save_pretrained(base)
    (base / "generation_config.json").write_text('{"eos_token_id": 2}')
    shutil.copy(base / "tokenizer_config.json", adapter)
    edit_json(adapter / "tokenizer_config.json", eos_token="<|start|>")
    (adapter / "chat_template.jinja").write_text("its own")
    convert(base, None, tmp_path / "c", adapter=adapter)
    assert (load(tmp_path / "c").generation_config.eos_token_id, load_tokenizer(tmp_path / "c").chat_template) == (
        [1, 2],
        "its own",
    )
    (adapter / "generation_config.json").write_text('{"eos_token_id": 5}')
    convert(base, None, tmp_path / "d", adapter=adapter)
    assert load(tmp_path / "d").generation_config.eos_token_id == 5


def test_factors_do_not_undo_it(files):
    adapted(files.base).save_pretrained(files.root / "adapter")
    with pytest.raises(BadInput, match="with it the adapter's change"):
        convert(files.base, files.factors, files.root / "c", adapter=files.root / "adapter")
