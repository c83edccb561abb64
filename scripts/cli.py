"""What all commands share: option spellings, plain-text output and exit statuses."""

import argparse
import errno
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from samebits.scripts.startup import start_quickly

OK, DIFFERENT, BAD_INPUT, CRASHED, INTERRUPTED = 0, 1, 2, 3, 130
# The arguments, of any command, that name what it reads.
CHECKPOINTS = ("checkpoint", "subject", "path", "also", "draft")
INPUTS: tuple[str, ...] = (
    *CHECKPOINTS,
    "base_model",
    "tensors_path",
    "adapter",
    "calibration",
    "text",
    "onnx",
    "inputs",
    "replay",
)
INPUTS += ("messages", "prompts", "schema")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means that hashes differ."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def console(stderr: bool = False) -> Console:
    """Names and prompts are never read as markup, and a file or pipe gets whole lines."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 240
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def option(parser: Any, name: str, **settings: Any) -> None:
    """Adds `--base_model` and `--base-model`."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **settings)


def overwrite_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "overwrite", action="store_true", help="replace an existing output")


def revision_option(parser: Any) -> None:
    option(parser, "revision", help="the hub model's branch, tag or commit; any hub name also takes NAME@REVISION")


def checkpoint_argument(parser: argparse.ArgumentParser, metavar: str = "CKPT") -> None:
    parser.add_argument("checkpoint", metavar=metavar, help="a path, or a hub name")
    revision_option(parser)


def device_option(parser: Any) -> None:
    option(parser, "device", default="cpu", help="cpu (the default), cuda or cuda:N")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def with_suffix(*suffixes: str) -> Callable[[str], Path]:
    def parse(text: str) -> Path:
        if Path(text).suffix not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        return Path(text)

    return parse


def staged_outputs(stack: ExitStack, overwrite: bool, *targets: Path | None) -> list[Path | None]:
    """Paths to write, which become the targets when the stack closes. A target in the way is an error at once."""
    from samebits.convert.staging import staged_file

    return [target and stack.enter_context(staged_file(target, overwrite)) for target in targets]


def print_table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """A header that starts with `>` aligns its column to the right."""
    columns = (
        Column(x.lstrip(">"), justify="right" if x.startswith(">") else "left", overflow="fold") for x in headers
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console().print(table)


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Yields a function that says, on a terminal, what is being waited for."""
    screen = console(stderr=True)
    screen.quiet = os.environ.get("RANK", "0") != "0"
    with screen.status("starting") as spinner:
        yield lambda text: spinner.update(Text(text))


def _fail(code: int, message: str) -> int:
    with suppress(OSError):  # standard error may be on the disk that is full
        print(message, file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return code


def _inputs(args: argparse.Namespace) -> Iterator[Any]:
    for name in INPUTS:
        given = getattr(args, name, None)
        yield from given if isinstance(given, list) else [given]


def _fetch(args: argparse.Namespace) -> None:
    """Turns each checkpoint's hub name into its folder in the cache. `args.names` keeps what was given."""
    from samebits.convert.checkpoint.opening import find_checkpoint
    from samebits.convert.hub import is_hub_name, split_file
    from samebits.sparse_ops import BadInput

    if getattr(args, "revision", None) is not None:
        first = next(name for name in (*CHECKPOINTS, "base_model") if getattr(args, name, None) is not None)
        if (
            "@" in (given := getattr(args, first))
            or os.path.exists(given)
            or not is_hub_name(split_file(f"{given}@{args.revision}")[0])
        ):
            raise BadInput(f"--revision goes with a hub name that has none, not with {given}")
        setattr(args, first, f"{given}@{args.revision}")

    def found(name: str) -> str:
        return str(find_checkpoint(name)) if is_hub_name(name) else name

    args.names = {name: given for name in CHECKPOINTS if (given := getattr(args, name, None)) is not None}
    for name, given in args.names.items():
        setattr(args, name, list(map(found, given)) if isinstance(given, list) else found(given))


def _check_instruction_set() -> None:
    if "SAMEBITS_ISA" in os.environ:
        from samebits.sparse_ops import Native

        Native()


def run_command(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    try:
        if getattr(args, "starts_quickly", False):
            start_quickly()
        from transformers.utils import logging

        from samebits.convert.staging import reading
        from samebits.sparse_ops import BadInput
        from samebits.sparse_ops.errors import naming_full_disks

        warnings.filterwarnings("ignore", "Sparse")
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        try:
            with naming_full_disks():
                _check_instruction_set()
                _fetch(args)
                with reading(*_inputs(args)):
                    code = run(args)
            sys.stdout.flush()
            return code
        except (BadInput, OSError) as error:
            return _fail(BAD_INPUT, f"error: {error}")
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:  # Python's own status would be 1, which means that hashes differ
        return _fail(CRASHED, traceback.format_exc().rstrip())
