"""Times general models beside stock float32, and says how far their outputs are from stock's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    GptOssConfig,
)
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ...convert import from_onnx, hub, make_reproducible, save_onnx
from ...convert.onnx import OnnxModule
from ...sparse_ops import BadInput, seeded, stable_randn
from ..feeds import seeded_feeds
from ..onnx_models import distance
from ..runtime import open_session, run_session
from .timing import OURS, clock, take_turns

TORCH, RUNTIME = "torch", "ONNX Runtime"
NEW_TOKENS = 32


@dataclass(frozen=True)
class Pair:
    ours: OnnxModule
    feeds: dict[str, Tensor]
    stock: nn.Module | None = None
    file: Path | None = None  # that `ours` was read from
    suits_runtime: bool = True
    generation: dict[str, Any] | None = None  # if so, `generate` is what is timed, with these arguments

    def stock_outputs(self) -> list[Tensor]:
        assert self.stock is not None
        with torch.no_grad():
            return tree_leaves(self.stock(**self.feeds))[: len(self.ours.output_names)]


def _captured(stock: nn.Module, **feeds: Tensor) -> Pair:
    return Pair(make_reproducible(stock.eval(), (), feeds, dynamic=False), feeds, stock)


def _language_model(name: str, batch: int, tokens: int) -> Pair:
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    ids = seeded.integers((batch, tokens), stock.config.vocab_size, 0)
    return _captured(stock, input_ids=ids, attention_mask=torch.ones_like(ids))


def _from_file(file: Path, batch: int, tokens: int, stock: nn.Module | None = None) -> Pair:
    ours = from_onnx(file)
    return Pair(ours, seeded_feeds(ours, batch, tokens, 0), stock, file)


def _minilm(batch: int, tokens: int) -> Pair:
    file = hub.resolve("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]) / "onnx/model.onnx"
    return _from_file(file, batch, tokens, AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval())


def _resnet(batch: int, tokens: int) -> Pair:
    stock = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return _captured(stock, pixel_values=stable_randn((batch, 3, 224, 224), 0))


def seeded_experts(count: int, width: int, tokens: int) -> tuple[nn.Module, dict[str, Tensor]]:
    """`GptOssExperts`, and a call that sends each token to two of them."""
    config: Any = GptOssConfig(hidden_size=width, intermediate_size=width, num_local_experts=count)
    config._experts_implementation = "eager"
    experts = GptOssExperts(config)
    for name, x in experts.named_parameters():
        x.data = stable_randn(x.shape, name) * 2.0 ** -(width.bit_length() // 2)
    first, ahead = seeded.integers((tokens, 1), count, "first"), seeded.integers((tokens, 1), count - 1, "second")
    return experts.eval(), {
        "hidden_states": stable_randn((tokens, width), 0),
        "router_indices": torch.cat([first, (first + 1 + ahead) % count], 1),
        "routing_weights": seeded.uniform((tokens, 2), 1).abs(),
    }


def _experts(batch: int, tokens: int) -> Pair:
    experts, feeds = seeded_experts(8, 512, batch * tokens)
    return replace(_captured(experts, **feeds), suits_runtime=False)  # it would copy a matrix for each token


def _generating(stock: Any, prompt: dict[str, Tensor], **options: Any) -> Pair:
    start = torch.full((len(*prompt.values()), 1), stock.config.decoder_start_token_id)
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "use_cache": True}
    return replace(
        _captured(stock, **prompt, decoder_input_ids=start), suits_runtime=False, generation=prompt | options
    )


def _t5(batch: int, tokens: int) -> Pair:
    stock = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", use_cache=False)
    return _generating(stock, {"input_ids": seeded.integers((batch, tokens), stock.config.vocab_size, 0)})


def _whisper(batch: int, tokens: int) -> Pair:
    stock = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", use_cache=False)
    return _generating(stock, {"input_features": stable_randn((batch, 80, 3000), 0)}, language="en")


def _one_token(batch: int, tokens: int) -> Pair:
    return _captured(nn.Linear(4096, 4096), input=stable_randn((1, 4096), 0))


MODELS: dict[str, Callable[[int, int], Pair]] = {
    "smollm2-135m": partial(_language_model, "HuggingFaceTB/SmolLM2-135M"),
    "all-minilm-l6-v2": _minilm,
    "distilgpt2": partial(_language_model, "distilbert/distilgpt2"),
    "resnet-50": _resnet,
    "gpt-oss-experts": _experts,
    "one-token": _one_token,
    "t5-small": _t5,
    "whisper-tiny": _whisper,
}


@dataclass(frozen=True)
class Comparison:
    model: str
    seconds: dict[str, float]  # by runner
    error: float  # against torch if it ran, else against ONNX Runtime


def compare(name: str, batch: int, tokens: int, rounds: int, scratch: Path) -> Comparison:
    """`name` is one of MODELS, or an ONNX file. ONNX Runtime gets the same graph, with all its optimisations."""
    if name not in MODELS and not name.lower().endswith(".onnx"):
        raise BadInput(f"'{name}' is neither an ONNX file nor one of {', '.join(MODELS)}")
    pair = MODELS[name](batch, tokens) if name in MODELS else _from_file(Path(name), batch, tokens)
    runs: dict[str, Callable[[], Any]] = {OURS: partial(pair.ours.run, pair.feeds)}
    runs |= {} if pair.stock is None else {TORCH: pair.stock_outputs}
    if pair.suits_runtime:
        file = pair.file or save_onnx(pair.ours, scratch / "model.onnx", overwrite=True)
        runs[RUNTIME] = partial(run_session, open_session(file), pair.feeds)
    ours, stock, *_ = (run() for run in runs.values())  # which also warms each up
    error = distance(ours, stock)
    del ours, stock, _
    if pair.generation is not None:
        models: dict[str, Any] = {OURS: pair.ours, TORCH: pair.stock}
        runs = {runner: partial(model.generate, **pair.generation) for runner, model in models.items()}
        runs[OURS]()  # which captures its graphs
    return Comparison(name, take_turns({runner: partial(clock, run) for runner, run in runs.items()}, rounds), error)
