"""Time layers and whole models beside torch, transformers and llama.cpp."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from samebits.scripts.cli import (
    OK,
    device_option,
    option,
    overwrite_option,
    positive,
    print_table,
    revision_option,
    staged_outputs,
    status,
    with_suffix,
)
from samebits.scripts.commands.bench import general, real
from samebits.scripts.once import refuse_unused

if TYPE_CHECKING:
    from samebits.convert import SamebitsForCausalLM
    from samebits.verify.bench.timing import Timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = "smollm2-135m, llama-3.2-1b, llama-2-7b or qwen3-30b-a3b"
    parser.add_argument("subject", metavar="CKPT|SHAPE", help=f"a checkpoint, a --save_per_layer folder, {shapes}")
    revision_option(parser)
    option(parser, "only", choices=("layers", "model", "onnx"), help="default: layers and model")
    option(parser, "sparsity", type=float, default=0.5, help="of a named shape; 0 for no factors (default: 0.5)")
    option(parser, "bits", type=int, choices=(16, 8, 6, 5, 4, 3, 2), default=16, help="of a named shape (default: 16)")
    option(parser, "tokens", type=positive, nargs="+", default=[1, 4, 16, 256], help="for layers (default: 1 4 16 256)")
    option(parser, "prompt_tokens", type=positive, default=256, metavar="N", help="for the model (default: 256)")
    option(parser, "peers", nargs="*", choices=("transformers", "llama.cpp"), help="for the model (default: installed)")
    option(parser, "contexts", type=positive, nargs="+", metavar="N", help="also measure memory at these lengths")
    option(parser, "rounds", type=positive, default=5, metavar="N", help="to take the median of (default: 5)")
    device_option(parser)
    option(parser, "threads", type=positive, metavar="N", help="default: torch's")
    option(parser, "output", type=with_suffix(".csv", ".json"), metavar="FILE", help="write the rows: .csv or .json")
    option(parser, "plot", type=with_suffix(".png", ".svg", ".pdf"), metavar="FILE", help="draw them")
    overwrite_option(parser)
    real.add_arguments(parser)
    general.add_arguments(parser)


def _row(x: "Timing") -> list[str]:
    speedup = f"{x.speedup:.2f}× {x.against}" if x.speedup else ""
    rates = [f"{x.seconds * 1e3:.4f}", f"{x.tokens / x.seconds:,.1f}", f"{x.gigabytes_per_second:.1f}"]
    return [x.work, str(x.tokens), x.runner, *rates, speedup]


def _memory(model: "SamebitsForCausalLM", contexts: list[int]) -> dict[str, Any]:
    from samebits.verify.bench import memory

    stored, held = memory.size_ratios(model)
    print(f"the blocks' linear layers take {stored:.3f}× the bytes of float16 on disk, and {held:.3f}× in memory")
    costs = [memory.context_cost(model, tokens) for tokens in contexts]
    rows = (
        [str(x.tokens), f"{x.cache_bytes / 1e6:.1f}", f"{x.peak_bytes / 1e6:.1f}", f"{x.seconds:.2f}"] for x in costs
    )
    print_table([">context", ">cache MB", ">peak MB", ">prefill seconds"], rows)
    return {"disk_ratio": stored, "memory_ratio": held, "contexts": [asdict(cost) for cost in costs]}


def run(args: argparse.Namespace) -> int:
    if args.base_model is not None:
        return real.run(args)
    refuse_unused(args, "a run without --base_model", *real.OPTIONS)
    if general.is_general(args.subject):
        return general.run(args)
    import torch

    from samebits.convert.synthetic import SHAPES
    from samebits.sparse_ops import BadInput
    from samebits.sparse_ops.devices import find_device
    from samebits.verify.bench import files, models, products, runtime, suite
    from samebits.verify.bench.memory import check_measurable
    from samebits.verify.inputs import check_tokens

    torch.set_num_threads(args.threads or torch.get_num_threads())
    if (device := find_device(args.device)).type == "cuda":
        if args.only == "onnx":
            raise BadInput("ONNX Runtime is timed on the cpu only")
        torch.cuda.set_device(device)
    refuse_unused(
        args, "this subject", "models", "batch", "length", *["sparsity", "bits"] * (args.subject not in SHAPES)
    )
    unused = {"layers": ["prompt_tokens", "peers"], "model": ["tokens"], "onnx": ["tokens", "peers"], None: []}
    refuse_unused(args, f"--only {args.only}", *unused[args.only])
    if args.bits < 8:
        refuse_unused(args, "low-bit codes, which are dense", "sparsity")
        args.sparsity = 0.0
    check_tokens(max(*args.tokens, args.prompt_tokens, *args.contexts or ()), "a number of tokens")
    if args.contexts:
        check_measurable(device)
    subject, peers = suite.Subject(args.subject, args.sparsity, args.bits), suite.choose_peers(args.peers, device)
    with ExitStack() as stack:
        output, plot = staged_outputs(stack, args.overwrite, args.output, args.plot)
        with status() as say:
            machine, model, timings = suite.machine(device), None, []
            if args.only in ("model", "onnx") or args.contexts or (args.only is None and subject.is_whole_model):
                model = subject.model(peers).to(device)
            if args.only in (None, "layers"):
                for timing in products.time_layers(subject.layers(), args.tokens, args.rounds, device):
                    say(f"timed {timing.work} with {timing.tokens} tokens")
                    timings.append(timing)
            if model is not None and args.only == "onnx":
                say("exporting, and timing ONNX Runtime")
                timings += runtime.time_runtime(model, args.prompt_tokens, args.rounds)
            elif model is not None and args.only != "layers":
                say("timing the whole model")
                timings += models.time_model(model, args.prompt_tokens, args.rounds, peers)
        print(suite.describe(machine))
        print_table(["work", ">tokens", "runner", ">ms", ">tokens/s", ">GB/s", "speed-up"], map(_row, timings))
        timed_model = model is not None and args.only in (None, "model")
        if timed_model and args.peers is None and device.type == "cpu" and "llama.cpp" not in peers:
            print("llama.cpp was not timed: it needs llama-cpp-python")
        memory = _memory(model, args.contexts) if model is not None and args.contexts else None
        if output:
            files.write_rows(output, machine, "timings", files.timing_rows(timings), memory=memory)
        if plot:
            files.write_plot(plot, machine, timings)
    return OK
