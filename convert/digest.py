"""The SHA-256 of one tensor, on which every other hash is built."""

import hashlib
import json
from collections.abc import Mapping

import torch
from torch import Tensor


def tensor_digest(tensor: Tensor) -> str:
    """Over a line such as `float32[2,3]`, then the little-endian bytes in row order. Sparse tensors count as dense."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    digest = hashlib.sha256(f"{str(dense.dtype).removeprefix('torch.')}[{','.join(map(str, dense.shape))}]\n".encode())
    flat = dense.flatten()
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    """What `verify.get_hash` gives for the same dictionary."""
    lines = sorted(f"{json.dumps(name)} {tensor_digest(tensor)}\n" for name, tensor in tensors.items())
    return hashlib.sha256("".join(["map\n", *lines]).encode()).hexdigest()
