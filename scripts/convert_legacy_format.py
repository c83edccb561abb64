#!/usr/bin/env python3
"""`samebits convert`, under the command line of the published double-sparse converter."""

import argparse
import sys
from collections.abc import Sequence

from samebits.scripts.cli import option, run_command
from samebits.scripts.commands import convert
from samebits.scripts.once import refuse_repeats


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    refuse_repeats(parser)
    convert.add_arguments(parser)
    option(parser, "sparse_strategy", choices=("csr",), default="csr", help="there is only one")
    args = parser.parse_args(argv)
    if args.tensors_path is None:
        parser.error("the following arguments are required: --tensors_path")
    return run_command(convert.run, args)


if __name__ == "__main__":
    sys.exit(main())
