"""Seeded operations and a small model, against pinned hashes, on every back end present."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.onnx import export_onnx
from ..convert.synthetic import GROUPED, MIXTURE, SHAPES, seeded_codes, seeded_grouped, seeded_model
from ..sparse_ops import BadInput, Sampler, formats, seeded
from ..sparse_ops.arithmetic import GELU, PLAIN, Curve, Scoring
from ..sparse_ops.backends.table import BACKENDS, TRITON, repeats_reference
from ..sparse_ops.batch import Batch
from ..sparse_ops.devices import devices_present
from ..sparse_ops.dispatch import Backend
from ..sparse_ops.formats.packed import Packed
from ..sparse_ops.model.rope import make_rotary
from .hashes import get_hash
from .inputs import seeded_ids
from .pinned import PINNED
from .runners import model_runners
from .runtime import export_runners

BYTE_BITS = (2, 3, 4, 5, 6, 8)

Calls = list[tuple[str, tuple[Any, ...]]]  # each a back end's method and its arguments


@dataclass(frozen=True)
class Check:
    case: str
    runner: str
    hash: str

    @property
    def expected(self) -> str:
        return PINNED[self.case]

    @property
    def ok(self) -> bool:
        return self.hash == self.expected


def _activations(*shape: int) -> Tensor:
    """Vectors of very different sizes; the second is zero."""
    x = seeded.uniform(shape, f"x{shape}")
    sizes = torch.tensor([1, 0, 2.0**-45, 2.0**40, 30, 2.0**-8])
    return x * x * x * sizes[torch.arange(shape[-2]) % len(sizes), None]


def _linear(sparse: bool, bits: int) -> Calls:
    weight = seeded.uniform((101, 777), "weight", 0.3 if sparse else 1.0)
    weight[5] = 0
    return _products(formats.quantise(weight, sparse, bits))


def _products(*matrices: Packed) -> Calls:
    bias = seeded.uniform((101,), "bias")
    return [
        ("linear", (_activations(tokens, 777), matrix, bias if tokens == 5 else None))
        for matrix in matrices
        for tokens in (1, 5, 70)
    ]


def _attention(scoring: Scoring = PLAIN) -> Calls:
    mask = (torch.arange(70) >= torch.tensor([[0], [37]])) & (torch.arange(70) != 50)
    k, v = seeded.uniform((2, 70, 80), "k") * 4, _activations(2, 70, 80)
    return [
        ("attend", (seeded.uniform((2, queries, 240), "q") * 4, k, v, Batch(None, mask), 0, 40, scoring))
        for queries in (1, 70)
    ]


def _indexed() -> Calls:
    """Five experts of 19 rows, of which a token takes two. Some routes name an expert that is not there."""
    weight, bias = seeded.uniform((95, 300), "experts", 0.4), seeded.uniform((95,), "bias")
    matrices = [formats.quantise(weight, sparse, bits) for sparse, bits in ((False, 16), (False, 8), (True, 16))]
    matrices += [seeded_codes(95, 300, 4, "codes"), seeded_grouped(95, 300, "4 32 offsets blocks", "codes")]
    calls: Calls = []
    for matrix, (tokens, width) in product(matrices, ((1, 300), (3, 600), (30, 300))):
        routes = (seeded.integers((1, tokens, 4), 6, "routes") - 1).float()
        calls.append(("indexed", (_activations(1, tokens, width), routes, matrix, bias if tokens > 1 else None, 5)))
    return calls


def operation_cases() -> dict[str, Calls]:
    x, other = _activations(2, 7, 520), seeded.uniform((2, 7, 520), "other")
    yarn = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 4.0, "original_max_position_embeddings": 4096}
    rotary = make_rotary(yarn, 52, 16384)
    ids = seeded.integers((2, 7), 9, "ids")
    tables = [formats.quantise(seeded.uniform((9, 520), "table"), False, bits) for bits in (16, 8)]
    return {
        "embed": [("embed", (ids, table)) for table in tables],
        "sparse product": _linear(True, 16),
        "sparse product, 8 bits": _linear(True, 8),
        "dense product": _linear(False, 16),
        "dense product, 8 bits": _linear(False, 8),
        "embed, low bits": [("embed", (ids, seeded_codes(9, 520, bits, "table"))) for bits in BYTE_BITS],
        "product, low bits": _products(*(seeded_codes(101, 777, bits, "codes") for bits in BYTE_BITS)),
        "embed, others' codes": [
            ("embed", (ids, seeded_grouped(9, 520, x, "table"))) for x in GROUPED if "reordered" not in x
        ],
        "product, others' codes": _products(*(seeded_grouped(101, 777, kind, "codes") for kind in GROUPED)),
        "sparse product, FP8": _products(formats.SparseFp8.quantise(seeded.uniform((101, 777), "weight", 0.5))),
        "norm": [("rms_norm", (x, other[0, 0], torch.tensor([1e-5])))],
        "norm of each head": [("head_norm", (x, other[0, 0, :52], torch.tensor([1e-5])))],
        "rotary": [("rotary", (seeded.integers((2, 7), 2**17, "places"), rotary.frequencies, rotary.amplitude))],
        "rotate": [("rotate", (x, other[..., :52]))],
        "gate": [("gate", (x, other))],
        "add": [("add", (x, other))],
        "attend": _attention(),
        "attend in a window": _attention(Scoring(window=19)),
        "attend with a cap and sinks": _attention(Scoring(33, torch.tensor([7.0]), other[0, 0, :6] * 9)),
        "rotate a part": [("rotate", (x, other[..., :36], 52))],
        "other gates": [("gate", (x, other * 9, torch.tensor(c))) for c in (GELU, Curve(1.702, 0.0, 7.0, 1.0))],
        "scale": [("scale", (x, torch.tensor([0.22])))],
        "cap": [("cap", (x, torch.tensor([30.0])))],
        "columns": [("columns", (x, 77, 300))],
        "route": [("route", (y[..., :70], 5, among)) for y in (x, (other * 4).round()) for among in (5, 70)],
        "indexed product": _indexed(),
        "mix": [("mix", (x, other[..., :10].abs()))],
    }


def moved(x: Any, device: str) -> Any:
    if isinstance(x, Batch | Scoring):
        return type(x)(*(moved(field, device) for field in x))
    return x.to(device) if isinstance(x, Tensor | Packed) else x


def hash_calls(calls: Calls, backend: Backend, device: str = "cpu") -> str:
    return get_hash([getattr(backend, method)(*(moved(x, device) for x in arguments)) for method, arguments in calls])


def small_model() -> SamebitsForCausalLM:
    return seeded_model(SHAPES["small"], sparsity=0.5)


def _interpreter() -> Backend | None:
    """The Triton kernels on the CPU, if TRITON_INTERPRET asks for them."""
    if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on", "yes", "y"):
        return None
    try:
        return TRITON.make()
    except ModuleNotFoundError as error:
        raise BadInput(f"TRITON_INTERPRET is set, but {error.name} is not installed") from error


def run_selftest() -> Iterator[Check]:
    interpreter = _interpreter()
    devices = ["cpu"] if interpreter else devices_present()
    backends = {f"{x.name} on {place}": (x.make(), place) for place in devices for x in BACKENDS if x.runs_on(place)}
    backends |= {"Triton's interpreter": (interpreter, "cpu")} if interpreter else {}
    for case, calls in operation_cases().items():
        for name, (backend, device) in backends.items():
            if not repeats_reference(backend, calls[0][0]):
                yield Check(case, name, hash_calls(calls, backend, device))

    sampler, logits = Sampler(temperature=0.8, top_k=200, top_p=0.95, seed=1), seeded.uniform((1000,), "logits") * 4
    yield Check("sampling", "sampler", get_hash([sampler(logits, step) for step in range(32)]))

    for name, model in (("model", small_model()), ("mixture", seeded_model(MIXTURE, sparsity=0.5))):
        yield Check(f"{name} weights", "conversion", get_hash(model))
        with TemporaryDirectory(prefix="samebits-") as folder:
            for runner in (*model_runners(model, devices), *export_runners(export_onnx(model, folder), model)):
                (logits,), _ = runner.run(seeded_ids(model.config.vocab_size))
                yield Check(f"{name} logits", f"{runner.name} on {runner.device}", get_hash(logits))
