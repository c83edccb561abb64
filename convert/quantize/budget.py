"""Shares a checkpoint's bytes between its layers."""

import heapq
import math
from collections.abc import Mapping
from itertools import pairwise, product

from ...sparse_ops import BadInput
from ...sparse_ops.byte_rule import RUN
from ...sparse_ops.formats.packed import padded
from ...sparse_ops.model.architecture import Architecture, Projection
from ..checkpoint.assemble import tensors_of
from ..summary import count_parameters

# By a code's bits, the squared error that rounding leaves in normally distributed weights of size 1.
ERRORS = {2: 0.104, 3: 0.025, 4: 0.0061, 5: 0.00153, 6: 0.00041, 8: 0.00006}
ENTRY = 100  # bytes: a tensor's entry in a safetensors header, besides its module's name, or a shard's own fields


def _layer_bytes(name: str, shape: Projection, bits: int) -> int:
    run_bytes, tensors = (RUN, 3) if bits == 8 else (8 * bits + 1, 4)
    return shape.m * (padded(shape.n) // RUN * run_bytes + 4) + 2 * shape.n + tensors * (len(name) + ENTRY)


def _routers(model: Architecture) -> dict[str, Projection]:
    return {name: x for name, x in model.projections().items() if name in model.routers}


def coded_layers(model: Architecture) -> dict[str, Projection]:
    return {name: x for name, x in model.layers().items() if name not in model.routers}


def _other_bytes(model: Architecture) -> int:
    """Norms and their epsilons, biases, routers, settings, and the shards' own headers."""
    vectors = {name: shape[0] for name, shape in model.tensor_shapes().items() if len(shape) == 1}
    entries = sum(4 * size + 4 + 2 * (len(name) + ENTRY) for name, size in vectors.items())
    entries += sum(2 * m * n + 4 * m + 2 * (len(name) + ENTRY) for name, (m, n, _) in _routers(model).items())
    entries += sum(x.nbytes + len(name) + ENTRY for name, x in tensors_of(model.settings().items()).items())
    return entries + (2 + count_parameters(model) // 2**27) * ENTRY


def spare_bytes(model: Architecture, bits: float) -> int:
    """What is left once every layer has the narrowest codes."""
    least = _other_bytes(model) + sum(_layer_bytes(name, x, min(ERRORS)) for name, x in coded_layers(model).items())
    if (spare := int(bits * count_parameters(model) / 8) - least) < 0:
        needed = math.ceil(800 * least / count_parameters(model)) / 100
        raise BadInput(
            f"this model is so small that its scales, norms and padding take it to {needed} bits at the least"
        )
    return spare


def share_bits(model: Architecture, sensitivities: Mapping[str, float], bits: float) -> dict[str, int]:
    """Each layer's bits. Its part of the loss is taken to be its sensitivity times `ERRORS`."""
    layers, wider = coded_layers(model), dict(pairwise(ERRORS))
    sizes = {
        name: {b: _layer_bytes(name, x, b) - _layer_bytes(name, x, min(ERRORS)) for b in ERRORS}
        for name, x in layers.items()
    }
    budget = spare_bytes(model, bits)

    def step(name: str, now: int) -> tuple[float, int, str]:
        cost = sizes[name][wider[now]] - sizes[name][now]
        return sensitivities[name] * (ERRORS[wider[now]] - ERRORS[now]) / max(cost, 1), cost, name

    def fill(fixed: dict[str, int]) -> dict[str, int]:
        """The step that gains the most for its bytes comes first."""
        chosen, spare = dict.fromkeys(layers, min(ERRORS)) | fixed, budget - sum(sizes[x][b] for x, b in fixed.items())
        steps = sorted(step(name, chosen[name]) for name in layers if name not in fixed)
        while steps:
            _, cost, name = heapq.heappop(steps)
            if cost <= spare:
                chosen[name], spare = wider[chosen[name]], spare - cost
                if chosen[name] in wider:
                    heapq.heappush(steps, step(name, chosen[name]))
        return chosen

    # The embedding and the head are too large a step for that, so each of their widths is tried.
    tries = (dict(zip(model.tables(), x, strict=True)) for x in product(reversed(ERRORS), repeat=len(model.tables())))
    plans = (fill(fixed) for fixed in tries if sum(sizes[x][b] for x, b in fixed.items()) <= budget)
    return min(plans, key=lambda plan: sum(sensitivities[name] * ERRORS[b] for name, b in plan.items()))
