"""SHA-256 of tensors, nested outputs and modules."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils import ModelOutput

from ..convert.checkpoint.shares import module_digests
from ..convert.digest import lines_digest, map_digest, tensor_digest
from .guard.leaves import added_attributes, cache_states


def get_hash(value: Any) -> str:
    """Of a tensor's dtype, shape and raw bytes; of a module's parameters and buffers; or of any nesting of these."""
    if isinstance(value, dict | list | tuple | np.ndarray | int | float | str) and (added := added_attributes(value)):
        raise TypeError(f"cannot hash a {type(value).__name__} with the attribute '{min(added)}'; hash its parts")
    match value:
        case Tensor():
            return tensor_digest(value)
        case np.ndarray() | np.generic():
            return tensor_digest(torch.from_numpy(np.array(value, order="C")))
        case nn.Module():
            return map_digest(module_digests(value))
        case ModelOutput():  # by position, since transformers has renamed fields
            return get_hash(value.to_tuple())
        case Cache():
            return get_hash([list(states.values()) for states in cache_states(value)])
        case Mapping():
            return map_digest({key: get_hash(item) for key, item in value.items()})
        case list() | tuple():
            return lines_digest("list", map(get_hash, value))
        case None | bool() | int() | float() | str():
            return lines_digest("value", [json.dumps(value)])
    raise TypeError(f"cannot hash a {type(value).__name__}")


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Of the tensors in order."""
    return get_hash(list(tensors))
