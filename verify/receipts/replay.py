"""Runs a receipt again, and says whether the model, the input or the computation differs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...convert import SamebitsForCausalLM
from ...convert.hf.generation import end_tokens
from ...convert.hub import read_tokenizer
from ...convert.onnx import onnx_path
from ...convert.text.prompts import matches_some_day, read_prompt
from ...sparse_ops import BadInput, Sampler, use_backend
from ...sparse_ops.backends.table import fastest
from ...sparse_ops.devices import has_kernels
from ...sparse_ops.parallel.ranks import Ranks, join_ranks
from ..checkpoints import add_export_runs, add_model_runs, open_checkpoint
from ..divergence import Divergence, save_reproducer
from ..hashes import get_hash
from ..inputs import check_tokens
from ..runners import choose_devices, model_runners, visiting
from ..verdict import Run, Verdict
from .kinds import Receipt, generation_hash
from .layer_hashes import layer_hashes, prefill


def _prompt_problem(receipt: Receipt, text: str, tokenizer: Any) -> str | None:
    prompt = read_prompt(tokenizer, text, receipt.chat, receipt.date)
    if prompt.date and receipt.max_new_tokens is None:
        if prompt.ids == receipt.input_ids or matches_some_day(tokenizer, text, receipt.input_ids):
            return None
        return (
            "the chat template prints the date, which 0.1.0 did not record, and no day turns the receipt's prompt into "
            "its token ids; if the template prints the time of day too, generate the receipt again"
        )
    if prompt.date != receipt.date:
        return f"the receipt has {'a date that nothing' if receipt.date else 'no date, which the chat template'} reads"
    if prompt.ids != receipt.input_ids:
        return "this tokenizer does not turn the receipt's prompt into its token ids"
    return None


def _input_problem(receipt: Receipt, ids: Tensor, tokenizer: Any, vocabulary: int) -> str | None:
    if get_hash(ids) != receipt.input_hash:
        return "the receipt's token ids do not match its input hash"
    if max(receipt.input_ids + (receipt.new_tokens or [])) >= vocabulary:
        return "the receipt has a token outside the vocabulary"
    return None if receipt.prompt is None else _prompt_problem(receipt, receipt.prompt, tokenizer)


def _ending_problem(receipt: Receipt, ends: list[int]) -> str | None:
    """The end tokens are not in the model hash, but they decide where a text stops."""
    tokens = receipt.new_tokens or []
    for step, token in enumerate(tokens[:-1]):
        if token in ends:
            return f"its end token {token} stops the text at new token {step}, but the receipt goes on"
    if len(tokens) < (receipt.max_new_tokens or 0) and tokens[-1] not in ends:
        return f"the receipt stops short of its max_new_tokens at {tokens[-1]}, which is not an end token here"
    return None


def _not_compared(receipt: Receipt) -> list[str]:
    notes = ["software", "hardware"]
    if receipt.sampling is None:
        return notes + ["any text, since the receipt has no prompt"] * (receipt.prompt is None)
    notes.append("seconds")
    if receipt.sampling["temperature"] == 0:
        notes.append("the seed, top_k and top_p, which greedy decoding does not use")
    if receipt.max_new_tokens is None:
        notes.append("whether the text was cut short, which 0.1.0 did not record")
    return notes


def _check_generation(
    verdict: Verdict, model: SamebitsForCausalLM, device: str, receipt: Receipt, tokenizer: Any
) -> tuple[dict[str, str], str | None]:
    """The layers' hashes, and what is wrong with the tokens or the text."""
    claimed, sampler, start = receipt.new_tokens or [], Sampler(**receipt.sampling or {}), time.perf_counter()
    with visiting(model, device), use_backend(backend := fastest(device).make()):
        logits, layers = prefill(model, receipt.input_ids, claimed)
    chosen = [sampler(row, step) for step, row in enumerate(logits)]
    verdict.output_hash = generation_hash(chosen, [get_hash(row) for row in logits])
    name, seconds = f"{fastest(device).name}, one prefill", time.perf_counter() - start
    verdict.runs.append(Run(name, device, backend.describe(device), verdict.output_hash, seconds))
    for step, (ours, theirs) in enumerate(zip(chosen, claimed, strict=True)):
        if ours != theirs:
            return layers, f"the sampler picks {ours} as new token {step}, and the receipt has {theirs}"
    if tokenizer.decode(claimed, skip_special_tokens=True) != receipt.text:
        return layers, "the receipt's text is not what its tokens spell"
    return layers, None


def replay_receipt(
    checkpoint: str | Path,
    receipt: Receipt,
    *,
    devices: Sequence[str] | None = None,
    tensor_parallel: bool = False,
    onnx: str | Path | None = None,
    reproducer: Path | None = None,
    status: Callable[[str], None] = lambda _: None,
) -> Verdict:
    """A verification is run on every runner again. A generation takes one prefill on each device's kernels."""
    if onnx is not None and receipt.new_tokens is not None:
        raise BadInput("a generation is replayed on our own kernels; leave out --onnx")
    check_tokens(len(receipt.input_ids) + len((receipt.new_tokens or [])[:-1]), "the receipt's length")
    ranks = join_ranks() if tensor_parallel else Ranks()
    devices = choose_devices(devices, ranks)
    ranks.from_first(lambda: onnx is None or onnx_path(onnx))  # a wrong path is an error before the long part
    verdict, model = open_checkpoint(checkpoint, devices[0], ranks, reproducer, status)
    if model is None:
        return replace(verdict, differs="model")
    verdict.input_hash, verdict.prompt = get_hash(ids := torch.tensor([receipt.input_ids])), receipt.prompt
    verdict.not_compared, ends = _not_compared(receipt), end_tokens(model)

    def fail(what: str, cause: str) -> Verdict:
        verdict.problems.insert(0, f"the {what} differs: {cause}")
        return replace(verdict, differs=what)

    if verdict.model_hash != receipt.model_hash:
        return fail("model", f"the receipt is for {receipt.model_hash}")
    tokenizer = None
    if receipt.prompt is not None and (tokenizer := read_tokenizer(Path(checkpoint))) is None:
        raise BadInput(f"{checkpoint} has no tokenizer, so the receipt's text cannot be checked")
    if cause := _input_problem(receipt, ids, tokenizer, model.config.vocab_size):
        return fail("input", cause)

    if receipt.new_tokens is None:
        add_model_runs(verdict, model, model_runners(model, devices), ids, status)
        layers = layer_hashes(model, ids)
    else:
        for device in filter(has_kernels, devices):
            layers, cause = _check_generation(verdict, model, device, receipt, tokenizer)
            if cause or (verdict.output_hash, layers) != (receipt.output_hash, receipt.layers):
                break
        ids = torch.tensor([receipt.input_ids + receipt.new_tokens[:-1]])
    module = next((name for name in layers if receipt.layers.get(name, layers[name]) != layers[name]), None)
    if module is not None and not verdict.divergences:
        path = verdict.reproducer
        verdict.divergences.append(Divergence("the receipt", module, None, save_reproducer(model, ids, module, path)))
    if receipt.new_tokens is None:
        del model
        add_export_runs(verdict, checkpoint, ranks, ids, onnx, status)
    if cause is None and verdict.output_hash != receipt.output_hash:
        cause = f"the receipt's output hash is {receipt.output_hash}"
    if cause is None and layers != receipt.layers:
        odd = module or min(layers.keys() ^ receipt.layers.keys())
        cause = f"the receipt has {'another' if module else 'no' if odd in layers else 'a needless'} hash for {odd}"
    if cause is None and verdict.problems:
        cause = "the reference matches the receipt, but not everything here does"
    if cause is not None:
        return fail("computation", cause)
    return fail("model", cause) if (cause := _ending_problem(receipt, ends)) else verdict
