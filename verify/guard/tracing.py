"""Records what each module gives during a run, and finds the first at which two runs part."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from .compare import Difference, first_difference, snapshot

Trace = dict[str, Any]  # by module name, in the order in which they finish; a second call is `name#2`


@contextmanager
def tracing(
    model: nn.Module, keep: Callable[[Any], Any] = snapshot, names: Collection[str] | None = None
) -> Iterator[Trace]:
    """Holds `keep(output)` for each call of a submodule, or of those in `names`."""
    trace: Trace = {}
    calls: Counter[str] = Counter()

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls[name] += 1
        trace[name if calls[name] == 1 else f"{name}#{calls[name]}"] = keep(output)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and (names is None or name in names):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        yield trace


def first_divergence(
    expected: Trace, actual: Trace, rtol: float | None = None, atol: float | None = None
) -> tuple[str, Difference] | None:
    """Among the modules that both traces have."""
    for name, output in actual.items():
        if name in expected and (difference := first_difference(expected[name], output, rtol, atol)):
            return name, difference
    return None
