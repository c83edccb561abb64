"""The transformers face of an exact model."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel, QuantizedCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...sparse_ops import BadInput, Damaged
from ...sparse_ops.decoder import Decoder
from ...sparse_ops.devices import find_device
from ...sparse_ops.modules import Exact
from ...sparse_ops.ranks import Ranks, join_ranks
from ...sparse_ops.split import SplitMatrix
from ...sparse_ops.stepper import Stepper
from .. import checkpoint, hub
from ..assemble import TakeMatrix, assemble, named_tensors, take_matrix
from ..config import SamebitsConfig, check_context, head_shape
from ..shares import read_share
from ..staging import staged_folder
from ..staging.kinds import SAVED_MODEL
from .caches import FloatCache, QuantisedCache

# transformers renamed it within version 5.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def _warn_unless_float32(dtype: Any) -> None:
    if dtype not in (None, "auto", "float32", torch.float32):
        warnings.warn(f"a samebits model stays in float32: {dtype} would change its bits", stacklevel=3)


def _is_plain(x: Any) -> bool:
    """Unlike a streamer or a cache, which belongs to its process."""
    return all(map(_is_plain, x)) if type(x) is list else isinstance(x, Tensor | int | float | str)


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict):
        if len(set(device_map.values())) != 1:
            raise BadInput(
                "a samebits model takes one device; to use several, load with tensor_parallel under torchrun"
            )
        device_map = next(iter(device_map.values()))
    if device_map == "auto":
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    return find_device("cpu" if device_map is None else device_map)


@contextmanager
def _hidden_states(decoder: Decoder) -> Iterator[list[Tensor]]:
    """Collects each block's input, and then the decoder's output."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in decoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])))
        hooks.enter_context(decoder.register_forward_hook(lambda _, inputs, output: found.append(output)))
        yield found


def _mask_and_positions(
    tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int
) -> tuple[Tensor, Tensor]:
    batch, length = tokens.shape[:2]
    if mask is None:
        mask = torch.ones(batch, past + length, dtype=torch.int64, device=tokens.device)
    elif mask.shape != (batch, past + length):
        if mask.ndim != 2 or mask.shape[0] != batch or mask.shape[1] < past + length:
            raise BadInput(f"attention_mask has shape {list(mask.shape)}; it must be [{batch}, {past + length}]")
        mask = mask[:, : past + length]  # a static cache's may cover its whole capacity
    if positions is None:  # counted over real tokens, so that padding changes no bit
        positions = (mask.bool().cumsum(1)[:, past:] - 1).clamp(min=0)
    elif positions.shape != (batch, length):
        if positions.shape not in ((length,), (1, length)):
            raise BadInput(f"position_ids has shape {list(positions.shape)}; it must be [{batch}, {length}]")
        positions = positions.expand(batch, length)
    return mask, positions


class SamebitsForCausalLM(PreTrainedModel, GenerationMixin, Exact):
    config: SamebitsConfig
    base_model_prefix = "model"
    _can_compile_fullgraph = True

    def __init__(
        self,
        config: SamebitsConfig,
        tensors: dict[str, Tensor] | None = None,
        generation: GenerationConfig | None = None,
        take: TakeMatrix = take_matrix,
    ) -> None:
        if tensors is None:
            raise BadInput("a samebits model cannot start from a config alone; use load(checkpoint)")
        config._attn_implementation = "eager"
        super().__init__(config)
        self.model, self.lm_head = assemble(config, tensors, take)
        self.ranks = next((x.split.ranks for x in self.modules() if isinstance(x, SplitMatrix)), Ranks())
        self._stepper = Stepper()
        self.loss_type = "ForCausalLM"
        if generation is not None:
            self.generation_config = generation
        self.post_init()
        self.eval()

    def init_weights(self) -> None:
        """They came with the tensors."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> "SamebitsForCausalLM":  # type: ignore[override]
        """Checks every tensor against its SHA-256. With `tp_plan="auto"`, each rank gets its share."""
        _warn_unless_float32(options.get("dtype", options.get("torch_dtype")))
        if options.get("quantization_config") is not None:
            raise BadInput("a samebits model cannot be quantised again; convert with --bits 8 instead")
        device, ranks = _one_device(options.get("device_map")), join_ranks() if options.get("tp_plan") else Ranks()
        if device.type == "cuda" and ranks.size > 1:
            torch.cuda.set_device(device)  # a group with NCCL alone sends objects through the current one
        hub_options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        inside = options.get("subfolder") or ""
        patterns = [str(Path(inside, pattern)) for pattern in (*hub.SMALL_FILES, checkpoint.SHARDS)]
        folder = ranks.together(partial(hub.resolve, pretrained_model_name_or_path, patterns, **hub_options)) / inside
        config = ranks.together(partial(checkpoint.read_config, folder))
        if isinstance(options.get("config"), SamebitsConfig):
            config = options["config"]
        tensors, take = read_share(folder, ranks) if ranks.size > 1 else (checkpoint.read_tensors(folder), take_matrix)
        generation = options.get("generation_config") or ranks.from_first(partial(hub.read_generation_config, folder))
        config.name_or_path, config.dtype = str(pretrained_model_name_or_path), torch.float32
        try:
            model = ranks.together(partial(cls, config, tensors, generation, take))
        except BadInput as error:
            raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
        return model if device.type == "cpu" else model.to(device)

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:  # type: ignore[override]
        """As in transformers, it replaces a checkpoint that is there, and keeps other files, such as a tokenizer's."""
        if options.get("push_to_hub") or options.get("state_dict") is not None:
            raise BadInput("save_pretrained takes neither push_to_hub nor state_dict")
        if is_main_process:
            tensors = named_tensors(self)
            assemble(self.config, dict(tensors))  # a model with foreign modules in it would not load again
            with staged_folder(save_directory, True, SAVED_MODEL) as folder:
                checkpoint.write_checkpoint(folder, self.config, self.generation_config, [tensors], {})

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        _warn_unless_float32(fn(self.model.norm.eps.clone()).dtype)
        return super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def new_cache(self) -> QuantisedCache:
        head_dim, kv_heads = head_shape(self.config)
        return QuantisedCache(len(self.model.layers), kv_heads, head_dim, self.device)

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.size > 1:  # all must draw the same tokens, and stop at the same one
            plain = {key: x for key, x in kwargs.items() if _is_plain(x)}
            generator = torch.cuda if self.device.type == "cuda" else torch
            generator.set_rng_state(self.ranks.from_first(generator.get_rng_state))
            kwargs |= self.ranks.first_inputs(plain | {"inputs": inputs}, self.device)
            inputs = kwargs.pop("inputs")
        with self._stepper.unchanged(self.model, self.lm_head):
            return super().generate(inputs, *args, **kwargs)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = model_kwargs.get(CACHE)
        result = super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        if given is None and type(model_kwargs.get(CACHE)) is DynamicCache:
            model_kwargs[CACHE] = self.new_cache()
        return result

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
        """For a static cache, `generate` would otherwise expand the mask to four dimensions."""
        return attention_mask

    def _logits(
        self, tokens: Tensor, mask: Tensor, positions: Tensor, cache: Cache | None, keep: slice | Tensor
    ) -> Tensor:
        if cache is None and not torch.compiler.is_compiling():
            cache = self.new_cache()
        if isinstance(cache, QuantisedCache):
            shape = (cache.store.head_dim, cache.store.kv_heads)
            if shape != head_shape(self.config) or len(cache.layers) < len(self.model.layers):
                raise BadInput("the cache was made by a model of another shape")
            return self._stepper(self.model, self.lm_head, tokens, positions, mask, cache.store, keep)
        if isinstance(cache, QuantizedCache):
            raise BadInput("transformers' quantized cache would change the bits; the default cache is already int16")
        floats = None if cache is None else FloatCache(cache, head_shape(self.config)[0])
        return self.lm_head(self.model(tokens, positions, mask, floats, tokens.ndim == 3)[:, keep])

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        if self.ranks.size > 1:
            given = dict(enumerate((input_ids, attention_mask, position_ids, inputs_embeds, labels, logits_to_keep)))
            first = self.ranks.first_inputs(given, self.device).values()
            input_ids, attention_mask, position_ids, inputs_embeds, labels, logits_to_keep = first
        tokens = input_ids if inputs_embeds is None else inputs_embeds.detach().float()
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise BadInput("give exactly one of input_ids and inputs_embeds")
        width = () if inputs_embeds is None else (self.config.hidden_size,)
        if tokens.ndim < 2 or tokens.shape[2:] != width or tokens.numel() == 0:
            raise BadInput(f"the input has shape {list(tokens.shape)}; it must be a batch of sequences, none empty")
        for x in (tokens, attention_mask, position_ids):
            if x is not None and x.device != self.device:
                raise BadInput(f"an input is on {x.device}, but the model is on {self.device}")
        if output_attentions:
            raise BadInput("output_attentions is unsupported: the kernels never hold the whole matrix")
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config) if torch.compiler.is_compiling() else self.new_cache()

        past = 0 if cache is None else int(cache.get_seq_length())
        check_context(self.config, past + tokens.shape[1])
        mask, positions = _mask_and_positions(tokens, attention_mask, position_ids, past)
        keep = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        fields: dict[str, Any] = {CACHE: cache}
        if output_hidden_states:
            with _hidden_states(self.model) as states:
                logits = self._logits(tokens, mask, positions, cache, keep)
            fields["hidden_states"] = tuple(states)
        else:
            logits = self._logits(tokens, mask, positions, cache, keep)
        if labels is not None:
            fields["loss"] = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs
            )
        output = CausalLMOutputWithPast(logits=logits, **fields)
        return output.to_tuple() if return_dict is False else output
