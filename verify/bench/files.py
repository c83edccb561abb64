"""Timings as CSV, JSON or a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..report import tables
from .timing import OURS, Timing


def _rows(timings: Sequence[Timing]) -> list[dict[str, Any]]:
    return [asdict(timing) | {"gigabytes_per_second": timing.gigabytes_per_second} for timing in timings]


def write_json(path: Path, machine: dict[str, Any], timings: Sequence[Timing], memory: dict[str, Any] | None) -> None:
    content = {"machine": machine, "timings": _rows(timings), "memory": memory}
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_csv(path: Path, machine: dict[str, Any], timings: Sequence[Timing]) -> None:
    rows = [row | machine for row in _rows(timings)]
    tables.write_csv(path, [rows[0], *(row.values() for row in rows)])


def write_plot(path: Path, machine: dict[str, Any], timings: Sequence[Timing]) -> None:
    """A panel for each piece of work, with a bar for each runner's speed as a share of ours."""
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(timing.work for timing in timings))
    runners = list(dict.fromkeys(timing.runner for timing in timings))
    ours = {(timing.work, timing.tokens): timing.seconds for timing in timings if timing.runner == OURS}
    counts = [[tokens for name, tokens in ours if name == work] for work in works]
    figure = Figure(figsize=(max(8, 1.1 * len(ours)), 4.2), layout="constrained")
    panels = figure.subplots(1, len(works), sharey=True, squeeze=False, width_ratios=[len(x) + 0.5 for x in counts])[0]
    bars = {}
    for panel, work, tokens in zip(panels, works, counts, strict=True):
        rows = [timing for timing in timings if timing.work == work]
        present = list(dict.fromkeys(timing.runner for timing in rows))
        for row in rows:
            place = tokens.index(row.tokens) + 0.8 * ((present.index(row.runner) + 0.5) / len(present) - 0.5)
            height, colour = ours[work, row.tokens] / row.seconds, f"C{runners.index(row.runner)}"
            bars[row.runner] = panel.bar(place, height, 0.8 / len(present), color=colour)
        panel.set_xticks(range(len(tokens)), map(str, tokens))
        panel.set_title(work.replace(" ", "\n"), fontsize=9, parse_math=False)
        panel.set_xlabel("tokens")
    panels[0].set_ylabel("speed, with samebits as 1")
    figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"{machine['processor']}, {machine['isa']}, {machine['threads']} threads")
    figure.savefig(path, dpi=120)
