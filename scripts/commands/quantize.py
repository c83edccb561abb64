"""Make a low-bit checkpoint of a given size from a dense model."""

import argparse
from functools import partial

from samebits.scripts.calibrated import calibration_options, run_calibrated
from samebits.scripts.cli import option
from samebits.scripts.commands.convert import base_model_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    base_model_option(parser)
    option(parser, "output", required=True, metavar="CKPT", help="the checkpoint folder to write")
    option(
        parser, "bits", type=float, default=4.5, metavar="B", help="for each parameter, from 2.5 to 8.1 (default: 4.5)"
    )
    calibration_options(parser)


def run(args: argparse.Namespace) -> int:
    from samebits.convert.quantize import Settings, quantize

    settings = Settings(args.bits, args.samples, args.context, args.seed)
    return run_calibrated(args, partial(quantize, args.base_model, args.output, settings))
