"""A LoRA adapter, merged into its base model with the same bits on every machine."""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...sparse_ops import BadInput, arithmetic
from ...sparse_ops.errors import about
from ...sparse_ops.formats.packed import check_finite, row_chunks
from .. import hub
from .base import EMBEDDING, HEAD, BaseModel
from .weights import Readers, file_readers

CONFIG, FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?(\.bias)?")
# Settings that are applied, or that only say how it was trained or which tensors it has. Others must be unset.
KNOWN = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"}
KNOWN |= {"base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"}
KNOWN |= {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"}
KNOWN |= {"lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"}
KNOWN |= {"ensure_weight_tying", "fan_in_fan_out"}
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others subtract their start from the base weights


@dataclass(frozen=True)
class Adapter:
    settings: Mapping[str, Any]
    readers: Readers  # by the base model's names

    def __post_init__(self) -> None:
        if (kind := getattr(given := self.settings.get("peft_type"), "value", given)) != "LORA":
            raise BadInput(f"its peft_type is {kind!r}; only LORA adapters can be merged")
        if odd := [key for key, x in self.settings.items() if x and key not in KNOWN]:
            raise BadInput(f"its setting {odd[0]} is unsupported; merge it with PEFT's merge_and_unload")
        if (start := self.settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
            raise BadInput(f"init_lora_weights = '{start}' changes the base weights; have PEFT save it as a plain LoRA")

    def _setting(self, layer: str, key: str, patterns: str) -> float:
        try:
            given = dict(self.settings.get(patterns) or {}).items()
            value = next((x for name, x in given if re.match(rf"(.*\.)?({name})$", layer)), self.settings.get(key, 8))
        except (re.error, TypeError, ValueError) as error:
            raise BadInput(f"the adapter's {patterns} is not valid: {error}") from error
        if not isinstance(value, int | float):
            raise BadInput(f"the adapter's {key} is {value!r}, not a number")
        return value

    def rank(self, layer: str) -> int:
        return int(self._setting(layer, "r", "rank_pattern"))

    def scaling(self, layer: str) -> float:
        rank = max(1, self.rank(layer))
        return self._setting(layer, "lora_alpha", "alpha_pattern") / (
            math.sqrt(rank) if self.settings.get("use_rslora") else rank
        )


class _Update(NamedTuple):
    """One layer's."""

    adapter: Adapter
    layer: str
    parts: Readers

    def read(self, part: str, *shape: int) -> Tensor:
        if part not in self.parts:
            raise BadInput(f"the adapter has no lora_{part} for {self.layer}")
        if (x := self.parts[part]()).shape != shape or not x.is_floating_point():
            found = f"{x.dtype} {list(x.shape)}"
            raise BadInput(f"the adapter's lora_{part} of {self.layer} is {found}, not floats {list(shape)}")
        check_finite(x, f"the adapter's lora_{part} of {self.layer}")
        return x.float()

    def weight(self, base: Callable[[], Tensor]) -> Tensor:
        """Both factors are rounded to 19 bits, so that float64 multiplies them exactly in any order."""
        (m, n), rank = (weight := base()).shape, self.adapter.rank(self.layer)
        is_table = f"{self.layer}.weight" == EMBEDDING  # whose inputs are its rows
        factors = (
            (self.read("A", rank, m).T, self.read("B", n, rank))
            if is_table
            else (self.read("B", m, rank), self.read("A", rank, n).T)
        )
        (left, left_gain), (right, right_gain) = ((x, arithmetic.peak_gain(x)) for x in factors)
        merged, right = torch.empty(m, n), (right * right_gain).round().T.double()
        for rows in row_chunks(m, n):
            sums = arithmetic.integer_product((left[rows] * left_gain[rows]).round(), right)
            merged[rows] = weight[rows].float() + sums / left_gain[rows] / right_gain.T * self.adapter.scaling(
                self.layer
            )
        if self.adapter.settings.get("use_dora") or "magnitude_vector" in self.parts:
            lines = merged.T if is_table else merged
            sizes = self.read("magnitude_vector", len(lines))[:, None]
            for rows in row_chunks(*lines.shape):
                lines[rows] *= sizes[rows] / arithmetic.norm(lines[rows])
        return merged

    def bias(self, base: Callable[[], Tensor]) -> Tensor:
        return (bias := base().float()) + self.read("B.bias", len(bias)) * self.adapter.scaling(self.layer)


def read_adapter(name: str | Path) -> tuple[Adapter, Path]:
    if name == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the adapter's name is empty")
    settings = hub.read_json(hub.resolve(name, hub.SMALL_FILES) / CONFIG)
    for file in FILES:
        if (path := hub.resolve(name, [*hub.SMALL_FILES, file]) / file).exists():
            readers = {
                key.removeprefix("base_model.model."): read for key, read in file_readers(path, rename=False).items()
            }
            with about(path.parent / CONFIG):
                return Adapter(settings, readers), path.parent
    raise BadInput(f"{name} has no {' or '.join(FILES)}")


def with_adapter(base: BaseModel, adapter: Adapter) -> BaseModel:
    """Whole tensors in the adapter, such as `modules_to_save`, replace the base model's."""
    whole: Readers = {}
    updates: dict[str, Readers] = defaultdict(dict)
    for name, read in adapter.readers.items():
        name = re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)
        if found := PART.fullmatch(name := name if name.startswith(("model.", "lm_head.")) else f"model.{name}"):
            updates[found[1]][found[2] + (found[3] or "")] = read
        elif ".original_module." not in name:  # which PEFT saves, but never runs
            whole[name] = read
    if not updates:
        raise BadInput("the adapter has no lora_A or lora_B tensors")
    shapes, stock = base.architecture.tensor_shapes(), copy.deepcopy(base.stock_config)
    needed = [
        *whole,
        *(f"{layer}.{'bias' if part == 'B.bias' else 'weight'}" for layer in updates for part in updates[layer]),
    ]
    if odd := [name for name in needed if name not in shapes]:
        raise BadInput(f"the adapter changes {odd[0]}, which the base model does not have. Is it another model's?")

    readers = base.readers | whole
    if base.config.tie_word_embeddings and {EMBEDDING, HEAD} & {*needed}:  # they are tied again if they end up equal
        table = whole.get(EMBEDDING) or whole.get(HEAD)
        if table is None or len(table()) == stock.vocab_size:
            table = partial(base.weight, EMBEDDING, *shapes[EMBEDDING])
        readers |= {name: whole.get(name, table) for name in (EMBEDDING, HEAD)}
    if EMBEDDING in whole:  # tokens may have been added
        stock.vocab_size = len(whole[EMBEDDING]())
    for layer, parts in updates.items():
        update, weight = _Update(adapter, layer, parts), f"{layer}.weight"
        before = (
            readers[weight] if weight in (*whole, EMBEDDING, HEAD) else partial(base.weight, weight, *shapes[weight])
        )
        readers[weight] = partial(update.weight, before)
        if "B.bias" in parts:
            readers[f"{layer}.bias"] = partial(update.bias, readers[f"{layer}.bias"])
    layers = {name: read for name, read in base.layers.items() if f"{name}.weight" not in needed}
    merged = BaseModel(stock, readers, base.generation_config, base.paths, base.tokenizer, layers, [*base.notes])
    if count := len(base.layers) - len(layers):
        merged.note(f"widened, since a merged weight is no longer one of the source's codes: {count} layers")
    return merged
