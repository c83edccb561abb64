"""A reproducible copy is used as its module was: by its config, `generate`, names and pickles."""

import pickle
from typing import NamedTuple

import pytest
import torch
from families import stock_model
from helpers import assert_same, in_runtime, relative_error
from torch import nn
from transformers import BatchEncoding, BertConfig, BertModel, DynamicCache

from samebits.convert import from_onnx, make_reproducible, save_onnx
from samebits.sparse_ops import BadInput, Reference, seeded, use_backend
from samebits.verify import get_hash

IDS = seeded.integers((2, 6), 61, 0) + 3
MASK = (torch.arange(6) >= torch.tensor([[1], [3]])).long()
GREEDY = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(scope="module")
def stock():
    """Its window is shorter than the text."""
    return stock_model("mistral", num_hidden_layers=1)


@pytest.fixture(scope="module")
def ours(stock):
    return make_reproducible(stock, (), {"input_ids": IDS, "attention_mask": MASK}, dynamic=False)


def test_generate_with_a_cache(stock, ours):
    before = get_hash(ours)
    found, expected = (x.generate(IDS, attention_mask=MASK, **GREEDY) for x in (ours, stock))
    assert torch.equal(found.sequences, expected.sequences)
    logits = torch.stack(found.logits)
    assert relative_error(logits, torch.stack(expected.logits)) < 1e-5
    assert found.past_key_values.get_seq_length() == 17
    assert (get_hash(ours), len(ours.drivers.graphs)) == (before, 2)

    more = [torch.cat([torch.full((2, 4), value), x], 1).repeat(2, 1)[:3] for x, value in ((IDS, 9), (MASK, 0))]
    with use_backend(Reference()):
        padded = ours.generate(more[0], attention_mask=more[1], **GREEDY)
    assert_same(torch.stack(padded.logits)[:, :2], logits)
    assert len(ours.drivers.graphs) == 2


def test_beams_and_no_cache(stock, ours):
    beams = GREEDY | {"attention_mask": MASK, "num_beams": 3, "output_scores": True}
    found, expected = (x.generate(IDS, **beams) for x in (ours, stock))
    assert torch.equal(found.sequences, expected.sequences)
    assert not torch.equal(found.scores[0], found.logits[0].log_softmax(-1))
    cached, uncached = (ours.generate(IDS, attention_mask=MASK, use_cache=x, **GREEDY).logits for x in (True, False))
    assert_same(torch.stack(cached), torch.stack(uncached))


def test_the_cache_of_a_16_bit_model_changes_no_bit():
    ours = make_reproducible(stock_model("qwen3", num_hidden_layers=1).bfloat16(), IDS, dynamic=False)
    cached, uncached = (ours.generate(IDS, use_cache=x, **GREEDY).logits for x in (True, False))
    assert_same(torch.stack(cached), torch.stack(uncached))


def test_a_pickle_has_its_graphs_and_its_own_weights(stock, ours):
    expected = torch.stack(ours.generate(IDS, attention_mask=MASK, **GREEDY).logits)
    other = pickle.loads(pickle.dumps(ours))
    assert (get_hash(other), other.config.to_dict()) == (get_hash(ours), stock.config.to_dict())
    assert other.config is not stock.config
    assert_same(other(IDS, MASK).logits, ours(IDS, MASK, return_dict=True).logits)
    other.initializers["lm_head.weight"].mul_(2)
    other.generation_config.max_new_tokens = 1
    found = other.generate(IDS, attention_mask=MASK, return_dict_in_generate=True, output_logits=True)
    assert_same(torch.stack(found.logits), expected[:1] * 2)
    assert len(other.drivers.graphs) == len(ours.drivers.graphs)


def test_what_generate_refuses(stock, ours):
    with pytest.raises(BadInput, match="plain DynamicCache"):
        ours.generate(IDS, attention_mask=MASK, max_new_tokens=2, cache_implementation="static")
    cache = DynamicCache(config=stock.config)
    stock(long := IDS.repeat(1, 3), past_key_values=cache)
    with pytest.raises(BadInput, match="dropped tokens"):
        ours.generate(torch.cat([long, IDS], 1), past_key_values=cache, max_new_tokens=2)
    with pytest.raises(BadInput, match="training mode"):
        ours.train().generate(IDS)
    assert ours.eval().can_generate()


def test_padding_changes_no_bit(tmp_path):
    torch.manual_seed(0)
    config = BertConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=48)
    bert = make_reproducible(BertModel(config).eval(), (), BatchEncoding({"input_ids": IDS, "attention_mask": MASK}))
    assert not hasattr(bert, "generate")
    alone = bert(IDS[:1], torch.ones_like(IDS[:1]))
    ids = torch.cat([IDS, seeded.integers((2, 30), 64, 1)], 1)
    batched = bert(ids, mask := (torch.arange(36) < torch.tensor([[6], [36]])).long())
    assert_same(batched.last_hidden_state[:1, :6], alone.last_hidden_state)
    assert_same(batched.pooler_output[:1], alone.pooler_output)

    saved = from_onnx(path := save_onnx(bert, tmp_path / "bert.onnx"))
    assert saved.output_names == bert.output_names == ["last_hidden_state", "pooler_output"]
    assert relative_error(in_runtime(path, {"input_ids": ids, "attention_mask": mask})[1], batched.pooler_output) < 1e-5


def test_the_module_is_left_as_it_was():
    class Notes(nn.Module):
        def forward(self, x):
            self.seen = [x * 2]
            return self.seen[0]

    make_reproducible(module := Notes(), torch.ones(2, 3), dynamic=False)
    assert not hasattr(module, "seen")


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Gives(nn.Module):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, x):
        return self.result(x)


@pytest.mark.parametrize(
    ("result", "names"),
    [
        (lambda x: x + 1, ["output"]),
        (lambda x: (x + 1, None, [x]), ["output.0", "output.2.0"]),
        (lambda x: {"add": (y := x + 1), "x": y, "pair": Pair(y * 2, x)}, ["add", "x_out", "pair.low", "pair.high"]),
    ],
)
def test_outputs_have_the_results_names(tmp_path, result, names):
    ours = make_reproducible(Gives(result), (x := torch.ones(2, 3),), dynamic=False)
    assert ours.output_names == names
    assert get_hash(ours(x)) == get_hash(result(x))
    assert get_hash(in_runtime(save_onnx(ours, tmp_path / "saved.onnx"), {"x": x})) == get_hash(ours.run({"x": x}))
