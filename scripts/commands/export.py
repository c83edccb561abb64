"""Write a checkpoint as standard ONNX, as a plain dense model, or as a and b files."""

import argparse
from pathlib import Path

from samebits.scripts.cli import OK, checkpoint_argument, option, overwrite_option, status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkpoint_argument(parser)
    option(parser, "output", required=True, metavar="DIR")
    option(parser, "format", choices=("onnx", "hf", "legacy"), default="onnx", help="default: onnx")
    option(parser, "dtype", choices=("float32", "float16", "bfloat16"), help="for --format hf (default: float32)")
    option(parser, "last_logits", action="store_true", help="for ONNX: give only the last token's logits")
    option(parser, "unpacked", action="store_true", help="for ONNX: a larger file, which opens in less time and memory")
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    import torch

    from samebits.convert import export_hf, export_legacy, export_onnx
    from samebits.convert.hf.streaming import stream_model
    from samebits.sparse_ops import BadInput

    if args.dtype and args.format != "hf":
        raise BadInput("--dtype goes with --format hf")
    if (args.last_logits or args.unpacked) and args.format != "onnx":
        raise BadInput("--last_logits and --unpacked go with --format onnx")
    with status() as say:
        say("exporting")
        model = stream_model(args.checkpoint)
        if args.format == "hf":
            dtype = getattr(torch, args.dtype or "float32")
            path = export_hf(model, args.output, args.overwrite, dtype, Path(args.checkpoint).expanduser())
        elif args.format == "onnx":
            path = export_onnx(model, args.output, args.overwrite, last_logits=args.last_logits, unpacked=args.unpacked)
        else:
            path = export_legacy(model, args.output, args.overwrite)
    print(f"wrote {path}")
    return OK
