"""Make a checkpoint from a model: plain, quantised, pruned, with an adapter or with double-sparse factors."""

import argparse

from samebits.scripts.cli import OK, option, overwrite_option, positive, revision_option
from samebits.scripts.progress import layer_progress
from samebits.scripts.summary import layers_option, print_summary


def base_model_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "base_model", required=True, metavar="MODEL", help="a hub name, a folder or a GGUF file")
    revision_option(parser)
    what = "the context for which longrope's factors are fixed, as in Phi-3 (default: the short one)"
    option(parser, "max_context", type=positive, metavar="N", help=what)


def bits_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "bits", type=int, choices=(16, 8), default=16, help="of each weight that is wider (default: 16)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    base_model_option(parser)
    option(parser, "adapter", metavar="DIR", help="a LoRA adapter to merge: a hub name or a folder")
    option(parser, "tensors_path", metavar="DIR", help="double-sparse factors, in the place of the model's layers")
    option(parser, "output", metavar="CKPT", help="the checkpoint folder to write")
    bits_option(parser)
    option(parser, "tensor_type", choices=("legacy", "compressed"), help="the factors' layout (default: detected)")
    option(parser, "save_per_layer", metavar="DIR", help="write a torch.save file for each sparse layer")
    option(parser, "torch_pt_path", metavar="FILE", help="write the whole model as one torch.save file")
    layers_option(parser)
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    from samebits.convert import convert

    with layer_progress() as (_, progress):
        summary = convert(
            args.base_model,
            args.tensors_path,
            args.output,
            adapter=args.adapter,
            bits=args.bits,
            max_context=args.max_context,
            tensor_type=args.tensor_type,
            save_per_layer=args.save_per_layer,
            torch_pt_path=args.torch_pt_path,
            overwrite=args.overwrite,
            progress=progress,
        )
    print_summary(summary, args.layers)
    print("wrote", ", ".join(filter(None, (args.output, args.save_per_layer, args.torch_pt_path))))
    return OK
