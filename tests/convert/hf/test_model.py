"""A loaded model, as transformers' users drive it."""

import copy
import subprocess
import sys

import pytest
import torch
from helpers import assert_same
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaForCausalLM, StaticCache, pipeline

from samebits.convert import load
from samebits.sparse_ops import BadInput, Native, Reference, instruction_sets, seeded, use_backend
from samebits.verify import get_hash
from samebits.verify.runners import threads

IDS = seeded.integers((3, 45), 300, 0)
GREEDY = {
    "max_new_tokens": 6,
    "min_new_tokens": 6,
    "pad_token_id": 0,
    "return_dict_in_generate": True,
    "output_logits": True,
}


@pytest.fixture(scope="module")
def expected(small):
    with use_backend(Reference()):
        return load(small.checkpoint)(IDS[:1]).logits[0]


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("count", [1, 2])
def test_alone_batched_and_padded(model, expected, isa, count):
    with use_backend(Native(isa)), threads(count):
        assert_same(model(IDS[:1]).logits[0], expected)
        assert_same(model(IDS.repeat(3, 1)).logits[3], expected)
        for real in (slice(0, 45), slice(37, 82), slice(5, 50)):
            ids, mask = torch.full((2, 82), 9), torch.zeros(2, 82, dtype=torch.int64)
            ids[1, real], mask[1, real], mask[0] = IDS[0], 1, 1
            logits = model(ids, attention_mask=mask).logits
            assert_same(logits[1, real], expected)
            assert logits.isfinite().all()


@pytest.mark.parametrize("kind", ["own", "dynamic", "static"])
def test_any_split_of_the_cache(model, expected, kind):
    cache = {"own": model.new_cache(), "dynamic": DynamicCache(), "static": StaticCache(model.config, 64)}[kind]
    parts = [model(ids, past_key_values=cache).logits[0] for ids in IDS[:1].split([1, 30, 1, 1, 5, 7], 1)]
    assert_same(torch.cat(parts), expected)
    assert cache.get_seq_length() == 45


def test_a_cache_is_copied_and_cropped(model, expected):
    cache = model(IDS[:1, :40]).past_key_values
    other = copy.deepcopy(cache)
    other.crop(-10)
    model(IDS[1:2, :12], past_key_values=other)
    assert_same(model(IDS[:1, 40:], past_key_values=cache).logits[0], expected[40:])
    floats = model(IDS[:1], past_key_values=DynamicCache()).past_key_values
    torch.testing.assert_close(cache.layers[1].values, floats.layers[1].values, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 16}]
)
def test_generate_with_left_padding(model, options):
    mask = (torch.arange(45) >= torch.tensor([[0], [20], [44]])).long()
    batch = model.generate(IDS, attention_mask=mask, **GREEDY, **options)
    for row, first in enumerate((0, 20, 44)):
        alone = model(batch.sequences[row : row + 1, first:-1], logits_to_keep=6).logits[0]
        assert_same(torch.stack(batch.logits, 1)[row], alone)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_searches_that_rearrange_the_cache(model, options):
    ids = IDS[:1, :8].repeat(1, 3)
    ours, floats = (
        model.generate(ids, max_new_tokens=12, **options, **x)
        for x in ({}, {"past_key_values": DynamicCache(config=model.config)})
    )
    assert ours.tolist() == floats.tolist()


def test_generate_is_one_native_call_a_token(model):
    class Counting(Native):
        calls = 0

        def run(self, *arguments):
            self.calls += 1
            super().run(*arguments)

    with use_backend(native := Counting()):
        model.generate(IDS[:1], **GREEDY)
    assert native.calls == 2 + 5


def test_hooks_see_every_module(model, expected):
    model(IDS[:1])
    seen = []
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, inputs, y: seen.append(y.shape)):
        output = model(IDS[:1], output_hidden_states=True)
    assert seen == [(1, 45, 600)]
    assert_same(output.logits[0], expected)
    assert len(output.hidden_states) == 3
    assert_same(model.lm_head(output.hidden_states[2])[0], expected)
    assert_same(model(inputs_embeds=output.hidden_states[0]).logits[0], expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.model.layers[0].mlp, "up_proj", m.model.layers[1].mlp.up_proj),
        lambda m: setattr(m.model.layers[0].mlp, "up_proj", torch.nn.Linear(520, 600).requires_grad_(False)),
        lambda m: setattr(m.model.norm.weight, "data", m.model.norm.weight * 2),
        lambda m: setattr(m.model.norm, "forward", lambda x: x),
        lambda m: m.model.layers[0].mlp.up_proj.a.values.neg_(),
    ],
)
def test_a_changed_model_is_not_replayed_stale(model, change):
    before, twin = model(IDS).logits, copy.deepcopy(model)
    change(model)
    with use_backend(Reference()):
        expected = model(IDS).logits
    assert not torch.equal(expected, before)
    assert_same(model(IDS).logits, expected)
    assert_same(twin(IDS).logits, before)


def test_save_and_the_auto_class(model, expected, tmp_path):
    for _ in range(2):
        model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert get_hash(again) == get_hash(model)
    assert_same(again(IDS[:1]).logits[0], expected)


def test_stock_transformers_refuses_a_checkpoint(small):
    code = f"from transformers import AutoModelForCausalLM as A; A.from_pretrained({str(small.checkpoint)!r})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert "samebits" in result.stderr
    with pytest.raises(OSError, match="no file named"):
        LlamaForCausalLM.from_pretrained(small.checkpoint)


def test_casts_change_no_bit(small, model, expected):
    casts = [
        model.half,
        lambda: model.to(torch.bfloat16),
        lambda: AutoModelForCausalLM.from_pretrained(small.checkpoint, dtype=torch.float16),
    ]
    for cast in casts:
        with pytest.warns(UserWarning, match="stays in float32"):
            cast_model = cast()
        assert_same(cast_model(IDS[:1]).logits[0], expected)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_same(load(small.checkpoint)(IDS[:1]).logits[0], expected)


def test_pipeline(files):
    model, tokenizer = load(files.checkpoint), AutoTokenizer.from_pretrained(files.checkpoint)
    ids = model.generate(torch.tensor([[5, 6]]), max_new_tokens=5)[0].tolist()
    for source in ({"model": model, "tokenizer": tokenizer}, {"model": str(files.checkpoint)}):
        results = pipeline("text-generation", **source)("w5 w6", max_new_tokens=5, do_sample=False, return_tensors=True)
        assert results[0]["generated_token_ids"] == ids


def test_loss(model, expected):
    loss = torch.nn.functional.cross_entropy(expected[:-1], IDS[0, 1:])
    torch.testing.assert_close(model(IDS[:1], labels=IDS[:1]).loss, loss)


def test_compile(model, expected):
    compiled = torch.compile(model, fullgraph=True)
    assert_same(compiled(IDS[:1], use_cache=False).logits[0], expected)
    assert_same(compiled(IDS[:1]).logits[0], expected)
    eager = torch.stack(model.generate(IDS[:1], **GREEDY).logits)
    model.forward = torch.compile(model.forward, backend="aot_eager")
    for options in ({}, {"cache_implementation": "static"}):
        assert_same(torch.stack(model.generate(IDS[:1], **GREEDY, **options).logits), eager)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.tensor([[300]])}, "token id 300"),
        ({"input_ids": torch.tensor([[-1]])}, "token id -1"),
        ({"input_ids": IDS[:, :0]}, "none empty"),
        ({"input_ids": IDS.float()}, "int64"),
        ({"input_ids": IDS, "attention_mask": torch.ones(3, 1, 45, 45)}, "attention_mask"),
        ({"input_ids": IDS, "position_ids": IDS[:, 1:]}, "position_ids"),
        ({"input_ids": IDS, "output_attentions": True}, "output_attentions"),
    ],
)
def test_bad_calls(model, inputs, message):
    with pytest.raises(BadInput, match=message):
        model(**inputs)
