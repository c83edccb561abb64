"""A benchmark's rows as CSV, JSON or a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..report import tables
from .comparison import Entry
from .timing import OURS, Timing


def timing_rows(timings: Sequence[Timing]) -> list[dict[str, Any]]:
    return [asdict(timing) | {"gigabytes_per_second": timing.gigabytes_per_second} for timing in timings]


def write_rows(path: Path, machine: dict[str, Any], key: str, rows: list[dict[str, Any]], **others: Any) -> None:
    """By the path's suffix. Only JSON has `key` and `others`."""
    if path.suffix == ".csv":
        tables.write_csv(path, [rows[0] | machine, *((row | machine).values() for row in rows)])
    else:
        path.write_text(json.dumps({"machine": machine, key: rows} | others, indent=1) + "\n", encoding="utf-8")


def plot_closeness(path: Path, title: str, entries: Sequence[Entry]) -> None:
    """KL against size, with each point's speed of decoding."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for runner in dict.fromkeys(x.runner for x in entries):
        own = sorted((x for x in entries if x.runner == runner), key=lambda x: x.bytes)
        axes.plot([x.bytes / 1e6 for x in own], [x.mean_kl for x in own], "o-" if runner == OURS else "s", label=runner)
        for x in own:
            label = f"{f'{x.bits:.2f} bits' if runner == OURS else x.file}, {x.decode_tokens_per_second:.0f} tokens/s"
            axes.annotate(label, (x.bytes / 1e6, x.mean_kl), (6, 3), textcoords="offset points", fontsize=8)
    least, most = axes.get_xlim()
    axes.set(xlabel="MB", ylabel="KL from stock float32", yscale="log", xlim=(least, most + (most - least) / 4))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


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
