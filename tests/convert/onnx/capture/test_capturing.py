import numpy as np
import pytest
import torch
from helpers import assert_same, relative_error
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GptOssConfig

from samebits.convert import make_reproducible
from samebits.sparse_ops import BadInput, seeded, stable_randn
from samebits.verify import get_hash


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(9, 6), nn.Linear(6, 9), nn.LayerNorm(6).requires_grad_(False)
        self.head.weight = self.embed.weight

    def forward(self, ids, extra, scale=1.0):
        first, second = (self.embed(ids) + extra["shift"]).chunk(2, -1)
        return {"logits": self.head(self.norm(torch.cat([second, first], -1))) * scale, "rest": [first.sum(1), 7]}


def inputs(batch, length):
    return seeded.integers((batch, length), 9, 0), {"shift": stable_randn((batch, length, 6), 0)}


def test_it_is_called_like_the_module():
    stock = Mixed().eval()
    ours = make_reproducible(stock, inputs(1, 4), {"scale": 2.0}, learnable_parameters=True)
    ids, extra = inputs(3, 5)
    found, expected = ours(extra=extra, scale=2.0, ids=ids), stock(ids, extra, 2.0)
    assert relative_error(found["logits"].detach(), expected["logits"].detach()) < 1e-6
    assert found["rest"][1] == 7
    assert_same(ours(ids[2:], {"shift": extra["shift"][2:]}, 2.0)["logits"], found["logits"][2:])
    assert {"head.bias", "norm.weight"} < ours.initializers.keys()
    assert sorted(x.numel() for x in ours.parameters()) == [9, 54]  # the tied weight once, and no frozen one
    assert all(mine.data_ptr() != theirs.data_ptr() for mine in ours.parameters() for theirs in stock.parameters())
    for arguments, message in [
        ((ids, extra, 3.0), r"scale is 3\.0, but the module was made with 2\.0"),
        ((ids, extra), r"scale is 1\.0, but the module was made with 2\.0"),
        ((ids,), "do not fit the module's forward"),
    ]:
        with pytest.raises(BadInput, match=message):
            ours(*arguments)


def test_a_transformers_model_as_it_comes():
    """It has a cache, and experts that no export can follow."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 9}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    stock, ids = AutoModelForCausalLM.from_config(GptOssConfig(**sizes, **heads)).eval(), inputs(2, 7)[0]
    before = stock.config._experts_implementation
    ours = make_reproducible(stock, ids, dynamic=False)
    assert relative_error(ours(ids).logits, stock(ids).logits.detach()) < 1e-6
    assert (stock.config.use_cache, stock.config._experts_implementation) == (True, before)
    assert sum("gather" in node.attributes for node in ours.graph) == 2


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Options(nn.Module):
    def forward(self, parts, bias=None, flag=1, zero=0.0, table=None, size=(2, 3)):
        x = torch.cat(list(parts.values()))
        return (x if bias is None else x + bias) * (2 if flag is True else 3) * float(table[0])


def test_all_but_the_tensors_is_fixed():
    x, table, stock = stable_randn(3, 0), np.array([2.0, 5.0]), Options().eval()
    example = {"parts": {"a": x, "b": x}, "bias": x[:1], "table": table}
    ours, usual = make_reproducible(stock, (), example, dynamic=False), example | {"parts": {"a": x, "b": -x}}
    assert_same(ours(**usual | {"flag": 1, "size": (2, 3), "table": table.copy()}), stock(**usual))
    for change, message in [
        ({"flag": True}, "flag is True, but the module was made with 1;"),
        ({"zero": -0.0}, r"zero is -0\.0"),
        ({"bias": None}, "bias is None, but the module was made with a tensor"),
        ({"flag": x}, "flag is a tensor"),
        ({"bias": x[:1].double()}, "float64"),
        ({"size": (2,)}, "size.1 is missing"),
        ({"parts": {"a": x, "b": x, "c": None}}, "parts.c is None, but the module was made without it"),
        ({"parts": {"b": x, "a": -x}}, "nested or ordered otherwise"),
    ]:
        with pytest.raises(BadInput, match=message):
            ours(**usual | change)
    table[0] = 7
    with pytest.raises(BadInput, match="table is array"):
        ours(**usual)


def test_an_arrangement_that_the_module_ignores_may_change():
    x, stock = stable_randn(3, 0), Calling(lambda x: x["a"][0] - x["b"]).eval()
    ours = make_reproducible(stock, ({"a": [x], "b": x},), dynamic=False)
    assert_same(ours({"b": x, "a": (-x,)}), -2 * x)
    with pytest.raises(BadInput, match="nested or ordered otherwise"):
        ours({"a": {0: x}, "b": x})


trains_batch_norms = pytest.mark.skipif(torch.__version__ < "2.13", reason="its export is wrong there, and is refused")


@pytest.mark.parametrize(
    ("layer", "training", "may_switch"),
    [
        (nn.Dropout(), False, False),
        (nn.Dropout(), True, True),
        pytest.param(nn.BatchNorm1d(4), True, False, marks=trains_batch_norms),
        (nn.Tanh(), False, True),
    ],
)
@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
def test_the_mode_changes_only_where_the_graph_follows(layer, training, may_switch):
    x, before, random = stable_randn((5, 4), 0), get_hash(layer.train(training)), torch.get_rng_state()
    ours = make_reproducible(layer, x, dynamic=False)
    assert (get_hash(layer), layer.training, ours(x).shape) == (before, training, x.shape)
    assert torch.equal(torch.get_rng_state(), random)
    ours.train(not training)
    if may_switch:
        assert relative_error(ours(x), layer.train(not training)(x)) < 1e-6
    else:
        with pytest.raises(BadInput, match=rf"call \.train\({training}\)"):
            ours(x)


@trains_batch_norms
def test_a_batch_norm_in_training_mode_takes_the_batchs_statistics():
    stock, x = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4, affine=False)), stable_randn((5, 4), 0) + 3
    with pytest.warns(UserWarning, match="training mode"):
        ours = make_reproducible(stock, x)
    assert relative_error(ours(x[:3]), stock(x[:3]).detach()) < 1e-6


class Pooling(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x, 2, divisor_override=3)


def test_an_argument_that_the_exporter_drops_is_right_or_refused():
    x = stable_randn((1, 2, 4, 4), 0)
    try:
        error = relative_error(make_reproducible(Pooling().eval(), torch.zeros_like(x), dynamic=False)(x), Pooling()(x))
    except BadInput as refusal:
        error = 0 if "far from its result" in str(refusal) else 1
    assert error < 1e-6


class Padding(nn.Module):
    def forward(self, x):
        return nn.functional.pad(x, (0, -(-x.shape[1] // 4) * 4 - x.shape[1]))


def test_a_negative_size_is_floored():
    ours = make_reproducible(Padding().eval(), torch.ones(3, 8))
    assert [ours(torch.ones(3, length)).shape[1] for length in (6, 9, 12)] == [8, 12, 12]


class Attending(nn.Module):
    def forward(self, x, mask):
        return nn.functional.scaled_dot_product_attention(x, x, x, mask)


def test_a_query_that_sees_no_key():
    x, mask = stable_randn((1, 1, 2, 4), 0), torch.tensor([[False, False], [True, True]])
    ours = make_reproducible(Attending().eval(), (x, mask | True), dynamic=False)
    assert relative_error(ours(x, mask), Attending()(x, mask)) < 1e-6


def test_an_encoder_with_padding():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = stable_randn((2, 5, 8), 0), {"src_key_padding_mask": torch.arange(5) > torch.tensor([[4], [2]])}
    ours = make_reproducible(stock, x, padding, dynamic=False)
    assert relative_error(ours(x, **padding), stock(x, **padding).detach()) < 1e-5


def test_one_token_with_a_mask():
    stock = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)).eval()
    long, short = (dict.fromkeys(("input_ids", "attention_mask"), torch.ones(2, x, dtype=torch.int64)) for x in (5, 1))
    assert relative_error(make_reproducible(stock, (), long)(**short).logits, stock(**short).logits.detach()) < 1e-5


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def test_state_is_refused():
    with pytest.raises(BadInput, match="another result each time"):
        make_reproducible(stock := Counting().eval(), torch.ones(2))
    assert stock.calls == 0


class Namesakes(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.mul = nn.Parameter(stable_randn(3, 1)), nn.Parameter(stable_randn(3, 2))

    def forward(self, shift):
        return shift * self.shift + self.mul


def test_parameters_named_like_an_input_or_a_node():
    x, stock = stable_randn(3, 0), Namesakes().eval()
    ours = make_reproducible(stock, x, dynamic=False, learnable_parameters=True)
    assert_same(ours(x).detach(), stock(x).detach())
    assert len(list(ours.parameters())) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: torch.rand_like(x) + x.det(),
            "Calling: samebits cannot make these reproducible: Det, RandomUniform",
        ),
        (lambda x: x if x.sum() > 0 else -x, "torch cannot export this Calling"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(BadInput, match=message):
        make_reproducible(Calling(function).eval(), torch.ones(2, 2), dynamic=False)
