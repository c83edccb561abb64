"""The transformers face of an exact model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...sparse_ops import BadInput, Damaged, DenseLinear
from ...sparse_ops.cache import CachedSequence, KVCache
from ...sparse_ops.engine.model import Model
from ...sparse_ops.engine.stepper import Stepper
from ...sparse_ops.model.exact import Exact
from ...sparse_ops.model.modules import Embedding
from ...sparse_ops.parallel.ranks import Ranks
from .. import hub
from ..checkpoint import storage
from ..checkpoint.assemble import TakeMatrix, assemble, named_tensors, take_matrix
from ..checkpoint.config import SamebitsConfig, read_config, stored_config
from ..checkpoint.layout import architecture, check_context
from ..checkpoint.opening import FILES
from ..checkpoint.shares import read_share
from ..checkpoint.writing import write_checkpoint
from ..staging import staged_folder
from ..staging.kinds import SAVED_MODEL
from . import options as settle
from .caches import QuantisedCache
from .decoder import CACHE, SamebitsModel, answer, as_asked, count_parameters
from .inputs import LOSS_OPTIONS


def _is_plain(x: Any) -> bool:
    """Unlike a streamer or a cache, which belongs to its process."""
    return all(map(_is_plain, x)) if type(x) is list else isinstance(x, Tensor | int | float | str)


class SamebitsForCausalLM(PreTrainedModel, GenerationMixin, Exact):
    config: SamebitsConfig
    base_model_prefix = "model"
    _can_compile_fullgraph = True
    folder: Path | None = None  # that it was loaded from, where its tokenizer is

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
        decoder, head = assemble(layout := architecture(config), tensors, take)
        self.model, self.lm_head = SamebitsModel(config, layout, decoder), head
        self.ranks: Ranks = self.model.ranks
        self.vocab_size = config.vocab_size
        self._stepper = Stepper()
        self.loss_type = "ForCausalLM"
        if generation is not None:
            self.generation_config = generation
        self.post_init()
        self.eval()

    def init_weights(self) -> None:
        """They came with the tensors."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        """Checks every tensor against its SHA-256. With `tp_plan="auto"`, each rank gets its share."""
        if args or pretrained_model_name_or_path is None:
            raise BadInput("from_pretrained takes a checkpoint's folder or hub name, and then only named options")
        for name in ("dtype", "torch_dtype"):
            settle.warn_unless_float32(options.pop(name, None))
        device, ranks = settle.take_device(options), settle.take_ranks(options)
        ranks.take(device)
        hub_options = {key: x for key in settle.HUB_OPTIONS if (x := options.pop(key, None)) is not None}
        inside, with_info = options.pop("subfolder", None) or "", options.pop("output_loading_info", False)
        patterns = [str(Path(inside, pattern)) for pattern in FILES]
        folder = ranks.together(partial(hub.resolve, pretrained_model_name_or_path, patterns, **hub_options)) / inside
        stored = ranks.together(partial(read_config, folder))
        generation = ranks.from_first(partial(hub.read_generation_config, folder))
        config, generation = settle.take_configs(options, stored, generation)
        settle.finish_loading(options)
        tensors, take = (
            read_share(folder, ranks, architecture(config))
            if ranks.size > 1
            else (storage.read_tensors(folder), take_matrix)
        )
        config.name_or_path, config.dtype = str(pretrained_model_name_or_path), torch.float32
        try:
            model = ranks.together(partial(cls, config, tensors, generation, take))
        except BadInput as error:
            raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
        model.folder = folder.absolute()
        model = model if device.type == "cpu" else model.to(device)
        # Anything that these could list has been refused.
        info: dict[str, Any] = {f"{kind}_keys": set() for kind in ("missing", "unexpected", "mismatched")}
        return (model, info | {"error_msgs": []}) if with_info else model

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        push_to_hub: bool = False,
        **options: Any,
    ) -> None:
        """As in transformers, it replaces a checkpoint that is there, and keeps other files, such as a tokenizer's."""
        settle.check_saving(
            options | {"state_dict": state_dict, "push_to_hub": push_to_hub}, self.get_memory_footprint()
        )
        if is_main_process:
            tensors = named_tensors(self)
            # A model with foreign modules in it, or with a changed config, would not load again.
            assemble(architecture(stored_config(self.config.to_dict())), dict(tensors))
            with staged_folder(save_directory, True, SAVED_MODEL) as folder:
                write_checkpoint(folder, self.config, self.generation_config, [tensors], {})

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        probe = fn(torch.zeros(1, dtype=torch.float32, device=self.device))
        settle.warn_unless_float32(probe.dtype)
        if probe.device != self.device:
            for owner in (self, self.model):
                owner._stepper.forget()
        return super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def new_cache(self) -> QuantisedCache:
        return self.model.new_cache()

    def logits(self, ids: Tensor, **options: Any) -> Tensor:
        """Whatever outputs the config asks for. It keeps no cache, unless it is given one."""
        return self(
            ids.to(self.device), use_cache=False, return_dict=True, output_hidden_states=False, **options
        ).logits

    def check_unmodified(self) -> None:
        """Refuses a model that an export, which knows only our modules and runs them all, would not be."""
        for name, module in self.named_modules():
            if not isinstance(module, Exact | torch.nn.ModuleList) or "forward" in vars(module):
                raise BadInput(f"{name} is not one of samebits' own modules, so an export would lose it")
        if self.config.num_hidden_layers != len(self.model.layers):
            raise BadInput(f"the config's num_hidden_layers is no longer the model's {len(self.model.layers)}")

    def step(self, cache: KVCache, tokens: Mapping[CachedSequence, Sequence[int]], every: bool = False) -> list[Tensor]:
        """Adds any number of tokens to each sequence, in one pass with no padding.

        It gives each sequence's logits [tokens, vocabulary]: for its last token, or for `every` new one.
        """
        if not isinstance(cache, KVCache):
            raise BadInput("a step takes the store of a cache, as in model.new_cache().store")
        cache.check_heads(self.model.architecture.kv_heads, self.model.architecture.head_dim)
        if not tokens or not all(isinstance(ids, Sequence) and ids for ids in tokens.values()):
            raise BadInput("a step needs a sequence, and a list of at least one token for each")
        if odd := [x for x in chain(*tokens.values()) if type(x) is not int or not 0 <= x < self.vocab_size]:
            raise BadInput(f"token id {odd[0]!r} is not an int within the vocabulary of {self.vocab_size}")
        check_context(self.config, max(sequence.length + len(ids) for sequence, ids in tokens.items()))
        layout = replace(
            self.model.architecture, blocks=self.model.architecture.blocks[: self.config.num_hidden_layers]
        )
        rows = [len(ids) if every else 1 for ids in tokens.values()]
        return list(Model(self.model, self.lm_head, layout, self._stepper).step(cache, tokens, rows))

    def for_engine(self) -> Model:
        """On the same modules, which must not change while it is in use."""
        return Model(self.model, self.lm_head, self.model.architecture)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return count_parameters(self, only_trainable, exclude_embeddings)

    def set_attn_implementation(self, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        settle.check_attention(attn_implementation)

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        raise BadInput("a samebits model has no gradients; train it with `samebits finetune`")

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        embedding = self.get_input_embeddings()
        if not self.config.tie_word_embeddings:
            return
        if not isinstance(embedding, Embedding):
            raise BadInput("the head cannot be tied to an embedding that is not ours; use set_output_embeddings")
        if getattr(self.lm_head, "matrix", None) is not embedding.matrix:
            self.lm_head = DenseLinear(embedding.matrix)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        rows, multiple = self.config.vocab_size, pad_to_multiple_of or 1
        if -(-(rows if new_num_tokens is None else new_num_tokens) // multiple) * multiple != rows:
            raise BadInput(f"the vocabulary stays at {rows} tokens; resize the base model, and convert it again")
        return self.get_input_embeddings()

    def generate(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.size > 1:  # all must draw the same tokens, and stop at the same one
            plain = {key: x for key, x in kwargs.items() if _is_plain(x)}
            generator = torch.cuda if self.device.type == "cuda" else torch
            generator.set_rng_state(self.ranks.from_first(generator.get_rng_state))
            kwargs |= self.ranks.first_inputs(plain | {"inputs": inputs}, self.device)
            inputs = kwargs.pop("inputs")
        settings = (kwargs.get("generation_config"), *args[:1], self.generation_config)
        exits_early = kwargs.get("assistant_early_exit") or any(getattr(x, "assistant_early_exit", 0) for x in settings)
        model = self._with_own_config() if exits_early else self  # transformers edits the config for each draft
        with model._stepper.unchanged(model.model, model.lm_head):
            return GenerationMixin.generate(model, inputs, *args, **kwargs)  # type: ignore[arg-type]

    def _with_own_config(self) -> Self:
        """A twin on the same modules, whose config no other thread reads."""
        twin, decoder = copy.copy(self), copy.copy(self.model)
        twin.config = decoder.config = copy.copy(self.config)
        twin._modules, twin._stepper = self._modules | {"model": decoder}, Stepper()
        return twin

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: Any, generation_mode: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = model_kwargs.get(CACHE)
        result = super()._prepare_cache_for_generation(  # type: ignore[misc]
            generation_config, model_kwargs, generation_mode, *args, **kwargs
        )
        if given is None and type(model_kwargs.get(CACHE)) is DynamicCache:
            model_kwargs[CACHE] = self.new_cache()
        is_guessing = generation_config.is_assistant or generation_mode == "assisted_generation"
        if is_guessing and isinstance(model_kwargs.get(CACHE), QuantisedCache):
            model_kwargs[CACHE].activate_past_recording()
        return result

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
        """For a static cache, `generate` would otherwise expand the mask to four dimensions."""
        return attention_mask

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
        options = kwargs | {"use_cache": use_cache, "return_dict": return_dict}
        options |= {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        *given, labels, logits_to_keep = self.model.of_first_rank(
            input_ids, attention_mask, position_ids, inputs_embeds, labels, logits_to_keep
        )
        cache = past_key_values if cache is None else cache
        logits, fields = answer(self.model, self.lm_head, self._stepper, given, cache, logits_to_keep, options)
        if labels is not None:
            loss_options = {name: kwargs[name] for name in LOSS_OPTIONS if name in kwargs}
            fields["loss"] = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, **loss_options
            )
        return as_asked(CausalLMOutputWithPast(logits=logits, **fields), options, self.config)
