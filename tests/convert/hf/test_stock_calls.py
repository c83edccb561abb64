"""A call that stock transformers answers gets the same answer, or BadInput."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import assert_same, edit_json, tiny
from packaging.version import Version
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, DynamicCache, GenerationConfig, StaticCache

from samebits.convert import SamebitsForCausalLM, convert, export_hf, export_onnx, load
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import BadInput, Reference, seeded, use_backend
from samebits.verify import get_hash

IDS = seeded.integers((2, 10), 64, 0)
PLACES = torch.arange(10)[None]
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0, 1], [5, 6, 7, 8, 9, 10, 11, 13, 14, 14]])
LEFT = (torch.tensor([[0], [4]]) <= PLACES).long()
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}


def both(folder, settings):
    base, factors = write_sources(folder, settings)
    convert(base, factors, folder / "checkpoint")
    stock = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    return SimpleNamespace(stock=stock, ours=load(folder / "checkpoint"), path=folder / "checkpoint")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return both(tmp_path_factory.mktemp("llama"), tiny(attention_bias=True))


@pytest.fixture
def ours(llama):
    return copy.deepcopy(llama.ours)


def leaves(x):
    if isinstance(x, Cache):
        return leaves([(layer.keys, layer.values) for layer in x.layers])
    if isinstance(x, dict):
        return [*x, *leaves(list(x.values()))]
    return [len(x), *(leaf for item in x for leaf in leaves(item))] if isinstance(x, list | tuple) else [x]


def assert_agree(ours, stock):
    for one, other in zip(leaves(ours), leaves(stock), strict=True):
        if isinstance(other, torch.Tensor):
            torch.testing.assert_close(one.clone(), other.data, atol=5e-3, rtol=0)
        else:
            assert one == other


def configured(model, **settings):
    model.config.update(settings)
    return model


def prefix(model, **options):
    return model(IDS[:, :6], **options).past_key_values


def rest(model, cache):
    return model(IDS[: len(cache.layers[0].keys), 6:], past_key_values=cache).logits


def hook_calls(module, call):
    seen = []
    with module.register_forward_hook(lambda *_: seen.append(1)):
        call()
    return len(seen)


def first_row(model):
    (cache := prefix(model)).batch_select_indices([0])
    return rest(model, cache)


ANSWERED = {
    "everything": lambda m: m(IDS, labels=IDS, output_hidden_states=True, num_items_in_batch=7),
    "a tuple": lambda m: m(IDS, return_dict=False, token_type_ids=IDS * 0),
    "some states": lambda m: m(IDS, output_hidden_states=[0, -1], tie_last_hidden_states=False),
    "the config's states": lambda m: configured(m, output_hidden_states=True)(IDS),
    "fewer blocks": lambda m: configured(m, num_hidden_layers=1)(IDS, output_hidden_states=True),
    "packed": lambda m: m(IDS, position_ids=PACKED, use_cache=False, output_hidden_states=True, labels=IDS),
    "packed alike": lambda m: configured(m, use_cache=False)(IDS, position_ids=PACKED[:1].float(), logits_to_keep=3),
    "not packed, with a cache": lambda m: m(IDS, position_ids=PACKED),
    "not packed, with a mask": lambda m: m(IDS, torch.ones_like(IDS), PACKED, use_cache=False),
    "negative positions": lambda m: m(IDS, position_ids=PLACES.int() - 7),
    "any mask": lambda m: [m(IDS, x).logits[:, 4:] for x in (LEFT / 2, -LEFT, LEFT.bool(), LEFT * 2**32)],
    "any logits": lambda m: [m(IDS, logits_to_keep=x).logits for x in ([1, 4], PACKED[:, :2], LEFT.bool())],
    "the decoder": lambda m: m.model(input_ids=IDS, output_hidden_states=True),
    "the decoder, in order": lambda m: m.base_model(IDS, LEFT, PLACES, None)[0][:, 4:],
    "the decoder's cache": lambda m: m.get_decoder()(IDS[:, 6:], past_key_values=prefix(m.model), return_dict=False),
    "the decoder's hooks": lambda m: hook_calls(m.model, lambda: (m.model(IDS), m(IDS))),
    "weights": lambda m: [x.weight for x in (m.get_input_embeddings(), m.lm_head, m.model.layers[0].mlp.up_proj)],
    "tied weights": lambda m: (m.tie_weights(), m.lm_head.weight is m.resize_token_embeddings(64).weight),
    "counts": lambda m: [m.num_parameters(), m.num_parameters(exclude_embeddings=True), m.model.num_parameters()],
    "early exit": lambda m: (m.generate(IDS[:1], assistant_early_exit=1, **GREEDY), m(IDS).logits),
    "a row of the cache": first_row,
}


@pytest.mark.parametrize("name", ANSWERED)
def test_the_same_answer(llama, ours, name):
    if name in ("some states", "any logits") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("stock transformers has no such call yet")
    assert_agree(ANSWERED[name](ours), ANSWERED[name](copy.deepcopy(llama.stock)))


def shallow_cache(model):
    cache = prefix(configured(model, num_hidden_layers=1), past_key_values=DynamicCache())
    rest(configured(model, num_hidden_layers=2), cache)


def shallow_own_cache(model):
    cache = model.new_cache()
    prefix(configured(model, num_hidden_layers=1), past_key_values=cache)
    rest(configured(model, num_hidden_layers=2), cache)


REFUSED = [
    (lambda m: m(IDS, position_ids=PLACES / 2), "whole numbers"),
    (lambda m: m(IDS, is_causal=False), "is_causal"),
    (lambda m: configured(m, is_causal=False).model(IDS), "is_causal"),
    (lambda m: configured(m, output_attentions=True)(IDS), "output_attentions"),
    (lambda m: configured(m, attention_dropout=0.1).train()(IDS), "attention_dropout"),
    (lambda m: m(IDS, attention_masks=LEFT), "no argument 'attention_masks'"),
    (lambda m: m(IDS.tolist()), "must be a tensor"),
    (lambda m: m(IDS[:1], position_ids=PACKED[:1], cu_seq_lens_q=torch.tensor([0, 3, 8, 10])), "use_cache=False"),
    (lambda m: m.resize_token_embeddings(70), "stays at 64"),
    (lambda m: (m.set_input_embeddings(nn.Embedding(64, 48)), m.tie_weights()), "cannot be tied"),
    (lambda m: m.lm_head.weight.zero_(), "read-only"),
    (lambda m: m.model.embed_tokens.weight.data[3].mul_(2), "read-only"),
    (lambda m: nn.init.normal_(m.model.layers[0].mlp.up_proj.weight.T), "read-only"),
    (lambda m: setattr(m.lm_head.weight, "data", torch.zeros(64, 48)), "read-only"),
    (lambda m: setattr(m.lm_head, "weight", nn.Parameter(torch.zeros(64, 48))), "cannot be set"),
    (lambda m: prefix(m).layers[0].keys[:, :, 2].zero_(), "read-only"),
    (lambda m: prefix(m).layers[0].crop(-1), "only a samebits model"),
    (lambda m: rest(m, prefix(m, past_key_values=StaticCache(m.config, 8))), "too small"),
    (lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.ReLU()), "no kernel reads act_fn"),
    (lambda m: setattr(m.model.norm, "variance_epsilon", 5.0), "no kernel reads"),
    (lambda m: export_onnx(configured(m, num_hidden_layers=1), "never written"), "num_hidden_layers"),
    (lambda m: (m.model.layers.append(nn.ReLU()), export_hf(m, "never written")), "an export would lose it"),
    (shallow_cache, "each layer of the cache"),
    (shallow_own_cache, "only 1 of the 2 blocks"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_refused(ours, call, message):
    with pytest.raises(BadInput, match=message):
        call(ours)


def test_a_packed_sequence_has_the_bytes_that_it_has_alone(ours):
    bounds = torch.tensor([0, 3, 8, 10])
    alone = torch.cat([ours(ids).logits for ids in IDS[:1].split([3, 5, 2], 1)], 1)
    options = {"position_ids": PACKED[:1], "use_cache": False}
    assert_same(ours(IDS[:1], **options, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits, alone)
    with use_backend(Reference()):
        assert_same(ours(IDS[:1], **options).logits, alone)
    assert_same(torch.compile(ours, fullgraph=True, backend="eager")(IDS[:1], **options).logits, alone)


def test_generate_takes_the_tokenizer_that_stop_strings_need(files):
    tokenizer, model = AutoTokenizer.from_pretrained(files.checkpoint), load(files.checkpoint)
    assert torch.equal(model.generate(IDS, tokenizer=tokenizer, **GREEDY), model.generate(IDS, **GREEDY))


def test_an_early_exit_leaves_the_config_alone(ours):
    depths = []
    ours.model.layers[0].register_forward_hook(lambda *_: depths.append(ours.config.num_hidden_layers))
    ours.generate(IDS[:1], assistant_early_exit=1, **GREEDY)
    assert set(depths) == {2}


@pytest.mark.parametrize(
    "setting", [{"return_dict": False}, {"output_attentions": True}, {"output_hidden_states": True}]
)
def test_commands_ignore_the_configs_choice_of_outputs(files, cli, setting):
    (text := files.root / "text").write_text("w1 w2 w3 " * 9)
    generate = ["generate", files.checkpoint, "--prompt", "w1", "--max_new_tokens", 3, "--receipt", files.root / "r"]
    for folder in (files.base, files.checkpoint):
        edit_json(folder / "config.json", **setting)
    for words in (
        generate,
        ["verify", files.checkpoint, "--replay", files.root / "r"],
        ["verify", files.checkpoint, "--base_model", files.base, "--tensors_path", files.factors],
        ["eval", files.checkpoint, "--text", text, "--base_model", files.base],
        ["compress", "--base_model", files.base, "--samples", 2, "--context", 8, "--output", files.root / "c"],
    ):
        assert (result := cli(*words)).status == 0, result.err


def test_threads_get_their_own_hidden_states(ours):
    def digest(length):
        return get_hash(ours(IDS[:, :length], output_hidden_states=True).hidden_states)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(digest, [3, 4, 5, 6] * 15)) == [digest(length) for length in (3, 4, 5, 6)] * 15


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_rounded_keys_are_not_rounded_again(ours, kind):
    def rebuilt(cache):
        torch.save([(layer.keys, layer.values) for layer in cache.layers], file := io.BytesIO())
        other = DynamicCache() if kind == "dynamic" else StaticCache(ours.config, 16)
        for index, (keys, values) in enumerate(torch.load(io.BytesIO(file.getvalue()))):
            other.update(keys, values, index)
        return other

    with pytest.raises(BadInput, match="rounded keys and values"):
        rest(ours, rebuilt(prefix(ours)))
    assert_same(rest(ours, rebuilt(prefix(ours, past_key_values=DynamicCache()))), ours(IDS).logits[:, 6:])


def test_padding_does_not_count_against_a_window(tmp_path):
    pair = both(tmp_path, tiny(model_type="mistral", sliding_window=6))
    for real in (slice(4, 10), slice(0, 6), slice(2, 8)):
        (mask := torch.zeros_like(IDS))[:, real] = 1
        assert_agree(pair.ours(IDS, mask).logits[:, real], pair.stock(IDS, mask).logits[:, real])
    packed = {"position_ids": PLACES % 5, "use_cache": False}
    assert_agree(pair.ours(IDS, **packed), pair.stock(IDS, **packed))
    ends = pair.ours(IDS, (PLACES % 9 == 0).expand(2, 10)).logits[:, ::9]  # stock's window would count the gap
    assert_agree(ends, pair.stock(IDS[:, ::9]).logits)
    with pytest.raises(BadInput, match="sliding_window was set"):
        configured(pair.ours, sliding_window=2)(IDS[:, :4])


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, SamebitsForCausalLM])
def test_options_of_from_pretrained_are_used(llama, loader):
    usual = {"revision": "main", "dtype": "auto", "trust_remote_code": False, "gguf_file": None, "max_memory": None}
    usual |= {"device_map": {"": "cpu"}, "low_cpu_mem_usage": True, "attn_implementation": "sdpa", "subfolder": ""}
    asked = {"output_hidden_states": True, "use_cache": False, "generation_config": GenerationConfig(max_new_tokens=2)}
    model, info = loader.from_pretrained(llama.path, **usual, **asked, output_loading_info=True)
    assert list(model(IDS)) == ["logits", "hidden_states"]
    assert model.generation_config.max_new_tokens == 2
    assert not any(info.values())
    assert get_hash(model) == get_hash(llama.ours)


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, SamebitsForCausalLM])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_act": "gelu"}, "activation"),
        ({"rms_norm_eps": 0.1}, "config was changed"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "config was changed"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"variant": "fp16"}, "variant"),
        ({"load_in_8bit": True}, "load_in_8bit"),
        ({"use_safetensors": False}, "use_safetensors"),
        ({"attn_implementation": "mine"}, "attn_implementation"),
        ({"tp_size": 2}, "tp_size"),
    ],
)
def test_options_of_from_pretrained_are_refused(llama, loader, options, message):
    with pytest.raises(BadInput, match=message):
        loader.from_pretrained(llama.path, **options)


def test_options_of_save_pretrained(ours, tmp_path):
    for name, value in {"variant": "x", "max_shard_size": "1KB", "safe_serialization": False}.items():
        with pytest.raises(BadInput, match=name):
            ours.save_pretrained(tmp_path / "saved", **{name: value})
    with pytest.raises(BadInput, match="activation"):
        configured(copy.deepcopy(ours), hidden_act="gelu").save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    ours.save_pretrained(tmp_path / "saved", max_shard_size="5GB", safe_serialization=True)
    assert get_hash(load(tmp_path / "saved")) == get_hash(ours)
