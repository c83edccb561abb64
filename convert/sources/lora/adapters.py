"""An adapter's settings and files."""

import copy
import math
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import GenerationConfig

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ... import hub
from ...checkpoint.opening import end_token_list
from ..base import BaseModel
from ..weights import Readers, file_readers

CONFIG, FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
# Settings that are applied, or that only say how it was trained or which tensors it has. Others must be unset.
KNOWN = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"}
KNOWN |= {"base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"}
KNOWN |= {"target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"}
KNOWN |= {"lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"}
KNOWN |= {"ensure_weight_tying", "fan_in_fan_out"}
BODIES = ("model.language_model.", "language_model.model.")  # of a multimodal model's text model
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others subtract their start from the base weights


@dataclass(frozen=True)
class Adapter:
    settings: Mapping[str, Any]
    readers: Readers  # by the base model's names
    body: str = "model."  # what its settings have in the place of that start of a name

    def __post_init__(self) -> None:
        if (kind := getattr(given := self.settings.get("peft_type"), "value", given)) != "LORA":
            raise BadInput(f"its peft_type is {kind!r}; only LORA adapters can be merged")
        if odd := [key for key, x in self.settings.items() if x and key not in KNOWN]:
            raise BadInput(f"its setting {odd[0]} is unsupported; merge it with PEFT's merge_and_unload")
        if (start := self.settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
            raise BadInput(f"init_lora_weights = '{start}' changes the base weights; have PEFT save it as a plain LoRA")

    def _spelled(self, module: str) -> str:
        return re.sub(r"^model\.", self.body, module)

    def _setting(self, layer: str, key: str, patterns: str) -> float:
        layer = self._spelled(layer)
        try:
            given = dict(self.settings.get(patterns) or {}).items()
            value = next((x for name, x in given if re.match(rf"(.*\.)?({name})$", layer)), self.settings.get(key, 8))
        except (re.error, TypeError, ValueError) as error:
            raise BadInput(f"the adapter's {patterns} is not valid: {error}") from error
        if not isinstance(value, int | float):
            raise BadInput(f"the adapter's {key} is {value!r}, not a number")
        return value

    def names(self, key: str, module: str) -> bool:
        """Whether a setting such as `target_modules` does. It is one pattern, or a list of the ends of names."""
        module = self._spelled(module)
        if not isinstance(given := self.settings.get(key) or [], str):
            return any(f".{module}".endswith(f".{end}") for end in given)
        if given == "all-linear":
            return ".layers." in module
        return any(re.fullmatch(given, name) for name in (module, module.removeprefix("model.")))

    def targets(self, layer: str) -> bool:
        parents = [layer.rsplit(".", count)[0] for count in range(layer.count(".") + 1)]
        if self.names("exclude_modules", layer) or any(self.names("modules_to_save", x) for x in parents):
            return False
        blocks, modules = self.settings.get("layers_to_transform"), self.settings.get("target_modules") or ()
        if blocks in (None, []) or isinstance(modules, str) or self._spelled(layer) in modules:
            return self.names("target_modules", layer)
        numbers = [str(x) for x in (blocks if isinstance(blocks, list) else [blocks])]
        return self.names("target_modules", layer) and any(f".layers.{x}." in layer for x in numbers)

    def rank(self, layer: str) -> int:
        return int(self._setting(layer, "r", "rank_pattern"))

    def scaling(self, layer: str) -> float:
        rank = max(1, self.rank(layer))
        return self._setting(layer, "lora_alpha", "alpha_pattern") / (
            math.sqrt(rank) if self.settings.get("use_rslora") else rank
        )


def read_adapter(name: str | Path) -> tuple[Adapter, Path]:
    if name == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the adapter's name is empty")
    settings = hub.read_json(hub.resolve(name, hub.SMALL_FILES) / CONFIG)
    for file in FILES:
        if (path := hub.resolve(name, [*hub.SMALL_FILES, file]) / file).exists():
            readers = {
                key.removeprefix("base_model.model."): read for key, read in file_readers(path, rename=False).items()
            }
            body = next((x for x in BODIES if any(key.startswith(x) for key in readers)), "model.")
            readers = {key.replace(body, "model.", 1).removeprefix("language_model."): x for key, x in readers.items()}
            with about(path.parent / CONFIG):
                return Adapter(settings, readers, body), path.parent
    raise BadInput(f"{name} has no {' or '.join(FILES)}")


def adapter_tokenizer(folder: Path, of_base: Callable[[], Any]) -> Any | None:
    """Its own, or else the base model's with any settings and chat template that the adapter has."""
    if (own := hub.read_tokenizer(folder)) is not None:
        return own
    tokenizer, files = of_base(), [folder / name for name in TOKENIZER_SETTINGS if (folder / name).exists()]
    if tokenizer is None or not files:
        return tokenizer
    with TemporaryDirectory(prefix="samebits-") as both, about(folder):
        tokenizer.save_pretrained(both)
        if any(file.suffix == ".json" and hub.read_json(file).get("chat_template") for file in files):
            Path(both, "chat_template.jinja").unlink(missing_ok=True)  # which would win over it
        for file in files:
            shutil.copyfile(file, Path(both, file.name))
        return hub.read_tokenizer(Path(both))


def adapter_generation(folder: Path, base: BaseModel, tokenizer: Any) -> GenerationConfig | None:
    """A chat adapter on a base model often has an end token of its own, which only its tokenizer names."""
    if (own := hub.read_generation_config(folder)) is not None:
        return own
    end = getattr(tokenizer, "eos_token_id", None)
    if end is None or end == getattr(base.tokenizer(), "eos_token_id", None):
        return base.generation_config
    generation = copy.deepcopy(base.generation_config) or GenerationConfig.from_model_config(base.stock_config)
    generation.eos_token_id = list(dict.fromkeys([end, *end_token_list(generation.eos_token_id)]))
    return generation
