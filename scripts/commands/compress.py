"""Make the factors of a dense Llama, and a checkpoint from them."""

import argparse
import re
from functools import partial

from samebits.scripts.calibrated import calibration_options, run_calibrated
from samebits.scripts.cli import option
from samebits.scripts.commands.convert import base_model_option, bits_option


def block_list(text: str) -> tuple[int, ...]:
    if text.isdecimal() and int(text):
        return tuple(range(min(int(text), 10**4)))
    if text.isdecimal() or not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))+", text):
        raise argparse.ArgumentTypeError(f"'{text}' is neither a count, such as 3, nor a list, such as 0-0 or 2,5-7")
    spans = [[int(end) for end in part.split("-")] for part in text.strip(",").split(",")]
    return tuple(sorted({index for span in spans for index in range(min(span), max(span) + 1)}))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    base_model_option(parser)
    option(parser, "output", required=True, metavar="CKPT", help="the checkpoint folder to write")
    option(parser, "sparsity", type=float, default=0.5, help="1 − both factors' non-zeros over m·n (default: 0.5)")
    bits_option(parser)
    option(parser, "blocks", type=block_list, help="3 for the first three, or a list such as 2,5-7 (default: all)")
    option(parser, "published", action="store_true", help="use the paper's method without our additions")
    option(parser, "save_legacy", metavar="DIR", help="also write the factors as a and b files")
    calibration_options(parser)


def run(args: argparse.Namespace) -> int:
    from samebits.convert.compress import Settings, compress

    settings = Settings(args.sparsity, args.blocks, args.samples, args.context, args.seed, args.published)
    fit = partial(compress, args.base_model, args.output, settings, bits=args.bits, save_legacy=args.save_legacy)
    return run_calibrated(args, fit, args.save_legacy)
