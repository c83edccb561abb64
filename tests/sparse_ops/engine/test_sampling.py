from collections import Counter

import pytest
import torch

from samebits.sparse_ops import BadInput, Sampler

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
