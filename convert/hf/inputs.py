"""The arguments of a transformers call, as the decoder takes them. Each is used or refused."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.arithmetic import MAX_KEYS
from ...sparse_ops.batch import sequence_lengths
from ..checkpoint.config import SamebitsConfig
from ..checkpoint.layout import check_context, context_limit

NO_ATTENTIONS = "output_attentions is unsupported: the kernels never hold the whole matrix"
LOSS_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
# What tokenizers, collators and `generate` pass along, and transformers' own Llama does not read either.
PASSENGERS = (
    "token_type_ids",
    "special_tokens_mask",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "length",
    "cache_position",
    "max_length_q",
    "max_length_k",
    "tokenizer",
    "assistant_tokenizer",
)
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
SETTINGS = ("use_cache", "return_dict", "output_hidden_states", "tie_last_hidden_states", "is_causal")
# transformers reads these in the config at each call.
READ_AT_A_CALL = ("sliding_window", "layer_types", "final_logit_softcapping", "logits_scaling", "output_router_logits")
KNOWN = frozenset((*LOSS_OPTIONS, *PASSENGERS, *BOUNDARIES, *SETTINGS))


def setting(name: str, options: dict[str, Any], config: SamebitsConfig) -> Any:
    """The call's, or else the config's. It reads the config's dictionary: an attribute costs microseconds."""
    given = options.get(name)
    return vars(config).get(name) if given is None else given


def check_options(options: dict[str, Any], config: SamebitsConfig, training: bool) -> None:
    attentions = options.get("output_attentions")
    if config.output_attentions if attentions is None else attentions:
        raise BadInput(NO_ATTENTIONS)
    if setting("is_causal", options, config) not in (None, True):
        raise BadInput("is_causal=False is unsupported: the kernels' attention is always causal")
    if training and config.attention_dropout:
        raise BadInput("attention_dropout is unsupported in training mode; call model.eval()")
    for name, value in options.items():
        if name not in KNOWN and value is not None and value is not False:
            raise BadInput(f"the model takes no argument '{name}'")


def check_unchanged(config: SamebitsConfig, as_converted: dict[str, Any]) -> None:
    for key, value in as_converted.items():
        if (vars(config).get(key) or None) != (value or None):
            raise BadInput(f"the config's {key} was set, but the model cannot change that once it is converted")


def check_tensors(device: torch.device, **tensors: Any) -> None:
    for name, x in tensors.items():
        if x is None:
            continue
        if not isinstance(x, Tensor):
            raise BadInput(f"{name} is a {type(x).__name__}; it must be a tensor")
        if x.device != device:
            raise BadInput(f"an input is on {x.device}, but the model is on {device}")


def tokens_of(input_ids: Tensor | None, inputs_embeds: Tensor | None, config: SamebitsConfig) -> Tensor:
    """Ids [batch, length], or embeddings [batch, length, width]."""
    tokens = input_ids if inputs_embeds is None else inputs_embeds.detach().float()
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise BadInput("give exactly one of input_ids and inputs_embeds")
    width = () if inputs_embeds is None else (config.hidden_size,)
    if tokens.ndim < 2 or tokens.shape[2:] != width or tokens.numel() == 0:
        raise BadInput(f"the input has shape {list(tokens.shape)}; it must be a batch of sequences, none empty")
    if inputs_embeds is not None and not inputs_embeds.is_floating_point():
        raise BadInput(f"inputs_embeds must be floats, not {inputs_embeds.dtype}")
    return tokens


def mask_of(mask: Tensor | None, tokens: Tensor, past: int) -> Tensor | None:
    """int64 [batch, past + length], zero at padding. As in transformers, any other value is a real token."""
    batch, keys = tokens.shape[0], past + tokens.shape[1]
    if mask is None:
        return None
    if mask.shape != (batch, keys):
        if mask.ndim != 2 or mask.shape[0] != batch or mask.shape[1] < keys:
            raise BadInput(f"attention_mask has shape {list(mask.shape)}; it must be [{batch}, {keys}]")
        mask = mask[:, :keys]  # a static cache's may cover its whole capacity
    return mask if mask.dtype == torch.int64 else mask.bool().long()


def positions_of(positions: Tensor | None, mask: Tensor | None, tokens: Tensor, past: int) -> Tensor:
    """int64 [batch, length]."""
    batch, length = tokens.shape[:2]
    if positions is None:
        if mask is not None:  # counted over real tokens, so that padding changes no bit
            return (mask.bool().cumsum(1)[:, past:] - 1).clamp(min=0)
        return torch.arange(past, past + length, device=tokens.device).expand(batch, length)
    if positions.shape != (batch, length):
        if positions.shape not in ((length,), (1, length)):
            raise BadInput(f"position_ids has shape {list(positions.shape)}; it must be [{batch}, {length}]")
        positions = positions.expand(batch, length)
    if positions.dtype == torch.int64:
        return positions
    if positions.is_floating_point() and not (positions.long().double() == positions.double()).all():
        raise BadInput("position_ids must be whole numbers; to scale them, convert a model with linear RoPE scaling")
    return positions.long()


def keep_of(logits_to_keep: Any, tokens: Tensor) -> slice | Tensor:
    if isinstance(logits_to_keep, int):
        return slice(-logits_to_keep, None)
    if isinstance(logits_to_keep, slice | Tensor):
        return logits_to_keep
    return slice(None) if logits_to_keep is None else torch.arange(tokens.shape[1])[logits_to_keep]


def packed_starts(positions: Tensor) -> Tensor | None:
    """Where each sequence starts, if a row may hold more than one. As in transformers, any step but +1 does."""
    starts = positions.diff(prepend=positions[:, :1]) != 1
    return starts if torch.compiler.is_compiling() or starts[:, 1:].any() else None


def check_boundaries(options: dict[str, Any], starts: Tensor | None, tokens: Tensor) -> None:
    """A collator's own account of a packed batch must agree with the sequences that will run."""
    for name in BOUNDARIES:
        if (given := options.get(name)) is None:
            continue
        lengths = [tokens.shape[1]] * len(tokens) if starts is None else sequence_lengths(starts)
        if name == "seq_idx":
            agrees = sequence_lengths(given.diff(prepend=given[:, :1] - 1) != 0) == lengths
        else:
            agrees = given.tolist() == [0, *accumulate(lengths)]
        if not agrees:
            raise BadInput(
                f"{name} does not describe the sequences that would run; for a packed batch, give position_ids "
                "that start again, use_cache=False, and no attention_mask"
            )


def check_length(config: SamebitsConfig, keys: int, mask: Tensor | None, starts: Tensor | None) -> None:
    """Each sequence must fit the model's context, from its first real token to its last."""
    if keys <= (limit := context_limit(config)) or limit == MAX_KEYS:
        return
    if starts is not None:
        keys = max(sequence_lengths(starts))
    elif mask is not None:
        real = mask != 0
        keys = int(((real.cumsum(1) > 0) & (real.flip(1).cumsum(1) > 0).flip(1)).sum(1).max())
    check_context(config, keys)
