"""Check every back end present against pinned hashes. Needs no network and no model."""

import argparse
from itertools import groupby

from samebits.scripts.cli import DIFFERENT, OK, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    from samebits.verify.selftest import run_selftest

    checks = list(run_selftest())
    cases = [list(group) for _, group in groupby(checks, lambda check: check.case)]
    rows = ([x[0].case, x[0].expected[:16], f"{sum(check.ok for check in x)} of {len(x)}"] for x in cases)
    print_table(["case", "pinned hash", ">runs that match"], rows)
    print("\nran:", "; ".join(dict.fromkeys(check.runner for check in checks)))
    failed = [check for check in checks if not check.ok]
    for check in failed:
        print(f"FAILED: {check.case}: {check.runner} gave {check.hash}")
    if not failed:
        print(f"OK: all {len(checks)} checks match")
    return DIFFERENT if failed else OK
