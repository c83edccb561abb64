"""Refuses an input or an expectation that is given twice, where argparse would drop the first."""

import argparse
from typing import Any

from samebits.scripts.cli import INPUTS

# Someone who repeats one of these may well mean both. Of any other setting, the last counts, as scripts expect.
ONCE = (*INPUTS, "prompt", "expect", "devices", "blocks")


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, spelling: str | None = None) -> None:
        if self.dest in ONCE and vars(namespace).setdefault("_given", {}).setdefault(self.dest, value) != value:
            raise argparse.ArgumentError(self, "it is given twice, with different values; give one")
        setattr(namespace, self.dest, value)


def refuse_repeats(parser: argparse.ArgumentParser) -> None:
    """Of the options that are added after this."""
    parser.register("action", None, _Store)
