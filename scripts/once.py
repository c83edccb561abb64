"""Refuses options that would be ignored: the first of two inputs, or one that does not apply."""

import argparse
from typing import Any

from samebits.scripts.cli import INPUTS

# Someone who repeats one of these may well mean both. Of any other setting, the last counts, as scripts expect.
ONCE = (*INPUTS, "prompt", "system", "revision", "expect", "devices", "blocks")


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, spelling: str | None = None) -> None:
        if vars(namespace).setdefault("given", {}).setdefault(self.dest, value) != value and self.dest in ONCE:
            raise argparse.ArgumentError(self, "it is given twice, with different values; give one")
        setattr(namespace, self.dest, value)


def refuse_repeats(parser: argparse.ArgumentParser) -> None:
    """Of the options that are added after this."""
    parser.register("action", None, _Store)


def refuse_unused(args: argparse.Namespace, others: str, *names: str) -> None:
    from samebits.sparse_ops import BadInput

    if name := next((name for name in names if name in getattr(args, "given", {})), None):
        raise BadInput(f"--{name} does not go with {others}")
