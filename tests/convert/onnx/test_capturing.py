import pytest
import torch
from helpers import assert_same, relative_error
from torch import nn
from transformers import AutoModelForCausalLM, GptOssConfig

from samebits.convert import make_reproducible
from samebits.sparse_ops import BadInput, seeded, stable_randn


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
    found, expected = ours(extra=extra, ids=ids), stock(ids, extra, 2.0)
    assert relative_error(found["logits"].detach(), expected["logits"].detach()) < 1e-6
    assert found["rest"][1] == 7
    assert_same(ours(ids[2:], {"shift": extra["shift"][2:]}, 2.0)["logits"], found["logits"][2:])
    assert {"head.bias", "norm.weight"} < ours.initializers.keys()
    assert sorted(x.numel() for x in ours.parameters()) == [9, 54]  # the tied weight once, and no frozen one
    assert all(mine.data_ptr() != theirs.data_ptr() for mine in ours.parameters() for theirs in stock.parameters())
    with pytest.raises(BadInput, match=r"scale is 3\.0, but the module was made with 2\.0"):
        ours(ids, extra, 3.0)
    with pytest.raises(BadInput, match="do not fit the module's forward"):
        ours(ids)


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
