import hashlib
import struct

import pytest
import torch

from samebits.verify import get_hash, hash_tensors

X = torch.arange(6.0).view(2, 3)


def test_the_documented_encoding():
    digest = hashlib.sha256(b"float32[2,3]\n" + struct.pack("<6f", *range(6))).hexdigest()
    assert get_hash(X) == get_hash(X.T.contiguous().T) == get_hash(X.numpy()) == get_hash(X.to_sparse_csr()) == digest
    assert hash_tensors([X, X]) == hashlib.sha256(f"list\n{digest}\n{digest}\n".encode()).hexdigest()
    assert get_hash({"x": X}) == hashlib.sha256(f'map\n"x" {digest}\n'.encode()).hexdigest()


def test_what_tells_values_apart():
    zero = torch.zeros(())
    values = [X, X.view(3, 2), X.view(torch.int32), X.bfloat16(), X[:, 0], X[:0], X > 1, zero, -zero, zero[None]]
    values += [[X], [[X]], [X, zero], [zero, X], {"a": X}, {"b": X}, None, 1, "1", [], {}]
    assert len({get_hash(value) for value in values}) == len(values)
    assert get_hash({"a": X, "b": None}) == get_hash({"b": None, "a": X})


def test_a_module_includes_its_buffers():
    module = torch.nn.Linear(2, 2)
    module.register_buffer("hidden", X.clone(), persistent=False)
    before = get_hash(module)
    module.hidden[0, 0] = 1
    assert get_hash(module) != before


def test_unknown_things_are_not_skipped():
    with pytest.raises(TypeError, match="object"):
        get_hash([object()])
