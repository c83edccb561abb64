"""A `cuda:0` for machines without one, on which the code around the kernels can run.

Its tensors are in host memory, but say that they are on the GPU, and may not meet the host's as CUDA's may not. The
Triton back end runs up to each launch, and the native kernels give the result. A backward pass is not watched.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from weakref import WeakSet

import pytest
import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from triton_backend import Triton

from samebits.sparse_ops import Native
from samebits.sparse_ops.backends import table
from samebits.sparse_ops.backends.gpu import eager
from samebits.sparse_ops.dispatch import Backend

GPU = torch.device("cuda", 0)
DESCRIPTION = {"device": GPU, "is_cuda": True, "is_cpu": False}
MAY_MIX = {"copy_", "expand_as", "view_as", "_has_compatible_shallow_copy_type", "__set__"}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}
unwatched = torch._C.DisableTorchFunction
STATISTICS = Counter()
held = WeakSet()  # the storages that are on the GPU


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def storage(x):
    with unwatched():
        return (x if x.layout == torch.strided else x._values() if x.is_sparse else x.values()).untyped_storage()


def is_there(x):
    return storage(x) in held


def put_there(tree):
    held.update(map(storage, tensors_in(tree)))
    STATISTICS["allocation.all.allocated"] += 1
    return tree


def names_gpu(x):
    return isinstance(x, str | torch.device) and str(x).startswith("cuda")


def moved(x, *how, **options):
    """`Tensor.to`."""
    places = [y for y in (*how[:1], options.get("device")) if isinstance(y, str | torch.device | Tensor)]
    goes = is_there(x) if not places else is_there(places[0]) if isinstance(places[0], Tensor) else names_gpu(places[0])
    how, options = tree_map(lambda y: "cpu" if names_gpu(y) else y, (how, options))
    result = x.to(*how, **options) if goes == is_there(x) else x.to(*how, **options).clone()
    return put_there(result) if goes else result


def check_mixing(name, first, given):
    """A host tensor may be a lone number, or index one on the GPU."""
    on_host = [x for x in given if not is_there(x) and x.ndim]
    is_indexed = name in ("__getitem__", "__setitem__") and is_there(first)
    if on_host and not is_indexed and name not in MAY_MIX and any(is_there(x) for x in given):
        raise RuntimeError(f"{name} found tensors on two devices, cuda:0 and cpu")


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, dict(options or {})
        if name in ("to", "cuda", "cpu"):
            return moved(*arguments, **options) if name == "to" else moved(arguments[0], name)
        given = tensors_in(arguments[0] if name == "__deepcopy__" else (arguments, options))
        there = any(map(is_there, given))
        if name == "__get__" and there and function.__self__.__name__ in DESCRIPTION:
            return DESCRIPTION[function.__self__.__name__]
        if there and name in ("numpy", "__array__") and not options.get("force"):
            raise TypeError("a tensor on cuda:0 cannot be a NumPy array")
        if there and name in PRODUCTS and not given[0].is_floating_point():
            raise RuntimeError("CUDA has no matrix product of integers")
        check_mixing(name, given and given[0], given)
        if options.get("device") is not None and name != "_parse_to":
            there = names_gpu(options["device"])
            options["device"] = "cpu" if there else options["device"]
        if there and name in PRODUCTS and given[0].is_sparse_csr:  # the host has none in float16
            arguments = [x.to_dense() for x in arguments]
        result = function(*arguments, **options)
        if there and name not in MAY_MIX:
            put_there(list(result) if isinstance(result, tuple) else result)
        return result


class Kernels(Triton):
    def __getattribute__(self, name):
        launching = super().__getattribute__(name)
        if name.startswith("_") or name not in vars(Backend):
            return launching

        def operation(*arguments):
            with unwatched():
                result = put_there(getattr(Native(), name)(*arguments))
            assert launching(*arguments).shape == result.shape
            return result

        return operation


def check_launch(*arguments, **options):
    assert all(is_there(x) and x.is_contiguous() for x in tensors_in(arguments))


def place_of(saved):
    return "cuda:0" if saved in held else None


def restore(saved, place):
    if names_gpu(place):
        held.add(saved)
        return saved


def stand_ins():
    """For `torch.cuda`. A graph's work is done as it is captured, and takes a millisecond."""
    idle = SimpleNamespace(**dict.fromkeys(("record", "synchronize", "replay"), lambda: None), elapsed_time=lambda _: 1)
    answers = dict.fromkeys(("Event", "CUDAGraph", "current_stream"), idle)
    answers |= dict.fromkeys(("device_of", "graph"), nullcontext())
    answers |= dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated"), 0)
    answers |= dict.fromkeys(
        ("_lazy_init", "set_device", "reset_peak_memory_stats", "is_current_stream_capturing"), False
    )
    answers |= {"is_available": True, "device_count": 1, "get_device_capability": (9, 0), "get_device_name": "pretend"}
    answers |= {"get_device_properties": SimpleNamespace(L2_cache_size=0), "memory_stats": STATISTICS}
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


@contextmanager
def pretend_gpu():
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins().items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(
            torch.serialization, "_package_registry", [(0, place_of, restore), *torch.serialization._package_registry]
        )
        patch.setattr(triton.KernelInterface, "__getitem__", lambda kernel, grid: check_launch)
        patch.setattr(eager, "INTERPRETED", False)
        patch.setattr(eager, "Triton", Kernels)
        try:
            with Rules():
                yield
        finally:
            table.default_backend.cache_clear()
