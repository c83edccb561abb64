"""The SHA-256 of a tensor and of a dictionary, on which every other hash is built."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def start_digest(dtype: torch.dtype, shape: Iterable[int]) -> Any:
    """Over a line such as `float32[2,3]`. The tensor's bytes are to follow."""
    return hashlib.sha256(f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]\n".encode())


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Little-endian, in row order. Sparse tensors count as dense."""
    flat = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().flatten()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def tensor_digest(tensor: Tensor) -> str:
    (digest := start_digest(tensor.dtype, tensor.shape)).update(tensor_bytes(tensor))
    return digest.hexdigest()


def lines_digest(kind: str, lines: Iterable[str]) -> str:
    return hashlib.sha256("".join(f"{line}\n" for line in (kind, *lines)).encode()).hexdigest()


def map_digest(digests: Mapping[Any, str]) -> str:
    """Of a dictionary, from its values' digests."""
    return lines_digest("map", sorted(f"{json.dumps(key)} {digest}" for key, digest in digests.items()))


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    return map_digest({name: tensor_digest(tensor) for name, tensor in tensors.items()})
