"""A transformers cache as plain tensors, so that a step of `generate` can be a graph."""

from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ....sparse_ops import BadInput

States = list[list[Tensor]]  # each layer's keys and values in turn: of self-attention, and then of any cross-attention
MARK = "the cache"  # where it stood among the arguments or the results


def _parts(cache: Any) -> list[Any]:
    is_pair = type(cache) is EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def _states_of_part(part: Any) -> list[Tensor]:
    kinds = {type(part), *map(type, part.layers)} - {DynamicCache, DynamicLayer, DynamicSlidingWindowLayer}
    if kinds or part.offloading:
        found = f"a {min(x.__name__ for x in kinds)}" if kinds else "an offloaded cache"
        raise BadInput(f"a reproducible model keeps only a plain DynamicCache, not {found}; pass use_cache=False")
    filled = [layer for layer in part.layers if layer.is_initialized and layer.keys.ndim > 1]
    if any(layer.get_seq_length() != layer.keys.shape[-2] for layer in filled):
        raise BadInput("this cache has dropped tokens that left its window; start with an empty one")
    return [x for layer in filled for x in (layer.keys, layer.values)]


def states_of(cache: Any) -> States:
    return list(map(_states_of_part, _parts(cache)))


def holding(states: States, cache: Any = None) -> Any:
    """`cache` or a new one, with just these. A sliding layer keeps every token, and its mask hides the old ones."""
    if cache is None:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if len(states) == 2 else DynamicCache()
    for part, tensors in zip(_parts(cache), states, strict=True):
        part.layers = [DynamicLayer() for _ in tensors[::2]]
        for layer, keys, values in zip(part.layers, tensors[::2], tensors[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
    if len(states) == 2:
        cache.is_updated = dict.fromkeys(range(len(states[1]) // 2), True)
    return cache


def taken_out(tree: Any) -> tuple[Any, Any]:
    """With a mark in the place of its cache, and that cache or None."""
    leaves, layout = pytree.tree_flatten(tree, lambda x: isinstance(x, Cache))
    cache = next((x for x in leaves if isinstance(x, Cache)), None)
    return pytree.tree_unflatten([MARK if x is cache and x is not None else x for x in leaves], layout), cache


def put_back(tree: Any, cache: Any) -> Any:
    return pytree.tree_map_only(str, lambda x: cache if x == MARK else x, tree)


class WithStates(nn.Module):
    """A module whose cache goes in and comes out as `States`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self.shown_as = f"{type(module).__name__}, as its own methods call it"

    def forward(self, call: Any, states: States) -> tuple[Any, States]:
        args, kwargs = put_back(call, given := holding(states) if states else None)
        result, made = taken_out(self.module(*args, **kwargs))
        cache = given if made is None else made
        return result, [] if cache is None else states_of(cache)
