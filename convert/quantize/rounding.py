"""Rounds transformed weights a column at a time, passing each error on to the columns that are still to come."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...sparse_ops import arithmetic
from ...sparse_ops.byte_rule import LARGEST, RUN
from ...sparse_ops.formats.bit_planes import pack_codes
from ...sparse_ops.formats.low_bit import levels
from ...sparse_ops.formats.packed import Tensors

REACH = {2: 2.4, 3: 3.0, 4: 3.5, 5: 3.7, 6: 3.6}  # of a row's widest table, in root mean squares of its largest run
CANDIDATES = 4  # tables that are tried with feedback, of those that fit a run best without it
LIMIT, BINS = 160, 1280  # a weight is looked up by the quarter step in which it lies


class Search(NamedTuple):
    costs: Tensor  # [BINS, tables]: the squared error
    nearest: Tensor  # [tables · BINS]: the level
    codes: Tensor  # likewise


@cache
def _search(bits: int, device: torch.device) -> Search:
    table, middles = levels(bits)[:, : 2**bits].float(), (torch.arange(BINS) + 0.5) * (2 * LIMIT / BINS) - LIMIT
    errors, codes = (table[:, None] - middles[:, None]).square().min(2)
    parts = errors.T.contiguous(), table.gather(1, codes).flatten(), codes.flatten().to(torch.uint8)
    return Search(*(x.to(device) for x in parts))


def _bins(x: Tensor) -> Tensor:
    return x.mul(BINS / 2 / LIMIT).add_(BINS / 2).clamp_(0, BINS - 1).int()


def _coded_run(wanted: Tensor, passed: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensors]:
    """`wanted` is [RUN, rows], and `passed[k, j]` the share of column j's error that column k takes on."""
    search, rows = _search(bits, wanted.device), wanted.shape[1]
    shares = importance.expand(rows, RUN).contiguous()
    costs = embedding_bag(_bins(wanted).T.contiguous(), search.costs, mode="sum", per_sample_weights=shares)
    tables = costs.topk(CANDIDATES, largest=False, sorted=False).indices.T.flatten()
    starts, errors = tables.int() * BINS, wanted.repeat(1, CANDIDATES)
    places = torch.empty_like(errors, dtype=torch.int32)
    for k in reversed(range(RUN)):
        torch.add(_bins(passed[k, k:] @ errors[k:]), starts, out=places[k])
        errors[k] -= search.nearest.index_select(0, places[k])
    totals = (importance @ (passed @ errors).square_()).view(CANDIDATES, rows)
    best = totals.min(0).indices * rows + torch.arange(rows, device=wanted.device)
    places = places.T[best]
    stored = {"values": pack_codes(search.codes[places], bits), "tables": tables[best].to(torch.uint8)}
    return search.nearest[places].T, stored


def _plain_run(wanted: Tensor, passed: Tensor) -> tuple[Tensor, Tensors]:
    errors, rounded = wanted.clone(), torch.empty_like(wanted)
    for k in reversed(range(RUN)):
        errors[k] -= torch.clamp((passed[k, k:] @ errors[k:]).round_(), -LARGEST, LARGEST, out=rounded[k])
    return rounded, {"values": rounded.T.to(torch.int8)}


def round_rows(weights: Tensor, factor: Tensor, bits: int) -> Tensors:
    """Makes ‖(weights − rounded) @ factor‖ small. `factor` is lower triangular, so the last run goes first.

    `values` and `tables` come as [rows, runs, ...].
    """
    runs = weights.unflatten(1, (-1, RUN))
    reach = weights.abs().amax(1) if bits == 8 else runs.square().mean(2).amax(1).sqrt() * REACH[bits]
    scales = (reach / LARGEST).clamp(min=arithmetic.TINY)
    errors, parts = (weights / scales[:, None]).T.contiguous(), []
    for first in reversed(range(0, len(factor), RUN)):
        run, later = slice(first, first + RUN), slice(first + RUN, None)
        own, diagonal = factor[run, run].T, factor[run, run].diagonal()
        taken = torch.linalg.solve_triangular(own, factor[later, run].T @ errors[later], upper=True)
        wanted, passed, importance = errors[run] + taken, own / diagonal[:, None], (diagonal / diagonal.max()).square()
        rounded, stored = _plain_run(wanted, passed) if bits == 8 else _coded_run(wanted, passed, importance, bits)
        errors[run] -= rounded
        parts.append(stored)
    return {name: torch.stack([x[name] for x in reversed(parts)], 1) for name in parts[0]} | {
        "scales": scales * (reach > 0)
    }
