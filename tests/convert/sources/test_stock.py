"""The comparison with stock transformers catches what we do not know of, and passes what we do."""

import pytest
import torch
from helpers import edit_json, relative_error, tiny
from transformers import AutoModelForCausalLM, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama

from samebits.convert import convert, load, patch_model
from samebits.convert.checkpoint.config import FAMILIES, from_stock, parse_base_config
from samebits.convert.checkpoint.layout import architecture
from samebits.convert.sources.stock import check_against_stock
from samebits.convert.synthetic import SHAPES
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import get_hash

IDS = seeded.integers((1, 40), 64, 0)
LONG = {"rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 32768}
ROPES = {
    "yarn": LONG | {"rope_type": "yarn", "attention_factor": 4.0},
    "llama3": LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def check(settings):
    check_against_stock(architecture(from_stock(stock := parse_base_config(settings))), stock)


@pytest.mark.parametrize("family", [x for x in FAMILIES if x not in ("phi3", "gemma3_text")])  # whose RoPE is their own
@pytest.mark.parametrize("rope", ROPES)
def test_a_million_positions_pass(family, rope):
    check(tiny(model_type=family, head_dim=128, rope_parameters=ROPES[rope], max_position_embeddings=2**20))


@pytest.mark.parametrize(
    "settings",
    [
        SHAPES["llama-3.2-1b"],
        tiny(model_type="mistral", sliding_window=1),
        SHAPES["qwen3-30b-a3b"],
        *(
            {"model_type": family, "num_hidden_layers": 6} for family in FAMILIES if family != "ministral"
        ),  # at their sizes
        tiny(pad_token_id=64, return_dict=False, attention_dropout=0.5, attn_implementation="flash_attention_2"),
        tiny(max_position_embeddings=2, rms_norm_eps=1e-12, a_setting_that_stock_ignores_too=3),
    ],
)
def test_odd_but_honest_configs_pass(settings):
    check(settings)


def after_init(change):
    def wrap(init):
        def planted(self, *args, **kwargs):
            init(self, *args, **kwargs)
            change(self)

        return planted

    return "__init__", wrap


def on_output(change):
    return "forward", lambda forward: lambda self, *args, **kwargs: change(forward(self, *args, **kwargs))


def without_rope_in_block_2(forward):
    def planted(self, hidden_states, position_embeddings, **kwargs):
        cos, sin = position_embeddings
        return forward(self, hidden_states, (cos * 0 + 1, sin * 0) if self.layer_idx == 2 else (cos, sin), **kwargs)

    return planted


def with_capped_positions(forward):
    return lambda self, x, position_ids: forward(self, x, position_ids.clamp(max=4096))


# What a later transformers might do with a setting that is new to us.
PLANTED = {
    "attention scale": (llama.LlamaAttention, after_init(lambda x: setattr(x, "scaling", x.scaling * 1.1)), "block 0"),
    "one block without RoPE": (llama.LlamaAttention, ("forward", without_rope_in_block_2), "block 2"),
    "far positions": (llama.LlamaRotaryEmbedding, ("forward", with_capped_positions), "block 0"),
    "one frequency": (llama.LlamaRotaryEmbedding, after_init(lambda x: x.inv_freq[-1].mul_(1.01)), "frequencies"),
    "residual scale": (llama.LlamaMLP, on_output(lambda y: y * 0.9), "block 0"),
    "activation": (llama.LlamaMLP, after_init(lambda x: setattr(x, "act_fn", torch.nn.GELU())), "block 0"),
    "epsilon": (llama.LlamaRMSNorm, after_init(lambda x: setattr(x, "variance_epsilon", 1e-6)), "block 0"),
    "embedding scale": (torch.nn.Embedding, on_output(lambda y: y * 1.1), "block 0"),
    "logit scale": (LlamaForCausalLM, on_output(lambda y: type(y)(logits=y.logits / 2)), "the head"),
    "a new tensor": (llama.LlamaMLP, after_init(lambda x: x.add_module("norm", torch.nn.RMSNorm(4))), "mlp.norm"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_setting_is_caught(monkeypatch, name):
    kind, (method, wrap), finding = PLANTED[name]
    monkeypatch.setattr(kind, method, wrap(getattr(kind, method)))
    with pytest.raises(BadInput, match=f"does not support: .*{finding}"):
        check(tiny(num_hidden_layers=4))


@pytest.mark.parametrize(("causal", "message"), [(False, "is_causal is false"), (0, "block 0 differs")])
def test_attention_that_sees_ahead(files, cli, causal, message):
    edit_json(files.base / "config.json", is_causal=causal)
    for command in ("convert", "compress"):
        result = cli(command, "--base_model", files.base, "--output", files.root / "out")
        assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize("rope", ROPES)
def test_an_original_context_at_the_top_level_wins(files, rope):
    rope_parameters = ROPES[rope] | {"attention_factor": 1.0} if rope == "yarn" else ROPES[rope]
    edit_json(files.base / "config.json", rope_parameters=rope_parameters, original_max_position_embeddings=16)
    convert(files.base, None, files.root / "out")
    stock = AutoModelForCausalLM.from_pretrained(files.base).requires_grad_(False)
    assert relative_error(load(files.root / "out")(IDS).logits, stock(IDS).logits) < 1e-3


def attention(model):
    return model.model.layers[1].self_attn


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


EDITS = {
    "1.self_attn has a forward hook": lambda m: attention(m).register_forward_hook(lambda *_: None),
    "the model has a forward hook": lambda m: m.register_forward_pre_hook(lambda *_: None),
    "has had its forward replaced": lambda m: setattr(attention(m), "forward", lambda x: x),
    "o_proj is a Doubled": lambda m: setattr(attention(m).o_proj, "__class__", Doubled),
    "act_fn is a ReLU": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "has scaling=1.0": lambda m: setattr(attention(m), "scaling", 1.0),
    "has is_causal=False": lambda m: setattr(attention(m), "is_causal", False),
    "other frequencies": lambda m: m.config.rope_parameters.update(rope_theta=5e5),
    "merge the adapter": lambda m: attention(m).q_proj.add_module("lora_A", torch.nn.Linear(48, 2)),
    "no tensor model.layers.1": lambda m: m.model.layers.pop(1),
    "on the meta device": lambda m: attention(m).to("meta"),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_in_memory_is_not_lost(files, message):
    stock = LlamaForCausalLM.from_pretrained(files.base)
    EDITS[message](stock)
    with pytest.raises(BadInput, match=message):
        patch_model(stock)


def test_ordinary_use_is_no_edit(files):
    stock = LlamaForCausalLM.from_pretrained(files.base)
    stock(IDS, output_hidden_states=True)  # which leaves transformers' own hooks behind
    stock.config.pad_token_id = 3
    stock.model.rotary_emb.bfloat16()
    with pytest.raises(BadInput, match="give the transformers model inside it"):
        patch_model(torch.nn.DataParallel(stock))
    assert get_hash(patch_model(stock.train(), files.factors)) == get_hash(load(files.checkpoint))
