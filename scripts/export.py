"""Write a checkpoint as standard ONNX."""

import argparse

from samebits.scripts.cli import OK, option, overwrite_option, status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT")
    option(parser, "output", required=True, metavar="DIR", help="gets model.onnx and model.onnx.data")
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    from samebits.convert import export_onnx
    from samebits.convert.hf import load_model

    with status() as say:
        say("exporting")
        path = export_onnx(load_model(args.checkpoint), args.output, args.overwrite)
    print(f"wrote {path}")
    return OK
