"""Summarise a checkpoint, a folder of factors or an ONNX file."""

# Not inspect.py: run from this folder, a script would import that in place of Python's own.

import argparse
from pathlib import Path

from samebits.scripts.cli import OK, option, overwrite_option, positive, with_suffix
from samebits.scripts.convert import print_layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path)
    option(
        parser, "plot", type=with_suffix(".png", ".svg", ".pdf"), metavar="FILE", help="a layer's pattern, or the graph"
    )
    option(parser, "layer", metavar="NAME", help="to plot, such as 0/mlp.up_proj (default: the first sparse one)")
    option(parser, "nodes", type=positive, default=60, metavar="N", help="of the graph to plot (default: the first 60)")
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    from onnx import ModelProto

    from samebits.convert.staging import staged_file
    from samebits.verify.report import plots
    from samebits.verify.summary import inspect_path

    contents = inspect_path(args.path)
    for name, fact in contents.facts.items():
        print(f"{name}: {fact}")
    if contents.layers:
        print_layers(contents.layers)
    if args.plot:
        if isinstance(contents.source, ModelProto):
            figure = plots.graph(contents.source, args.nodes)
        else:
            figure = plots.patterns(*contents.patterns(args.layer))
        with staged_file(args.plot, args.overwrite) as path:
            figure.savefig(path, dpi=110)
        print(f"wrote {args.plot}")
    return OK
