"""Checkpoints of a real model beside llama.cpp's own files of it: on size, closeness and speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from ...convert.calibration import tokens
from ...convert.calibration.agreement import Agreement, agreement, together
from ...convert.calibration.blocks import FloatModel
from ...convert.checkpoint.layout import check_context
from ...convert.checkpoint.storage import stored_bytes
from ...convert.hf import load_model
from ...convert.quantize import Settings
from ...convert.sources import open_source
from ...convert.summary import count_parameters
from ..inputs import seeded_ids
from ..quality.evaluation import text_windows
from ..verdict import Status
from . import gguf_files
from .llama_cpp import LlamaCpp, all_logits
from .models import NEW_TOKENS, Measure, median_turns, through_engine
from .timing import OURS


@dataclass(frozen=True)
class Entry:
    runner: str
    file: str
    bytes: int
    bits: float  # a parameter
    mean_kl: float
    top1_agreement: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def _make_peers(
    model: FloatModel, kinds: Sequence[str], calibration: Path | None, folder: Path, say: Status
) -> list[Path]:
    """On the text that `quantize` calibrates on by default, or takes from the same file."""
    say("gathering llama.cpp's importance matrix")
    base, settings = model.base, Settings()
    ids = (
        tokens.from_file(base, calibration, settings)
        if calibration
        else tokens.self_written(base, settings, lambda _: None)
    )
    squares = gguf_files.importance(model, ids[: settings.samples])
    gguf_files.write_float16(source := folder / "source", base)
    for kind in kinds:
        say(f"llama.cpp is making {kind}")
        gguf_files.quantise(source, folder / kind, kind, squares)
    source.unlink()
    return [folder / kind for kind in kinds]


@torch.no_grad()
def compare(
    checkpoints: Sequence[Path],
    base_model: str | Path,
    text: Path,
    windows: int,
    kinds: Sequence[str],
    calibration: Path | None,
    prompt_tokens: int,
    rounds: int,
    say: Status,
) -> list[Entry]:
    model, ours = FloatModel(base := open_source(base_model), torch.device("cpu")), [load_model(x) for x in checkpoints]
    for path, one in zip(checkpoints, ours, strict=True):
        base.check_vocabulary(path, one.config.vocab_size)
    gguf_files.check_writable(base.config)
    for kind in kinds:
        gguf_files.file_type(kind)
    check_context(base.config, max(prompt_tokens + NEW_TOKENS, Settings.context))
    ids = text_windows(checkpoints[0], base.config, text, Settings.context, windows)
    prompt, parameters = seeded_ids(base.config.vocab_size, prompt_tokens), count_parameters(base.architecture)

    with TemporaryDirectory(prefix="samebits-") as folder:
        peers = _make_peers(model, kinds, calibration, Path(folder), say)
        say("measuring KL")
        hidden, head = torch.cat(model.hidden(ids)), model.head()

        def closeness(logits: Callable[[Tensor], Tensor]) -> Agreement:
            return together([agreement(logits(row[None]), head(x)) for row, x in zip(ids, hidden, strict=True)])

        described = [
            (OURS, str(x), stored_bytes(x), closeness(one.logits)) for x, one in zip(checkpoints, ours, strict=True)
        ]
        for path in peers:
            size = sum(gguf_files.tensor_bytes(path).values())
            described.append(("llama.cpp", path.name, size, closeness(all_logits(path, ids.shape[1]))))

        say("timing")
        measures: list[Measure] = [through_engine(one, prompt) for one in ours]
        measures += [
            partial(LlamaCpp(x, prompt_tokens + NEW_TOKENS + 1).run, prompt[0].tolist(), NEW_TOKENS) for x in peers
        ]
        seconds = median_turns(measures, rounds)
    return [
        Entry(
            runner, file, size, 8 * size / parameters, x.mean_kl, x.top1_agreement, prompt_tokens / prefill, 1 / decode
        )
        for (runner, file, size, x), (prefill, decode) in zip(described, seconds, strict=True)
    ]
