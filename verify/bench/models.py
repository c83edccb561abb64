"""A whole model's prefill and decoding, against stock transformers and llama.cpp."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StaticCache

from ...convert import SamebitsForCausalLM
from ...convert.checkpoint.config import stock_config
from ...convert.sources.stock import attention_for, stock_skeleton
from ...sparse_ops import Sampler, seeded
from ...sparse_ops.engine.job import Job
from ...sparse_ops.engine.scheduler import Scheduler
from ...sparse_ops.model.architecture import Architecture, MixtureLayout
from ...sparse_ops.model.matrix import Matrix
from ..inputs import seeded_ids
from . import gguf_files, llama_cpp
from .products import weight_bytes
from .timing import OURS, Timing, clock, with_speedup

NEW_TOKENS = 24

Measure = Callable[[], tuple[float, float]]  # seconds for the prompt, and for each token after it


class _Timed(Job):
    def __init__(self, ids: Tensor) -> None:
        super().__init__(ids[0].tolist(), NEW_TOKENS + 1, Sampler())
        self.times = [time.perf_counter()]

    def saw(self, logits: Tensor, place: int) -> None:
        self.times.append(time.perf_counter())


def _first_and_later(times: list[float]) -> tuple[float, float]:
    first, *later = (end - start for start, end in pairwise(times))
    return first, statistics.median(later)


def through_engine(model: SamebitsForCausalLM, ids: Tensor) -> Measure:
    """As the commands run it, but with no cached prefix and no guesses, which the peers have not either."""
    scheduler = Scheduler(model.for_engine(), prefix_cache=False, prompt_lookup=False)

    def measure() -> tuple[float, float]:
        scheduler.run(job := _Timed(ids))
        return _first_and_later(job.times)

    return measure


def through_generate(model: Any, ids: Tensor) -> tuple[float, float]:
    """transformers' own greedy search, with none of the model's generation settings."""
    times, plain, ids = [], copy.copy(model), ids.to(model.device)
    plain.generation_config = GenerationConfig(pad_token_id=0, use_cache=True, max_new_tokens=NEW_TOKENS + 1)

    def note(_: Tensor, scores: Tensor) -> Tensor:
        float(scores[0, 0])  # waits for a GPU
        times.append(time.perf_counter())
        return scores

    times.append(time.perf_counter())
    plain.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=LogitsProcessorList([note]))
    return _first_and_later(times)


@torch.no_grad()
def stock_twin(model: SamebitsForCausalLM) -> Any:
    """The same shape, with filler for weights."""
    stock, dtype = (
        stock_skeleton(stock_config(model.config)),
        torch.float16 if model.device.type == "cuda" else torch.float32,
    )
    stock.set_attn_implementation(attention_for(model.model.architecture))
    if model.model.architecture.stacks:
        stock.set_experts_implementation("grouped_mm")
    stock.model.rotary_emb.to(model.device)
    for module in stock.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            filler = (seeded.uniform(old.shape[-1:], name) * old.shape[-1] ** -0.5).to(model.device, dtype)
            setattr(module, name, torch.nn.Parameter(filler.expand(old.shape).contiguous()))
    if model.config.tie_word_embeddings:
        stock.lm_head.weight = stock.model.embed_tokens.weight
    return stock.eval()


@torch.no_grad()
def _graphed(stock: Any, ids: Tensor) -> Measure:
    """Stock `generate` on a GPU waits for Python. This replays its step from a graph, in a bare greedy loop."""
    cache, token = StaticCache(stock.config, ids.shape[1] + NEW_TOKENS + 2), ids[:, :1].clone()
    mask = torch.ones(1, 1, 1, ids.shape[1] + NEW_TOKENS + 2, dtype=torch.bool, device=ids.device)

    def step(tokens: Tensor, **options: Any) -> Tensor:
        return token.copy_(stock(tokens, past_key_values=cache, logits_to_keep=1, **options).logits.argmax(-1))

    step(ids)
    step(token, attention_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(token, attention_mask=mask)

    def decode() -> float:
        graph.replay()
        return token.item()

    @torch.no_grad()
    def measure() -> tuple[float, float]:
        cache.reset()
        prefill = clock(lambda: step(ids).item())
        return prefill, statistics.median(clock(decode) for _ in range(NEW_TOKENS))

    return measure


def _read_bytes(model: Any, layout: Architecture) -> int:
    """A token reads only one row of an untied embedding, and only its own experts."""
    unread = 0 if model.config.tie_word_embeddings else weight_bytes(model.model.embed_tokens)
    for layer, block in zip(model.model.layers, layout.blocks, strict=True):
        unread += _unchosen(weight_bytes(layer.mlp.experts), block.experts) if block.experts else 0
    return weight_bytes(model) - unread


def _unchosen(size: int, experts: MixtureLayout) -> int:
    return size * (experts.count - experts.chosen) // experts.count


def median_turns(measures: Sequence[Measure], rounds: int) -> list[tuple[float, float]]:
    """They alternate, so that a noisy moment falls on all alike. The first round warms up."""
    turns = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    medians = ([statistics.median(x) for x in zip(*own, strict=True)] for own in zip(*turns, strict=True))
    return [(prefill, decode) for prefill, decode in medians]


def time_model(model: SamebitsForCausalLM, prompt_tokens: int, rounds: int, peers: set[str]) -> Iterator[Timing]:
    """llama.cpp runs at about the width of most of the model's weights."""
    ids, layout = seeded_ids(model.config.vocab_size, prompt_tokens), model.model.architecture
    if "llama.cpp" in peers:
        gguf_files.check_family(model.config)
    kind = {16: "F16", 8: "Q8_0"}.get(
        statistics.median_low(x.bits for x in model.modules() if isinstance(x, Matrix)), "Q4_0"
    )
    contestants: dict[str, tuple[Measure, int]] = {OURS: (through_engine(model, ids), _read_bytes(model, layout))}
    if "transformers" in peers:
        stock = stock_twin(model)
        name = f"transformers {str(stock.dtype).removeprefix('torch.')}"
        contestants[name] = partial(through_generate, stock, ids), _read_bytes(stock, layout)
        if model.device.type == "cuda":
            contestants[f"{name}, CUDA graph"] = _graphed(stock, ids.to(model.device)), _read_bytes(stock, layout)
    with TemporaryDirectory(prefix="samebits-") as folder:
        if "llama.cpp" in peers:
            gguf_files.write_filler(path := Path(folder, "peer.gguf"), model.config, kind)
            sizes = gguf_files.tensor_bytes(path)
            size = sum(sizes.values()) - (0 if model.config.tie_word_embeddings else sizes["token_embd.weight"])
            if experts := layout.blocks[0].experts:
                size -= _unchosen(sum(x for name, x in sizes.items() if "_exps." in name), experts)
            peer = llama_cpp.LlamaCpp(path, prompt_tokens + NEW_TOKENS + 1)
            contestants[f"llama.cpp {kind}"] = partial(peer.run, ids[0].tolist(), NEW_TOKENS), size
        medians = median_turns([measure for measure, _ in contestants.values()], rounds)

    for phase, (work, tokens) in enumerate((("prefill", prompt_tokens), ("decode", 1))):
        ours, *others = (
            Timing(work, tokens, name, seconds[phase], size)
            for (name, (_, size)), seconds in zip(contestants.items(), medians, strict=True)
        )
        yield with_speedup(ours, others)
        yield from others
