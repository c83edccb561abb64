"""Runs a receipt again, and says whether the model, the input or the computation differs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...convert import SamebitsForCausalLM
from ...convert.checkpoint.opening import end_token_list
from ...convert.hub import read_json, read_tokenizer
from ...convert.onnx import onnx_path
from ...convert.text.answers import Answer
from ...convert.text.requests import Language, Prepared
from ...sparse_ops import BadInput, Sampler, use_backend
from ...sparse_ops.backends.table import fastest
from ...sparse_ops.devices import has_kernels
from ...sparse_ops.engine.job import Job
from ...sparse_ops.parallel.ranks import Ranks, join_ranks
from ..checkpoints import add_export_runs, add_model_runs, open_checkpoint
from ..divergence import Divergence, save_reproducer
from ..hashes import get_hash
from ..inputs import check_tokens
from ..runners import choose_devices, model_runners, visiting
from ..verdict import Run, Verdict
from .first_prompts import prompt_problem
from .generations import GenerationReceipt, shown_prompt
from .kinds import Receipt, generation_hash
from .layer_hashes import layer_hashes, prefill


def read_any_receipt(path: Path) -> Receipt:
    version = read_json(path).get("receipt_version")
    return (GenerationReceipt if type(version) is int and version > 1 else Receipt).read(path)


def _request_problem(receipt: GenerationReceipt, prepared: Prepared) -> str | None:
    if prepared.date != receipt.date:
        return "the receipt lacks the date, which the chat template reads"
    if (receipt.prompt, receipt.chat) != (shown_prompt(prepared.request), receipt.messages is not None):
        return "the receipt's prompt is not the last of its messages"
    if prepared.text != receipt.rendered_prompt:
        return "the receipt's request does not render to its rendered_prompt here"
    if prepared.ids != receipt.input_ids:
        return "this tokenizer does not turn the receipt's prompt into its token ids"
    return None


def _ids_problem(receipt: Receipt, ids: Tensor, vocabulary: int) -> str | None:
    if get_hash(ids) != receipt.input_hash:
        return "the receipt's token ids do not match its input hash"
    if max(receipt.input_ids + (receipt.new_tokens or [])) >= vocabulary:
        return "the receipt has a token outside the vocabulary"
    return None


def _ending_problem(receipt: Receipt, ends: list[int]) -> str | None:
    """The end tokens are not in the model hash, but they decide where a text stops."""
    if isinstance(receipt, GenerationReceipt):
        return None if receipt.end_tokens == ends else f"its end tokens are {ends}, not {receipt.end_tokens}"
    for step, token in enumerate((receipt.new_tokens or [])[:-1]):
        if token in ends:
            return f"its end token {token} stops the text at new token {step}, but the receipt goes on"
    return None


def _not_compared(receipt: Receipt) -> list[str]:
    notes = ["software", "hardware"]
    if receipt.sampling is None:
        return notes + ["any text, since the receipt has no prompt"] * (receipt.prompt is None)
    notes.append("seconds")
    if receipt.sampling["temperature"] == 0:
        notes.append("the seed, top_k, top_p and min_p, which greedy decoding does not use")
    if not isinstance(receipt, GenerationReceipt):
        notes.append("whether the text was cut short, which 0.1.0 did not record")
    return notes


def _first_job(receipt: Receipt) -> Job:
    return Job(receipt.input_ids, len(receipt.new_tokens or []), Sampler(**receipt.sampling or {}))


def _follow(job: Job, logits: Tensor, claimed: list[int]) -> str | None:
    """Lets the job choose from each row, for as long as it agrees with the receipt."""
    for step, (row, theirs) in enumerate(zip(logits, claimed, strict=True)):
        if job.finish:
            return f"the answer ends after {step} new tokens, but the receipt goes on"
        job.take(row)
        if job.tokens[-1] != theirs:
            return f"the sampler picks {job.tokens[-1]} as new token {step}, and the receipt has {theirs}"
    return None if job.finish else "the receipt stops short of the answer's end"


def _text_problem(receipt: Receipt, job: Job, language: Language) -> str | None:
    if isinstance(job, Answer):
        reply = job.reply()
        found = {name: getattr(reply, name) for name in ("text", "finish_reason", "tool_calls")}
    else:
        found = {"text": language.tokenizer.decode(receipt.new_tokens, skip_special_tokens=True)}
    odd = [name for name, x in found.items() if x != getattr(receipt, name)]
    return f"the receipt's {odd[0]} is not what its tokens spell" if odd else None


def _check_generation(
    verdict: Verdict, model: SamebitsForCausalLM, device: str, receipt: Receipt, job: Job
) -> tuple[dict[str, str], str | None]:
    """The layers' hashes, and what is wrong with the tokens."""
    claimed, start = receipt.new_tokens or [], time.perf_counter()
    with visiting(model, device), use_backend(backend := fastest(device).make()):
        logits, layers = prefill(model, receipt.input_ids, claimed)
    cause = _follow(job, logits, claimed)
    chosen = job.tokens[job.prompt_length :]
    verdict.output_hash = generation_hash(chosen, [get_hash(row) for row in logits[: len(chosen)]])
    name, seconds = f"{fastest(device).name}, one prefill", time.perf_counter() - start
    verdict.runs.append(Run(name, device, backend.describe(device), verdict.output_hash, seconds))
    return layers, cause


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
    verdict.not_compared, ends = _not_compared(receipt), end_token_list(model.generation_config.eos_token_id)

    def fail(what: str, cause: str) -> Verdict:
        verdict.problems.insert(0, f"the {what} differs: {cause}")
        return replace(verdict, differs=what)

    if verdict.model_hash != receipt.model_hash:
        return fail("model", f"the receipt is for {receipt.model_hash}")
    if cause := _ending_problem(receipt, ends):
        return fail("model", cause)
    if cause := _ids_problem(receipt, ids, model.config.vocab_size):
        return fail("input", cause)
    prepared = None
    if receipt.prompt is not None or receipt.new_tokens is not None:
        if (tokenizer := read_tokenizer(Path(checkpoint))) is None:
            raise BadInput(f"{checkpoint} has no tokenizer, so the receipt's text cannot be checked")
        language = Language(tokenizer, model.config.vocab_size, ends)
        if isinstance(receipt, GenerationReceipt):
            prepared = language.prepare(replace(receipt.request(), receipt=False), model.for_engine().context_limit + 1)
            cause = _request_problem(receipt, prepared)
        else:
            cause = prompt_problem(tokenizer, receipt.prompt or "", receipt.chat, receipt.input_ids)
        if cause:
            return fail("input", cause)

    if receipt.new_tokens is None:
        add_model_runs(verdict, model, model_runners(model, devices), ids, status)
        layers = layer_hashes(model, ids)
    else:
        for device in filter(has_kernels, devices):
            job = Answer(language, prepared) if prepared else _first_job(receipt)
            layers, cause = _check_generation(verdict, model, device, receipt, job)
            cause = cause or _text_problem(receipt, job, language)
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
    return verdict if cause is None else fail("computation", cause)
