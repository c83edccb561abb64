"""Refuses an option that is given twice with different values, where argparse would drop the first."""

import argparse
from typing import Any


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, spelling: str | None = None) -> None:
        if vars(namespace).setdefault("_given", {}).setdefault(self.dest, value) != value:
            raise argparse.ArgumentError(self, "it is given twice, with different values; give one")
        setattr(namespace, self.dest, value)


def refuse_repeats(parser: argparse.ArgumentParser) -> None:
    """Of the options that are added after this."""
    parser.register("action", None, _StoreOnce)
