"""Whatever a model returns, `Verify` compares all of it or refuses it."""

import array
import decimal
import itertools
import threading
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache, MistralConfig
from transformers.modeling_outputs import BaseModelOutput

from samebits.verify import VerificationError, Verify, get_hash

X = torch.ones(2, 3)


class Wrapped(nn.Module):
    """Gives its input, which never changes, beside `wrap` of a value that can."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.gain = wrap, 2.0

    def forward(self, x):
        return x, self.wrap(x * self.gain)


@dataclass(slots=True)
class Slotted:
    y: object


@dataclass
class Fielded:
    size: int = 0


def with_attribute(holder, y, name="extra"):
    setattr(holder, name, y)
    return holder


def subclass(base, *arguments):
    return type("Sub", (base,), {})(*arguments)


def cycle(y):
    ring = [y]
    ring.append(ring)
    return ring


def cache(y):
    return DynamicCache([(y[None, None], y[None, None])])


def recurrent_cache(y):
    made = cache(X)
    made.layers[0].recurrent_states = {0: y}
    return made


def number(y):
    return y[0, 0].item()


WRAPS = {
    "deque": lambda y: deque([y]),
    "set": lambda y: {y, X + 7, "a"},
    "frozenset": lambda y: frozenset([number(y), "a"]),
    "items": lambda y: {"y": y}.items(),
    "generator": lambda y: (row for row in y),
    "map": lambda y: map(torch.neg, y),
    "bytearray": lambda y: bytearray(y.numpy().tobytes()),
    "memoryview": lambda y: y.numpy().data,
    "array": lambda y: array.array("f", [number(y)]),
    "range": lambda y: range(int(number(y))),
    "slice": lambda y: slice(y),
    "complex": lambda y: complex(0, number(y)),
    "decimal": lambda y: decimal.Decimal(number(y)),
    "fraction": lambda y: Fraction(number(y)),
    "dtype": lambda y: torch.int8 if number(y) == 2 else torch.int16,
    "class": lambda y: int if number(y) == 2 else str,
    "slots": Slotted,
    "namespace": lambda y: SimpleNamespace(y=y),
    "partial": lambda y: partial(torch.add, y),
    "method": lambda y: y.sum,
    "exception": ValueError,
    "distribution": lambda y: torch.distributions.Normal(y, 1),
    "named tuple": namedtuple("One", "y"),
    "proxy": lambda y: MappingProxyType({"y": y}),
    "user dict": lambda y: UserDict(y=y),
    "default dict": lambda y: defaultdict(list, y=y),
    "cycle": cycle,
    "key": lambda y: {y: 0},
    "keys 1 and '1'": lambda y: {1: y, "1": X},
    "dotted key": lambda y: {"a.b": y, "a": {"b": X}},
    "key and attribute": lambda y: with_attribute(subclass(dict, {"extra": y}), X),
    "list attribute": lambda y: with_attribute(subclass(list), y, "_private"),
    "float attribute": lambda y: with_attribute(subclass(float, 1), y),
    "float subclass": lambda y: subclass(float, number(y)),
    "dataclass attribute": lambda y: with_attribute(Fielded(), y),
    "output attribute": lambda y: with_attribute(BaseModelOutput(X), y),
    "tensor attribute": lambda y: with_attribute(X.clone(), y),
    "reversed array": lambda y: y.numpy().astype(">f4")[::-1],
    "object array": lambda y: np.array([None, number(y)]),
    "text array": lambda y: y.numpy().astype(str),
    "long double": lambda y: y.numpy().astype(np.longdouble),
    "mask": lambda y: np.ma.array(X.numpy(), mask=y.numpy() > 2),
    "conjugate": lambda y: (y * 1j).conj(),
    "nested tensor": lambda y: torch.nested.nested_tensor([y, y[:1]], layout=torch.jagged),
    "recurrent cache": recurrent_cache,
    "cross-attention cache": lambda y: EncoderDecoderCache(cache(X), cache(y)),
    "empty list": lambda y: [[]] * int(number(y)),
    "container type": lambda y: [X] if number(y) == 2 else (X,),
    "array for tensor": lambda y: X if number(y) == 2 else X.numpy(),
    "order": lambda y: OrderedDict.fromkeys("ab" if number(y) == 2 else "ba"),
}


@pytest.mark.parametrize("name", WRAPS)
def test_it_passes_unchanged_and_fails_changed(name):
    model = Wrapped(WRAPS[name])
    with Verify(model, X):
        pass
    with pytest.raises(VerificationError, match=r"the output differs: \[1\]"), Verify(model, X):
        model.gain = 3.0


@pytest.mark.parametrize(
    "wrap", [lambda y: lambda: y, lambda y: threading.Lock(), lambda y: y.to("meta"), itertools.repeat]
)
def test_what_cannot_be_seen_is_refused(wrap):
    with pytest.raises(VerificationError, match=r"output\[1\] is a .*cannot be compared"), Verify(Wrapped(wrap), X):
        pass


def test_an_inner_module_may_give_anything():
    class Outer(Wrapped):
        def forward(self, x):
            rows, late = self.wrap(x)[1]
            return sum(rows) + late()

    model = Outer(Wrapped(lambda y: (iter(y), lambda: y)))
    with pytest.raises(VerificationError, match=r"is 9\.0, not 6\.0"), Verify(model, X):
        model.wrap.gain = 3.0


@pytest.mark.parametrize("make", [float, complex, np.float32, np.float64, np.longdouble, decimal.Decimal])
@pytest.mark.parametrize("atol", [None, 1.0])
def test_no_kind_of_nan_passes(make, atol):
    with pytest.raises(VerificationError, match=r"(?i)nan"), Verify(Wrapped(lambda y: make("nan")), X, atol=atol):
        pass


def test_nan_gradients_do_not_pass():
    model = Wrapped(lambda y: (y * 0).sqrt())
    with pytest.raises(VerificationError, match=r"gradient .* NaN"), Verify(model, X, backward=True):
        pass


@pytest.mark.parametrize("result", [[], {"y": ()}, X[:0]])
def test_an_empty_result_does_not_pass(result):
    with pytest.raises(VerificationError, match="nothing to compare"), Verify(nn.Identity(), (result,)):
        pass


def test_a_body_that_would_run_after_the_check():
    def generator():
        yield

    async def coroutine():
        pass

    for function in (generator, coroutine):
        with pytest.raises(TypeError, match="before its body has run"):
            Verify(nn.Identity(), X)(function)


@pytest.mark.parametrize("name", [name for name in WRAPS if name != "tensor attribute"])
def test_a_hash_covers_it_or_is_refused(name):
    try:
        same = get_hash(WRAPS[name](X * 2)) == get_hash(WRAPS[name](X * 3))
    except (TypeError, ValueError, RuntimeError):  # a cycle gives a RecursionError
        same = False
    assert same == (name in ("container type", "array for tensor", "order"))  # as docs/formats.md defines the hashes


def test_a_plain_cache_hashes_as_its_keys_and_values():
    assert get_hash(cache(X)) == get_hash([(X[None, None], X[None, None])])


def test_a_state_dict_hashes_as_its_module():
    module = nn.Linear(1, 1)
    assert get_hash(module.state_dict()) == get_hash(module)


def slid(tokens, window):
    cache = DynamicCache(config=MistralConfig(num_hidden_layers=1, sliding_window=window))
    cache.update(torch.ones(1, 1, tokens, 2), torch.ones(1, 1, tokens, 2), 0)
    return cache


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (slid(4, 3), slid(9, 3)),
        (slid(2, 8), slid(2, 16)),
        (namedtuple("Out", "mean spread")(1, 2), namedtuple("Out", "spread mean")(1, 2)),
    ],
)
def test_what_gives_the_tensors_their_meaning_is_compared(before, after):
    (model := nn.Module()).forward = lambda: before
    with pytest.raises(VerificationError), Verify(model, ()):
        model.forward = lambda: after
