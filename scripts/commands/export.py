"""Write a checkpoint as standard ONNX, as a plain dense model, or as a and b files."""

import argparse
from pathlib import Path

from samebits.scripts.cli import OK, checkpoint_argument, option, overwrite_option, status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkpoint_argument(parser)
    option(parser, "output", required=True, metavar="DIR")
    option(parser, "format", choices=("onnx", "hf", "legacy"), default="onnx", help="default: onnx")
    option(parser, "dtype", choices=("float32", "float16", "bfloat16"), help="for --format hf (default: float32)")
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from samebits.convert import export_hf, export_legacy, export_onnx
    from samebits.convert.hf.streaming import stream_model
    from samebits.sparse_ops import BadInput

    if args.dtype and args.format != "hf":
        raise BadInput("--dtype goes with --format hf")
    with status() as say:
        say("exporting")
        model = stream_model(args.checkpoint)
        if args.format == "hf":
            dtype = getattr(torch, args.dtype or "float32")
            path = export_hf(model, args.output, args.overwrite, dtype, Path(args.checkpoint).expanduser())
        else:
            path = (export_onnx if args.format == "onnx" else export_legacy)(model, args.output, args.overwrite)
    print(f"wrote {path}")
    return OK
