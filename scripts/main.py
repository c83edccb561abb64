"""Quantised and sparse language models that give the same bytes on every kernel and runtime."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from samebits.scripts.cli import run_command
from samebits.scripts.commands import (
    bench,
    chat,
    compress,
    convert,
    demo,
    eval,
    export,
    finetune,
    generate,
    inspect_files,
    quantize,
    selftest,
    serve,
    verify,
)
from samebits.scripts.once import refuse_repeats

COMMANDS: tuple[Any, ...] = (quantize, compress, convert, export, verify, generate, chat, serve, eval, finetune, bench)
COMMANDS += (inspect_files, selftest, demo)


def make_parser() -> argparse.ArgumentParser:
    epilog = "Exit status: 0 success, 1 hashes differ, 2 bad input, 3 a fault in samebits."
    parser = argparse.ArgumentParser(prog="samebits", description=__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"samebits {version('samebits')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        own = commands.add_parser(
            command.__name__.rpartition(".")[2].partition("_")[0], help=command.__doc__, description=command.__doc__
        )
        refuse_repeats(own)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    return run_command(args.run, args)


if __name__ == "__main__":
    sys.exit(main())
