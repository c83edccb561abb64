"""What the `compress` and `quantize` commands share."""

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from samebits.scripts.cli import OK, option, overwrite_option, positive
from samebits.scripts.progress import layer_progress
from samebits.scripts.summary import layers_option, print_summary

if TYPE_CHECKING:
    from samebits.convert.summary import Summary


def calibration_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Fitting uses ordinary floating point, and differs between machines. The promise starts after it."
    option(parser, "calibration", metavar="FILE", help="text, .jsonl or .json (default: the model writes it)")
    option(parser, "samples", type=positive, default=32, metavar="N", help="of calibration text (default: 32)")
    option(parser, "context", type=positive, default=512, metavar="N", help="tokens in a sample (default: 512)")
    option(parser, "seed", type=int, default=0, help="of the text that the model writes (default: 0)")
    option(parser, "device", help="cpu or cuda (default: cuda if there is one)")
    layers_option(parser)
    overwrite_option(parser)


def run_calibrated(args: argparse.Namespace, fit: Callable[..., "Summary"], *other_outputs: str | None) -> int:
    first = os.environ.get("RANK", "0") == "0"
    with layer_progress(silent=not first) as (phases, progress):
        summary = fit(
            calibration_file=args.calibration,
            device=args.device,
            max_context=args.max_context,
            overwrite=args.overwrite,
            phases=phases,
            progress=progress,
        )
    if first:
        print_summary(summary, args.layers)
        if summary.quality is None:
            print("KL was not measured: the calibration text has no whole sample that was not fitted to")
        print("wrote", ", ".join(filter(None, (args.output, *other_outputs))))
    return OK
