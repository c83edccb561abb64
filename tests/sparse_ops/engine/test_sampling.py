import math
from collections import Counter
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.convert import SamplerProcessor, load
from samebits.sparse_ops import BadInput, Sampler, arithmetic, seeded
from samebits.sparse_ops.engine.sampling import likeliest, log_probabilities
from samebits.verify import Engine, Request

CHANCES = torch.tensor([0.1, 0.4, 0.0, 0.2, 0.3])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, CHANCES.tolist()),
        ({"temperature": 0.5}, (CHANCES**2 / 0.3).tolist()),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
    ],
)
def test_frequencies(settings, expected):
    counts = Counter(Sampler(**settings)(CHANCES.log(), step) for step in range(2000))
    assert [counts[token] / 2000 for token in range(5)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token, chance in enumerate(expected) if chance}


def test_only_the_seed_decides():
    def draw(seed):
        return [Sampler(temperature=1, seed=seed)(CHANCES.log(), step) for step in range(30)]

    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize("settings", [{"temperature": -1}, {"temperature": torch.nan}, {"top_k": -1}, {"top_p": 0}])
def test_bad_settings(settings):
    with pytest.raises(BadInput, match=next(iter(settings))):
        Sampler(**settings)


def by_the_manual(logits, sampler, step, tokens):
    """docs/arithmetic.md, a token at a time."""
    x, single = logits.clone(), lambda value: torch.tensor(value, dtype=torch.float32)
    for token, bias in sampler.logit_bias.items():
        x[token] += single(bias)
    for token in set(tokens):
        factor = single(sampler.repetition_penalty)
        x[token] = x[token] * factor if x[token] < 0 else x[token] / factor
    for token, count in Counter(tokens[len(tokens) - step :]).items():
        x[token] -= count * single(sampler.frequency_penalty) + single(sampler.presence_penalty)
    if not sampler.temperature:
        return x.tolist().index(max(x.tolist()))
    weights = (arithmetic.exp((x - x.max()) / single(sampler.temperature)) * 2**30).round().long().tolist()
    kept = [token for token, weight in enumerate(weights) if weight]
    if sampler.top_k or sampler.top_p < 1:
        kept = sorted(kept, key=lambda token: -weights[token])[: sampler.top_k or None]
    enough = math.ceil(sampler.top_p * sum(weights[token] for token in kept))
    while sum(weights[token] for token in kept[:-1]) >= enough:
        kept.pop()
    kept = [token for token in kept if weights[token] >= sampler.min_p * 2**30]
    draw = int(seeded.random_bits(1, sampler.seed, step)[0]) * sum(weights[token] for token in kept) >> 64
    return next(token for token, total in zip(kept, accumulate(weights[x] for x in kept), strict=True) if total > draw)


SAMPLERS = st.builds(
    Sampler,
    temperature=st.sampled_from([0, 0.3, 1, 1.7]),
    top_k=st.sampled_from([0, 1, 7, 500]),
    top_p=st.sampled_from([1.0, 0.9, 0.2]),
    seed=st.integers(),
    min_p=st.sampled_from([0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 1.3, 0.7]),
    presence_penalty=st.sampled_from([0, 1.1]),
    frequency_penalty=st.sampled_from([0, 0.7, -0.3]),
    logit_bias=st.dictionaries(st.integers(0, 59), st.floats(-100, 20), max_size=3),
)


@settings(max_examples=300)
@given(SAMPLERS, st.lists(st.integers(0, 59), min_size=9, max_size=40), st.integers(0, 9), st.sampled_from([2, 8, 40]))
def test_every_setting_does_what_the_manual_says(sampler, tokens, step, spread):
    logits = (seeded.uniform((60,), sampler.seed) * spread * 2).round() / 2  # with ties
    before = logits.clone()
    assert sampler(logits, step, tokens) == by_the_manual(logits, sampler, step, tokens)
    assert torch.equal(logits, before)


def test_log_probabilities():
    logits = seeded.uniform((5000,), 0) * 15
    assert (torch.from_numpy(log_probabilities(logits)) - logits.double().log_softmax(0)).abs().max() < 1e-5
    assert likeliest(torch.tensor([1.0, 3, 2, 3, 2]).numpy(), 3) == [1, 3, 2]


def test_in_transformers_generate(talker):
    sampler, model = Sampler(temperature=0.9, seed=4, repetition_penalty=1.5, frequency_penalty=1), load(talker.model)
    ids, mask = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]]), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 12, "logits_processor": [SamplerProcessor(sampler, ids, mask)]}
    expected = [Engine(talker.model).generate(Request(x, None, 12, sampler)).tokens for x in ([5, 6], [7, 8, 9, 10])]
    assert [model.generate(ids, do_sample=x, **options)[:, 4:].tolist() for x in (False, True)] == [expected] * 2
    with pytest.raises(BadInput, match="beams"):
        model.generate(ids, num_beams=2, **options)
    with pytest.raises(BadInput, match="other prompts"):
        model.generate(ids + 1, **options)
