"""LSTM and GRU."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.general import operations as exact
from .table import OPERATORS, Operator, in_float32, operator

Direction = Literal["forward", "reverse", "bidirectional"]
State = list[Tensor]  # the hidden state comes first
Cell = Callable[[int, Tensor, State], State]  # of the direction's number, the projected input, and the state


def _activations(names: Sequence[str], defaults: Sequence[str], directions: int) -> list[list[Operator]]:
    """For each direction. None of those that are accepted takes an alpha or a beta."""
    if names and len(names) != len(defaults) * directions:
        raise BadInput(f"it names {len(names)} activations, but has {len(defaults) * directions}")
    chosen = [OPERATORS[name.capitalize()] for name in names or [*defaults] * directions]
    return [chosen[first : first + len(defaults)] for first in range(0, len(chosen), len(defaults))]


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return exact.add(exact.matmul(x, weight.T), bias)


def _biases(w: Tensor, b: Tensor | None) -> Tensor:
    """[directions, 2, gates]: the input's, and the state's."""
    return w.new_zeros(len(w), 2, w.shape[1]) if b is None else b.unflatten(1, (2, -1))


def _unroll(
    cell: Cell,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor,
    lengths: Tensor | None,
    starts: list[Tensor | None],
    direction: Direction,
    layout: int,
) -> tuple[Tensor, ...]:
    """Every step's hidden state, and then each part of the last state."""
    x = x.transpose(0, layout)
    zeros = x.new_zeros(len(w), x.shape[1], r.shape[2])
    runs = []
    for side in range(len(w)):
        state = [(zeros if start is None else start.transpose(0, layout))[side] for start in starts]
        steps, seen = list(enumerate(_linear(x, w[side], biases[side, 0]).unbind())), {}
        for time, projected in reversed(steps) if side or direction == "reverse" else steps:
            live = x.new_tensor(True, dtype=torch.bool) if lengths is None else (time < lengths)[:, None]
            state = [torch.where(live, new, old) for new, old in zip(cell(side, projected, state), state, strict=True)]
            seen[time] = torch.where(live, state[0], 0.0)
        every = torch.stack([seen[time] for time in range(len(x))]) if seen else zeros[:0]
        runs.append([every, *state])
    every, *last = (torch.stack(parts) for parts in zip(*runs, strict=True))
    return every.permute(2, 1, 0, 3) if layout else every.transpose(0, 1), *(part.transpose(0, layout) for part in last)


@operator("LSTM")
@in_float32
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    biases, functions = _biases(w, b), _activations(activations, ("Sigmoid", "Tanh", "Tanh"), len(w))

    def cell(side: int, projected: Tensor, state: State) -> State:
        f, g, h = functions[side]

        def gate(value: Tensor, index: int, seen: Tensor) -> Tensor:
            return f(value if peepholes is None else value + exact.multiply(peepholes[side].chunk(3)[index], seen))

        enter, leave, keep, new = (projected + _linear(state[0], r[side], biases[side, 1])).chunk(4, 1)
        held = gate(keep, 2, state[1]) * state[1] + gate(enter, 0, state[1]) * g(new)
        return [gate(leave, 1, held) * h(held), held]

    return _unroll(cell, x, w, r, biases, lengths, [hidden, memory], direction, layout)


@operator("GRU")
@in_float32
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    biases, gates = _biases(w, b), 2 * r.shape[2]
    functions = _activations(activations, ("Sigmoid", "Tanh"), len(w))

    def cell(side: int, projected: Tensor, state: State) -> State:
        (old,), (f, g), weight, bias = state, functions[side], r[side], biases[side, 1]
        keep, reset = f(projected[:, :gates] + _linear(old, weight[:gates], bias[:gates])).chunk(2, 1)
        recalled = _linear(old if linear_before_reset else reset * old, weight[gates:], bias[gates:])
        new = g(projected[:, gates:] + (reset * recalled if linear_before_reset else recalled))
        return [(1 - keep) * new + keep * old]

    return _unroll(cell, x, w, r, biases, lengths, [hidden], direction, layout)
