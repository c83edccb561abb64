"""LSTM and GRU, with their default activations."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops.general import functions
from ....sparse_ops.general import operations as exact
from .table import in_float32, operator

Direction = Literal["forward", "reverse", "bidirectional"]
State = list[Tensor]  # the hidden state comes first
Cell = Callable[[int, Tensor, State], State]  # of the direction's number, the projected input, and the state


def _sigmoid(x: Tensor) -> Tensor:
    return exact.apply(x, functions.sigmoid)


def _tanh(x: Tensor) -> Tensor:
    return exact.apply(x, functions.tanh)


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
        runs.append([torch.stack([seen[time] for time in range(len(x))]), *state])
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
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    biases = _biases(w, b)

    def cell(side: int, projected: Tensor, state: State) -> State:
        def gate(value: Tensor, index: int, seen: Tensor) -> Tensor:
            return _sigmoid(
                value if peepholes is None else value + exact.multiply(peepholes[side].chunk(3)[index], seen)
            )

        enter, leave, keep, new = (projected + _linear(state[0], r[side], biases[side, 1])).chunk(4, 1)
        held = gate(keep, 2, state[1]) * state[1] + gate(enter, 0, state[1]) * _tanh(new)
        return [gate(leave, 1, held) * _tanh(held), held]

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
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    biases, gates = _biases(w, b), 2 * r.shape[2]

    def cell(side: int, projected: Tensor, state: State) -> State:
        (old,), weight, bias = state, r[side], biases[side, 1]
        keep, reset = _sigmoid(projected[:, :gates] + _linear(old, weight[:gates], bias[:gates])).chunk(2, 1)
        recalled = _linear(old if linear_before_reset else reset * old, weight[gates:], bias[gates:])
        new = _tanh(projected[:, gates:] + (reset * recalled if linear_before_reset else recalled))
        return [(1 - keep) * new + keep * old]

    return _unroll(cell, x, w, r, biases, lengths, [hidden], direction, layout)
