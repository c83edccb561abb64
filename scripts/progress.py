"""Progress on standard error: a bar on a terminal, and a line for each tenth in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from samebits.scripts.cli import console


@contextmanager
def phases(silent: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes a phase's name and how much of it is done, from 0 to 1."""
    errors = console(stderr=True)
    starts: dict[str, tuple[float, float]] = {}
    logged: set[tuple[str, int]] = set()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    with Progress(*columns, console=errors, transient=True, disable=silent or not errors.is_terminal) as bar:
        task = bar.add_task("starting", total=None, left="")

        def report(phase: str, done: float) -> None:
            began, done_then = starts.setdefault(phase, (time.monotonic(), done))
            left = ""
            if done_then < done < 1:
                left = f"{timedelta(seconds=round((time.monotonic() - began) * (1 - done) / (done - done_then)))} left"
            bar.update(task, description=phase, total=1, completed=done, left=left)
            if not (silent or errors.is_terminal or (phase, int(done * 10)) in logged):
                logged.add((phase, int(done * 10)))
                errors.print(f"{phase}: {done:.0%}{left and ', '}{left}")

        yield report


@contextmanager
def layer_progress(silent: bool = False) -> Iterator[tuple[Callable[[str, float], None], Callable[[Any, int], None]]]:
    """Yields callbacks for phases and for converted layers."""
    done = count(1)
    with phases(silent) as report:
        yield report, lambda _, total: report("converting", next(done) / total)
