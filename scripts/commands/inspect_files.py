"""Summarise a checkpoint, a folder of factors or an ONNX file."""

# Not inspect.py: run from this folder, a script would import that in place of Python's own.

import argparse
from pathlib import Path

from samebits.scripts.cli import OK, option, overwrite_option, positive, revision_option, with_suffix
from samebits.scripts.summary import layers_option, print_layers, print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="or a checkpoint's hub name")
    revision_option(parser)
    option(
        parser, "plot", type=with_suffix(".png", ".svg", ".pdf"), metavar="FILE", help="a layer's pattern, or the graph"
    )
    option(parser, "layer", metavar="NAME", help="to plot, such as 0/mlp.up_proj (default: the first sparse one)")
    option(parser, "nodes", type=positive, metavar="N", help="of the graph to plot (default: the first 60)")
    layers_option(parser)
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    from onnx import ModelProto

    from samebits.convert.staging import check_file, staged_file
    from samebits.sparse_ops import BadInput
    from samebits.verify.report import plots
    from samebits.verify.report.summary import inspect_path

    if args.plot:
        check_file(args.plot, args.overwrite)
    elif args.layer or args.nodes:
        raise BadInput("--layer and --nodes go with --plot")
    contents = inspect_path(Path(args.path))
    is_graph = isinstance(contents.source, ModelProto)
    if args.layer or args.layers if is_graph else args.nodes:
        raise BadInput("--layer and --layers go with a checkpoint or factors, and --nodes with an ONNX file")
    for name, fact in contents.facts.items():
        print(f"{name}: {fact}")
    if contents.summary:
        print_summary(contents.summary, args.layers)
    elif contents.layers:
        print_layers(contents.layers, args.layers)
    if args.plot:
        if isinstance(contents.source, ModelProto):
            figure = plots.graph(contents.source, args.nodes or 60)
        else:
            figure = plots.patterns(*contents.patterns(args.layer))
        with staged_file(args.plot, args.overwrite) as path:
            figure.savefig(path, dpi=110)
        print(f"wrote {args.plot}")
    return OK
