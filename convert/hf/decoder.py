"""`model.model`: the decoder, which also answers the calls that transformers' `LlamaModel` answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ...sparse_ops import BadInput
from ...sparse_ops.batch import Batch, sequence_lengths
from ...sparse_ops.cache import CachedSequence
from ...sparse_ops.engine.stepper import Stack, Stepper
from ...sparse_ops.model.architecture import Architecture
from ...sparse_ops.model.decoder import Attention, Decoder
from ...sparse_ops.model.modules import Embedding, Linear, Weighted
from ...sparse_ops.parallel.ranks import Ranks
from ...sparse_ops.parallel.split import SplitMatrix
from ..checkpoint.config import SamebitsConfig, has_field
from . import inputs
from .caches import FloatCache, QuantisedCache

# transformers renamed it within version 5.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def _selected(states: list[Tensor], wanted: Any) -> tuple[Tensor | None, ...]:
    """`output_hidden_states` may give an index, or several."""
    if wanted is True:
        return tuple(states)
    indices = [wanted] if isinstance(wanted, int) else list(wanted)
    return tuple(x if i in indices or i - len(states) in indices else None for i, x in enumerate(states))


def as_asked(output: Any, options: dict[str, Any], config: SamebitsConfig) -> Any:
    return output if inputs.setting("return_dict", options, config) in (None, True) else output.to_tuple()


def count_parameters(model: nn.Module, only_trainable: bool, exclude_embeddings: bool) -> int:
    """As the base model counts them: a layer has m·n, however few values it stores."""
    sizes: dict[Any, int] = {x: x.numel() for x in model.parameters() if x.requires_grad or not only_trainable}
    for layer in () if only_trainable else model.modules():
        if isinstance(layer, Weighted):
            sizes[layer.matrices()[0]] = layer.m * layer.n  # by matrix, so that a tied one counts once
        if isinstance(layer, Linear) and layer.bias is not None:
            sizes[layer.bias] = layer.m
        if isinstance(layer, Attention) and layer.sinks is not None:
            sizes[layer.sinks] = len(layer.sinks)
    for layer in model.modules() if exclude_embeddings else ():
        if isinstance(layer, Embedding | nn.Embedding):
            sizes.pop(layer.matrix if isinstance(layer, Embedding) else layer.weight, None)
    return sum(sizes.values())


class SamebitsModel(Decoder):
    def __init__(self, config: SamebitsConfig, architecture: Architecture, parts: Decoder) -> None:
        super().__init__(**dict(parts.named_children()) | {"layers": list(parts.layers)})  # type: ignore[arg-type]
        self.config, self.vocab_size, self.padding_idx = config, config.vocab_size, config.pad_token_id
        self.ranks = next((x.split.ranks for x in self.modules() if isinstance(x, SplitMatrix)), Ranks())
        self.architecture = architecture
        self.as_converted = {key: vars(config).get(key) for key in inputs.READ_AT_A_CALL if has_field(config, key)}
        self._stepper = Stepper()

    @property
    def device(self) -> torch.device:
        return self.rotary_emb.frequencies.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def get_decoder(self) -> nn.Module:
        return self

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def set_input_embeddings(self, value: Any) -> None:
        self.embed_tokens = value

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return count_parameters(self, only_trainable, exclude_embeddings)

    def new_cache(self, layers: int | None = None) -> QuantisedCache:
        heads = self.architecture.kv_heads, self.architecture.head_dim
        count = layers or self.config.num_hidden_layers
        return QuantisedCache([*self.architecture.windows, *[None] * count][:count], *heads, self.device)

    def of_first_rank(self, *values: Any) -> Sequence[Any]:
        if self.ranks.size == 1:
            return values
        return list(self.ranks.first_inputs(dict(enumerate(values)), self.device).values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if args[1:] and isinstance(args[1], Batch):
            return super().forward(*args, **kwargs)
        return self._as_transformers(*args, **kwargs)

    def _as_transformers(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        **options: Any,
    ) -> Any:
        given = self.of_first_rank(input_ids, attention_mask, position_ids, inputs_embeds)
        options["use_cache"], cache = use_cache, past_key_values if cache is None else cache
        hidden, fields = answer(self, None, self._stepper, given, cache, 0, options)
        return as_asked(BaseModelOutputWithPast(last_hidden_state=hidden, **fields), options, self.config)


def answer(
    decoder: SamebitsModel,
    head: nn.Module | None,
    stepper: Stepper,
    given: Sequence[Any],
    cache: Cache | None,
    logits_to_keep: Any,
    options: dict[str, Any],
) -> tuple[Tensor, dict[str, Any]]:
    """The logits, or without a head the last hidden states; and the output's other fields.

    `given` is input_ids, attention_mask, position_ids and inputs_embeds.
    """
    config, device, model = decoder.config, decoder.device, decoder.architecture
    ids, given_mask, given_positions, embeds = given
    inputs.check_options(options, config, decoder.training)
    inputs.check_unchanged(config, decoder.as_converted)
    inputs.check_tensors(
        device, input_ids=ids, attention_mask=given_mask, position_ids=given_positions, inputs_embeds=embeds
    )
    tokens = inputs.tokens_of(ids, embeds, config)
    if cache is None and inputs.setting("use_cache", options, config):
        cache = DynamicCache(config=config) if torch.compiler.is_compiling() else decoder.new_cache()
    elif cache is not None and not isinstance(cache, Cache):
        raise BadInput(f"the cache is a {type(cache).__name__}; it must be a transformers Cache")

    past = 0 if cache is None else int(cache.get_seq_length())
    mask = inputs.mask_of(given_mask, tokens, past)
    positions = inputs.positions_of(given_positions, mask, tokens, past)
    may_be_packed = given_positions is not None and given_mask is None and cache is None  # transformers' rule
    starts = inputs.packed_starts(positions) if may_be_packed else None
    inputs.check_boundaries(options, starts, tokens)
    inputs.check_length(config, past + tokens.shape[1], mask, starts)

    stack, keep = Stack(decoder, head, vars(config)["num_hidden_layers"]), inputs.keep_of(logits_to_keep, tokens)
    wanted = inputs.setting("output_hidden_states", options, config)
    states: list[Tensor] | None = [] if wanted else None
    if isinstance(cache, QuantisedCache):
        counts = dict.fromkeys(cache.sequences_for(len(tokens), model.kv_heads, model.head_dim), tokens.shape[1])
        output = stepper(stack, tokens, Batch(positions, mask), cache.store, counts, keep, states)
    elif cache is None and not torch.compiler.is_compiling():  # a scratch cache lets the step run as one call
        lengths = [tokens.shape[1]] * len(tokens) if starts is None else sequence_lengths(starts)
        counts, store = {CachedSequence(): x for x in lengths}, decoder.new_cache(len(model.blocks)).store
        output = stepper(stack, tokens, Batch(positions, mask), store, counts, keep, states)
    else:
        held = None if cache is None else FloatCache(cache, model.head_dim, past).extended
        output = stack.run(tokens, Batch(positions, mask, starts=starts, past=held), keep, states)
    fields: dict[str, Any] = {CACHE: cache}
    if states is not None:
        normed = states.pop()
        if inputs.setting("tie_last_hidden_states", options, config) in (None, True):
            states[-1] = normed
        fields["hidden_states"] = _selected(states, wanted)
    return output, fields
