"""Merges an adapter into its base model, with the same bits on every machine."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ....sparse_ops import BadInput, arithmetic
from ....sparse_ops.formats.packed import check_finite, row_chunks
from ..base import EMBEDDING, HEAD, BaseModel
from ..names import VISION
from ..weights import Readers
from .adapters import Adapter

PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?(\.bias)?")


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
        if is_table:
            left, right = self.read("A", rank, m).T, self.read("B", n, rank)
        else:
            left, right = self.read("B", m, rank), self.read("A", rank, n).T
        left_gain, right_gain = arithmetic.peak_gain(left), arithmetic.peak_gain(right)
        left, right = (left * left_gain).round(), (right * right_gain).round().T.double()
        merged, scaling = left.new_empty(m, n), self.adapter.scaling(self.layer)
        for rows in row_chunks(m, n):
            change = arithmetic.integer_product(left[rows], right) / left_gain[rows] / right_gain.T * scaling
            merged[rows] = weight[rows].float() + change
        if self.adapter.settings.get("use_dora") or "magnitude_vector" in self.parts:
            lines = merged.T if is_table else merged
            sizes = self.read("magnitude_vector", len(lines))[:, None]
            for rows in row_chunks(*lines.shape):
                lines[rows] *= sizes[rows] / arithmetic.norm(lines[rows])
        return merged

    def bias(self, base: Callable[[], Tensor]) -> Tensor:
        return (bias := base().float()) + self.read("B.bias", len(bias)) * self.adapter.scaling(self.layer)


def _check_against_settings(
    adapter: Adapter, base: BaseModel, updated: Collection[str], whole: Collection[str]
) -> None:
    """PEFT would leave out a tensor that the settings do not ask for, and start a missing one afresh."""
    layers = [
        name.removesuffix(".weight") for name, shape in base.architecture.tensor_shapes().items() if len(shape) == 2
    ]
    # PEFT finds no module for a router or an expert.
    layers = [x for x in layers if x in updated or x not in (*base.architecture.stacks, *base.architecture.routers)]
    if adapter.settings.get("ensure_weight_tying") and base.config.tie_word_embeddings:
        layers.remove(HEAD.removesuffix(".weight"))  # it has tensors wherever the embedding has
    try:
        odd = next((x for x in layers if adapter.targets(x) != (x in updated)), None)
        lost = [x for x in layers if adapter.names("modules_to_save", x) and f"{x}.weight" not in whole]
    except (re.error, TypeError) as error:
        raise BadInput(
            f"the adapter's target_modules, exclude_modules or modules_to_save is not valid: {error}"
        ) from error
    if odd in updated:
        raise BadInput(f"the adapter has tensors for {odd}, which its config does not target")
    if odd:
        raise BadInput(f"the adapter has no tensors for {odd}, which its config targets")
    if lost:
        raise BadInput(f"the adapter has no {lost[0]}.weight, which is among its modules_to_save")


def with_adapter(base: BaseModel, adapter: Adapter) -> BaseModel:
    """Whole tensors in the adapter, such as `modules_to_save`, replace the base model's."""
    whole: Readers = {}
    updates: dict[str, Readers] = defaultdict(dict)
    vision = {name for name in adapter.readers if base.stock_config.model_type == "gemma3_text" and VISION.match(name)}
    if vision:
        base.note(f"the adapter's {len(vision)} tensors that read images are left out")
    for name, read in (item for item in adapter.readers.items() if item[0] not in vision):
        name = re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)
        if found := PART.fullmatch(name := name if name.startswith(("model.", "lm_head.")) else f"model.{name}"):
            updates[found[1]][found[2] + (found[3] or "")] = read
        elif ".original_module." not in name:  # which PEFT saves, but never runs
            whole[name] = read
    if odd := [name for name in (*whole, *updates) if re.search(r"\.experts(\.|$)", name)]:
        raise BadInput(f"the adapter changes {odd[0]}; one for experts must be merged by PEFT's merge_and_unload first")
    shapes, stock = base.architecture.tensor_shapes(), copy.deepcopy(base.stock_config)
    needed = [
        *whole,
        *(f"{layer}.{'bias' if part == 'B.bias' else 'weight'}" for layer in updates for part in updates[layer]),
    ]
    if odd := [name for name in needed if name not in shapes]:
        raise BadInput(f"the adapter changes {odd[0]}, which the base model does not have")
    _check_against_settings(adapter, base, updates, whole)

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
    merged = BaseModel(
        stock, readers, base.generation_config, base.paths, base.tokenizer, layers, base.notes, base.max_context
    )
    merged.adapted = {name.rpartition(".")[0] for name in needed}
    if count := len(base.layers) - len(layers):
        merged.note(
            f"the adapter's {count} layers are floats once merged, so any codes or factors of theirs are widened"
        )
    return merged
