"""Continue a prompt. One seed gives one text on any machine."""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from samebits.scripts.cli import OK, device_option, option, overwrite_option, positive, staged_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT")
    option(parser, "prompt", required=True, metavar="TEXT")
    option(parser, "chat", action="store_true", help="send the prompt as a user's turn, through the chat template")
    option(parser, "max_new_tokens", type=positive, default=128, metavar="N", help="default: 128")
    option(parser, "temperature", type=float, help="0 is greedy (default: 0, or 1 with --seed, --top_k or --top_p)")
    option(parser, "top_k", type=int, metavar="K", help="sample from the K likeliest tokens")
    option(parser, "top_p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    option(parser, "seed", type=int, help="default: 0")
    device_option(parser)
    option(parser, "receipt", type=Path, metavar="FILE", help="write a receipt, for `verify --replay`")
    overwrite_option(parser)


def run(args: argparse.Namespace) -> int:
    import torch
    from transformers import TextStreamer

    from samebits.convert.checkpoint.config import check_context
    from samebits.convert.hf import load_model
    from samebits.convert.hf.generation import generate
    from samebits.convert.hub import load_tokenizer
    from samebits.convert.text.prompts import read_prompt
    from samebits.sparse_ops import Sampler
    from samebits.sparse_ops.errors import about
    from samebits.sparse_ops.parallel.ranks import join_ranks
    from samebits.verify.inputs import check_tokens
    from samebits.verify.receipts.kinds import generation_receipt

    given = {
        name: value for name in ("temperature", "top_k", "top_p", "seed") if (value := getattr(args, name)) is not None
    }
    check_tokens(args.max_new_tokens, "--max_new_tokens")
    ranks = join_ranks()
    sampler = ranks.from_first(lambda: replace(Sampler(temperature=1.0), **given) if given else Sampler())
    model, tokenizer = load_model(args.checkpoint, args.device, tensor_parallel=True), load_tokenizer(args.checkpoint)
    prompt = ranks.from_first(lambda: read_prompt(tokenizer, args.prompt, args.chat))
    with about(f"a prompt of {len(prompt.ids)} tokens and --max_new_tokens {args.max_new_tokens}"):
        check_context(model.config, len(prompt.ids) + args.max_new_tokens - 1)  # the last token is never fed back
    ids = torch.tensor([prompt.ids])
    streamer = TextStreamer(tokenizer, skip_prompt=args.chat, skip_special_tokens=True) if ranks.rank == 0 else None
    with ExitStack() as stack:
        (path,) = ranks.from_first(lambda: staged_outputs(stack, args.overwrite, args.receipt))
        result = generate(model, ids, args.max_new_tokens, sampler, streamer, hashing=bool(path))
        receipt = path and generation_receipt(model, tokenizer, prompt, sampler, args.max_new_tokens, result)
        if ranks.rank:
            return OK
        if path and receipt:
            receipt.write(path)
    rate = f", then a median of {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    print(
        f"{len(result.tokens)} tokens; first token in {result.first_token_seconds * 1e3:.0f} ms{rate}", file=sys.stderr
    )
    return OK
