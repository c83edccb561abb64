"""Every back end equals the reference, bit for bit, on every operation."""

import pytest
import torch
from helpers import assert_same
from hypothesis import example, given
from hypothesis import strategies as st
from onnx_backend import OnnxOperations
from triton_backend import DEVICE, TritonOperations, needs_gpu

from samebits.convert.synthetic import GROUPED, seeded_codes, seeded_grouped
from samebits.sparse_ops import Native, Reference, formats, seeded
from samebits.sparse_ops.arithmetic import GELU, PLAIN, Curve, Scoring
from samebits.sparse_ops.backends import table
from samebits.sparse_ops.backends.native import Program
from samebits.sparse_ops.backends.opaque import OPAQUE
from samebits.sparse_ops.batch import Batch
from samebits.sparse_ops.cache import CachedSequence, KVCache
from samebits.sparse_ops.dispatch import Backend, chosen_backend
from samebits.sparse_ops.formats.codes import Codes
from samebits.verify.runners import threads
from samebits.verify.selftest import BYTE_BITS, operation_cases


class Recorded:
    """Each operation as a `Program` of its own, in which all operands but the first are weights."""

    def __getattr__(self, operation):
        def run(x, *others):
            def forward(first, _):
                return getattr(chosen_backend.get(), operation)(first, *others)

            unused = KVCache([None], 1, 2, "cpu").reserve({CachedSequence(): 1}, (0,))
            program = Program(forward, x.shape[-1], unused.cache.paging)
            return program(Native(), x, torch.zeros(x.shape[:2]), None, unused)

        return run

    def attend(self, q, k, v, batch, layer, head_dim, scoring=PLAIN):
        def forward(x, own):
            return chosen_backend.get().attend(x, k, v, own, 0, head_dim, scoring)

        slots = batch.place(q, k, layer, head_dim, scoring.window)[0]
        program = Program(forward, q.shape[2], slots.cache.paging)
        every = torch.nn.functional.pad(q, (0, 0, k.shape[1] - q.shape[1], 0))  # a program has a query for each key
        return program(Native(), every, torch.zeros(k.shape[:2]), batch.mask, slots)[:, -q.shape[1] :]


LISTED = {entry.name: entry.make() for entry in table.BACKENDS if entry.runs_on("cpu")}
NATIVE = {name: x for name, x in LISTED.items() if isinstance(x, Native)}
BACKENDS = LISTED | {"program": Recorded(), "opaque": OPAQUE, "onnx": OnnxOperations(), "triton": TritonOperations()}
del BACKENDS[table.REFERENCE.name]
OPERATIONS = {name for name in vars(Backend) if not name.startswith("_")}


def backends_for(operation, but=()):
    """Triton's interpreter would take an hour over these, so it has its own cases, in gpu/test_interpreter.py."""
    names = [x for x in BACKENDS if not table.repeats_reference(BACKENDS[x], operation) and x not in but]
    covered.add(operation)
    return pytest.mark.parametrize("name", [pytest.param(x, marks=[needs_gpu] * (x == "triton")) for x in names])


covered = set()
sizes = st.sampled_from([0.0, 2.0**-140, 2.0**-70, 2.0**-41, 1e-6, 1.0, 50.0, 2.0**49])
widths = st.one_of(st.integers(1, 70), st.integers(500, 1400))


def agree(name, operation, *arguments):
    expected = getattr(Reference(), operation)(*arguments)
    assert expected.isfinite().all()
    assert_same(getattr(BACKENDS[name], operation)(*arguments), expected)


def activations(tokens, n, size, seed=0):
    x = seeded.uniform((1, tokens, n), seed)
    x[:, 1::5] **= 15
    x[:, 2::5] *= 0  # of both signs
    return x * size


@backends_for("linear")
@pytest.mark.parametrize("kind", [kind for kind in formats.FORMATS.values() if not issubclass(kind, formats.Int8)])
@given(
    m=st.integers(1, 230),
    n=widths,
    tokens=st.one_of(st.integers(1, 40), st.integers(60, 140)),
    density=st.sampled_from([0.0, 0.01, 0.3, 0.6, 1.0]),
    size=sizes,
    biased=st.booleans(),
)
@example(m=199, n=1025, tokens=290, density=0.3, size=1.0, biased=True)
@example(m=401, n=1025, tokens=1, density=0.3, size=1.0, biased=False)
def test_linear(name, kind, m, n, tokens, density, size, biased):
    weight = seeded.uniform((m, n), 1, density)
    weight[1::7] = 0
    bias = seeded.uniform((m,), 2) if biased else None
    agree(name, "linear", activations(tokens, n, size), kind.quantise(weight), bias)


@backends_for("linear")
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("tokens", [2, 34])
@pytest.mark.parametrize("every", [1, 256])
def test_the_worst_case_of_the_overflow_bound(name, sparse, tokens, every):
    """The widest row, parallel to its input, with each block's norm spread out or all in one column."""
    row = (torch.arange(2**17) % every == 0).float()
    matrix = formats.quantise(torch.stack([row, -row]), sparse)
    assert int((matrix.integers()[0].long() ** 2).sum()) > 0.999 * 2**39
    agree(name, "linear", torch.stack([row, -row] * (tokens // 2))[None], matrix, None)


@backends_for("linear")
@pytest.mark.parametrize("bits", BYTE_BITS)
@given(m=st.integers(1, 230), n=widths, tokens=st.integers(1, 70), size=sizes, biased=st.booleans())
@example(m=130, n=4200, tokens=290, size=1.0, biased=True)
@example(m=401, n=1025, tokens=1, size=1.0, biased=False)
def test_the_byte_rule(name, bits, m, n, tokens, size, biased):
    bias = seeded.uniform((m,), 2) if biased else None
    (matrix := seeded_codes(m, n, bits, "codes")).scales[1::7] = 0
    agree(name, "linear", activations(tokens, n, size), matrix, bias)


@backends_for("linear")
@pytest.mark.parametrize("tokens", [2, 34])
@pytest.mark.parametrize("extreme", [2.0**-20, 2.0**20])
def test_the_worst_case_of_the_byte_rule(name, tokens, extreme):
    """The widest row, with every weight and every transformed input at ±127."""
    x, signs = (torch.arange(2**17) % 64 == 0).float(), torch.tensor([[1], [-1]], dtype=torch.int8)
    stored = {"values": (127 * signs).repeat(1, 2**17), "scales": torch.ones(2)}
    matrix = formats.checked(2**17, stored | {"column_scales": torch.full((2**17,), extreme).bfloat16()})
    assert matrix.quantise_input(x).integers.min() == 127
    agree(name, "linear", (x * signs).repeat(tokens // 2, 1)[None], matrix, None)


@backends_for("linear")
@given(kind=st.sampled_from(GROUPED), m=st.integers(1, 230), n=widths, tokens=st.integers(1, 70), size=sizes)
@example(kind="4 128 offsets reordered", m=130, n=4200, tokens=290, size=1.0)
@example(kind="4 32 offsets blocks", m=401, n=1280, tokens=1, size=1.0)
def test_grouped_codes(name, kind, m, n, tokens, size):
    agree(name, "linear", activations(tokens, n, size), matrix := seeded_grouped(m, n, kind, "c"), matrix.scales)


@backends_for("linear")
@pytest.mark.parametrize("tokens", [2, 34])
def test_the_worst_case_of_offsets(name, tokens):
    """The widest row, parallel to its input. Each weight is the small difference of a large level and offset."""
    terms = torch.tensor([[1.0], [2.0]]).expand(1, 2, 2**12)
    matrix = formats.Grouped.of(Codes(torch.zeros(1, 2**17, dtype=torch.uint8), 4, 32, terms))
    assert int((matrix.integers().long() ** 2).sum()) > 0.99 * 2**39
    agree(name, "linear", torch.tensor([[1.0], [-1.0]]).repeat(tokens // 2, 2**17)[None], matrix, None)


@backends_for("embed")
@given(kind=st.sampled_from([x for x in GROUPED if "reordered" not in x]), n=widths)
def test_embed_of_grouped_codes(name, kind, n):
    agree(name, "embed", seeded.integers((2, 9), 11, 0), seeded_grouped(11, n, kind, "table"))


@backends_for("embed")
@given(bits=st.sampled_from(BYTE_BITS), n=widths)
def test_embed_of_codes(name, bits, n):
    agree(name, "embed", seeded.integers((2, 9), 11, 0), seeded_codes(11, n, bits, "table"))


pairs = given(n=widths, tokens=st.integers(1, 7), size=sizes, other_size=sizes)


@backends_for("add")
@pairs
def test_add(name, n, tokens, size, other_size):
    agree(name, "add", x := activations(tokens, n, size), activations(tokens, n, other_size, seed=1))
    agree(name, "add", x, -x)


@backends_for("gate")
@pairs
def test_gate(name, n, tokens, size, other_size):
    agree(name, "gate", activations(tokens, n, size), activations(tokens, n, other_size, seed=1))


@backends_for("rms_norm")
@pairs
def test_norm(name, n, tokens, size, other_size):
    agree(name, "rms_norm", activations(tokens, n, size), activations(1, n, other_size, 1)[0, 0], torch.tensor([1e-6]))


@backends_for("head_norm")
@given(dim=st.integers(1, 256), heads=st.integers(1, 5), size=sizes)
def test_head_norm(name, dim, heads, size):
    agree(name, "head_norm", activations(4, heads * dim, size), seeded.uniform((dim,), 1), torch.tensor([1e-6]))


def angles(half):
    positions = torch.cat([torch.arange(2)[None], seeded.integers((1, 5), 2**20, half)], 1)
    return positions, seeded.uniform((half,), 0).abs() ** 8, torch.tensor([1.1])


@backends_for("rotary")
@given(half=st.integers(1, 128))
def test_rotary(name, half):
    agree(name, "rotary", *angles(half))


@backends_for("rotate")
@given(half=st.integers(1, 128), heads=st.integers(1, 3), size=sizes)
def test_rotate(name, half, heads, size):
    agree(name, "rotate", activations(7, 2 * half * heads, size), Reference.rotary(*angles(half)))


@backends_for("embed")
@pytest.mark.parametrize("kind", [kind for kind in formats.FORMATS.values() if not kind.SPARSE])
def test_embed(name, kind):
    agree(name, "embed", seeded.integers((2, 9), 11, 0), kind.quantise(seeded.uniform((11, 531), 1, 0.9)))


@backends_for("attend", but=["onnx"])  # an export's interface has a row for each sequence
@given(lengths=st.lists(st.sampled_from([1, 1, 2, 31, 32, 70]), min_size=1, max_size=5), group=st.integers(1, 5))
def test_sequences_in_one_row(name, lengths, group):
    q, k, v = (seeded.uniform((1, sum(lengths), width), seed) * 3 for seed, width in enumerate((20 * group, 20, 20)))
    starts = torch.cat([torch.arange(length) == 0 for length in lengths])[None]
    parts = zip(*(x.split(lengths, 1) for x in (q, k, v)), strict=True)
    expected = torch.cat([Reference().attend(*part, Batch(None), 0, 10) for part in parts], 1)
    assert_same(BACKENDS[name].attend(q, k, v, Batch(None, starts=starts), 0, 10), expected)


@backends_for("attend")
@given(
    dim=st.sampled_from([2, 6, 16, 52, 64, 128, 256]),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 5),
    queries=st.integers(1, 40),
    past=st.sampled_from([0, 1, 31, 32, 300]),
    size=sizes,
    value_size=sizes,
    real=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_attend(name, dim, kv_heads, group, queries, past, size, value_size, real):
    keys, width = past + queries, kv_heads * dim
    q, k = seeded.uniform((2, queries, width * group), 0) * size, seeded.uniform((2, keys, width), 1) * size
    v = activations(2 * keys, width, value_size).view(2, keys, width)
    agree(name, "attend", q, k, v, Batch(None, (seeded.uniform((2, keys), 2, real) != 0).long()), 0, dim)


@backends_for("attend")
@given(
    group=st.integers(1, 5),
    queries=st.sampled_from([1, 2, 40, 150]),
    past=st.sampled_from([0, 1, 31, 32, 300]),
    size=sizes,
    real=st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    window=st.sampled_from([None, 1, 2, 31, 32, 33, 100, 2**20]),
    cap=st.sampled_from([None, 0.5, 50.0]),
    sink=st.sampled_from([None, 1.0, 100.0, 2.0**49]),
)
def test_attend_with_a_window_a_cap_or_sinks(name, group, queries, past, size, real, window, cap, sink):
    keys = past + queries
    q, k = seeded.uniform((2, queries, 24 * group), 0) * size, seeded.uniform((2, keys, 24), 1) * size
    scoring = Scoring(window, cap and torch.tensor([cap]), sink and seeded.uniform((2 * group,), 3) * sink)
    batch = Batch(None, (seeded.uniform((2, keys), 2, real) != 0).long())
    agree(name, "attend", q, k, activations(2 * keys, 24, 1.0).view(2, keys, 24), batch, 0, 12, scoring)


@backends_for("gate")
@given(n=widths, size=sizes, curve=st.sampled_from([GELU, Curve(1.702, 0.0, 7.0, 1.0)]))
def test_other_gates(name, n, size, curve):
    agree(name, "gate", activations(5, n, size), activations(5, n, 20.0, 1), torch.tensor(curve))


@backends_for("rotate")
@given(heads=st.integers(1, 5), pairs=st.integers(1, 50), rest=st.integers(1, 40), size=sizes)
def test_rotate_a_part(name, heads, pairs, rest, size):
    head_dim, cos_sin = 2 * (pairs + rest), seeded.uniform((1, 5, 2 * pairs), 1)
    agree(name, "rotate", activations(5, heads * head_dim, size), cos_sin, head_dim)


@backends_for("scale")
@given(n=widths, size=sizes, factor=st.sampled_from([2.0**-40, 0.22, 48.0]))
def test_scale(name, n, size, factor):
    agree(name, "scale", activations(5, n, size), torch.tensor([factor]))


@backends_for("cap")
@given(n=widths, size=sizes, limit=st.sampled_from([2.0**-40, 1.0, 30.0, 2.0**40]))
def test_cap(name, n, size, limit):
    agree(name, "cap", activations(5, n, size), torch.tensor([limit]))


@backends_for("columns")
@given(first=st.integers(0, 70), count=widths, rest=st.integers(0, 3))
def test_columns(name, first, count, rest):
    agree(name, "columns", activations(5, first + count + rest, 1.0), first, count)


@backends_for("route")
@given(
    chosen=st.integers(1, 20),
    others=st.sampled_from([0, 1, 6, 120, 1004]),
    size=sizes,
    ties=st.booleans(),
    everyone=st.booleans(),
)
def test_route(name, chosen, others, size, ties, everyone):
    logits = (activations(9, chosen + others, 3.0).round() if ties else activations(9, chosen + others, 1.0)) * size
    agree(name, "route", logits, chosen, chosen + others * everyone)


@backends_for("mix")
@given(n=widths, chosen=st.integers(1, 9), size=sizes, share=st.sampled_from([2.0**-59, 1.0]))
def test_mix(name, n, chosen, size, share):
    agree(name, "mix", activations(5, chosen * n, size), seeded.uniform((1, 5, 2 * chosen), 1).abs() * share)


@backends_for("indexed")
@pytest.mark.parametrize("kind", [*formats.FORMATS.values(), "4 32 offsets blocks", "4 64 listed"])
@given(
    experts=st.integers(1, 9),
    chosen=st.integers(1, 3),
    m=st.integers(1, 70),
    n=widths,
    tokens=st.sampled_from([1, 2, 3, 9, 70]),
    is_shared=st.booleans(),
)
@example(experts=3, chosen=2, m=450, n=700, tokens=1, is_shared=True)
@example(experts=2, chosen=3, m=300, n=520, tokens=290, is_shared=False)
def test_indexed(name, kind, experts, chosen, m, n, tokens, is_shared):
    rows = experts * m
    matrix = (
        seeded_grouped(rows, n, kind, "c")
        if isinstance(kind, str)
        else kind.quantise(seeded.uniform((rows, n), 1, 0.5))
    )
    routes, x = (
        seeded.integers((1, tokens, 2 * chosen), experts, 0).float(),
        activations(tokens, n * (1 if is_shared else chosen), 1.0),
    )
    agree(name, "indexed", x, routes, matrix, seeded.uniform((rows,), 2) if m % 2 else None, experts)


@backends_for("attend", but=["program"])  # which would need a query for each key
@pytest.mark.parametrize("keys", [1, 21840, 21843, 65514])
def test_the_worst_case_of_attention(name, keys):
    """Equal probabilities whose low digits are near their extremes, on values that are all one full int16."""
    v = torch.tensor([1.0, 0.0]).expand(1, keys, 2)
    agree(name, "attend", torch.zeros(1, 1, 2), v, v, Batch(None, torch.ones(1, keys, dtype=torch.int64)), 0, 2)


@pytest.mark.parametrize("name", [*NATIVE, "triton"])
def test_a_cache_passes_between_back_ends(name):
    q, k, v = (seeded.uniform((2, 150, width), width + seed) for seed, width in enumerate((40, 20, 20)))
    device, sequences = DEVICE if name == "triton" else "cpu", [CachedSequence(), CachedSequence()]
    cache, parts = KVCache([None, None], 2, 10, device), []
    for turn, length in enumerate((33, 1, 1, 70, 44, 1)):
        batch = Batch(None, slots=cache.reserve(dict.fromkeys(sequences, length), (1,)))
        new, backend = slice(sequences[0].length, sequences[0].length + length), (BACKENDS[name], Reference())[turn % 2]
        parts.append(backend.attend(*(x[:, new].to(device) for x in (q, k, v)), batch, 1, 10).cpu())
        for sequence in sequences:
            sequence.length += length
    assert_same(torch.cat(parts, 1), Reference().attend(q, k, v, Batch(None), 0, 10))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_any_number_of_threads(count, tokens):
    with threads(count):
        for matrix in (formats.quantise(seeded.uniform((1500, 700), 0, 0.4), True), seeded_codes(830, 700, 5, "codes")):
            agree(next(iter(NATIVE)), "linear", x := activations(tokens, 700, 1.0), matrix, None)
            routes = seeded.integers((1, tokens, 6), 7, 0).float() - 1  # with two experts that are not there
            agree(next(iter(NATIVE)), "indexed", x, routes, matrix, None, 5)


@pytest.mark.parametrize("backend", [Reference(), *NATIVE.values()])
def test_flushing_subnormals_changes_nothing(backend):
    x = seeded.uniform((40, 600), 0) * 2.0 ** -torch.arange(0, 160, 4)[:, None].double()
    x, matrix = x.float(), formats.quantise(x.float(), sparse=True)

    def results():
        y, low_bit = (backend.linear(x, one, None) for one in (matrix, seeded_codes(40, 600, 4, "codes")))
        return torch.cat(
            [y, low_bit, backend.gate(y, y), backend.add(y, y.T), backend.rms_norm(y, y[0], torch.tensor([1e-5]))]
        )

    with threads(1):
        expected = results()
        assert torch.set_flush_denormal(True)
        try:
            flushed = results()
        finally:
            torch.set_flush_denormal(False)
    assert_same(flushed, expected)


@pytest.mark.parametrize("name", [*NATIVE, "triton"])
@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_is_not_hidden(name, tokens, bad):
    x = seeded.uniform((1, tokens, 64), 0)
    x[0, 3, 17] = bad
    for matrix in (formats.quantise(seeded.uniform((9, 64), 1, 0.5), sparse=True), seeded_codes(9, 64, 4, "codes")):
        y = BACKENDS[name].linear(x, matrix, None)
        assert y.isfinite().all(2)[0].tolist() == [token != 3 for token in range(tokens)]
    assert not BACKENDS[name].attend(x, x, x, Batch(None), 0, 64)[0, 3:].isfinite().any()


def test_scipy_is_held_to_its_own_products():
    assert {x for x in OPERATIONS if not table.repeats_reference(LISTED["SciPy CSR"], x)} == {"linear", "indexed"}


def test_every_operation_is_tested_here_and_pinned():
    assert covered == OPERATIONS == {operation for calls in operation_cases().values() for operation, _ in calls}
