import copy
import shutil

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, assert_same, in_runtime, relative_error
from onnx import numpy_helper
from onnx_models import write_model

from samebits.convert import from_onnx, load, save_onnx
from samebits.sparse_ops import BadInput, Native, seeded, set_determinism, stable_randn, use_backend
from samebits.verify import get_hash
from samebits.verify.onnx_models import distance

X = stable_randn((3, 600), "x")
W = stable_randn((600, 600), "w") / 16
TWO_LAYERS = """two (float[n, 600] x) => (float[n, 600] y) {
    [first] h = MatMul(x, "layer.w")
    t = Tanh(h)
    [second] y = Gemm<transB = 1>(t, "layer.w", "layer.b")
}"""


@pytest.fixture
def two_layers(tmp_path):
    return write_model(tmp_path, TWO_LAYERS, {"layer.w": W, "layer.b": X[0]}, external=True)


def agrees_with_runtime(path, **feeds):
    ours, stock = from_onnx(path).run(feeds), in_runtime(path, feeds)
    assert [(y.dtype, y.shape) for y in ours] == [(y.dtype, y.shape) for y in stock]
    assert distance(ours, stock) < 1e-6


def test_external_data_and_names(two_layers):
    module, seen = from_onnx(two_layers.parent), []
    module.nodes["first"].register_forward_hook(lambda _, inputs, output: seen.append(output))
    y = module(X)
    assert relative_error(y, (X @ W).tanh() @ W.T + X[0]) < 1e-6
    assert relative_error(seen[0], X @ W) < 1e-6
    assert {name: node.op_type for name, node in module.nodes.items()} == {
        "first": "MatMul",
        "t": "Tanh",
        "second": "Gemm",
    }
    assert_same(module.initializers["layer.w"], W)
    assert not list(module.parameters())
    for same in (module(x=X.numpy()), copy.deepcopy(module).half()(X), torch.compile(module, backend="eager")(X)):
        assert_same(same, y)
    with torch.autocast("cpu"):
        assert_same(module(X[1:2]), y[1:2])


def test_the_model_hash_covers_graph_and_weights_alone(two_layers, tmp_path):
    def hashed(text, w=W):
        return get_hash(from_onnx(write_model(tmp_path / "other", text, {"layer.w": w, "layer.b": X[0]})))

    assert get_hash(from_onnx(two_layers, "layer.*")) == hashed(TWO_LAYERS) == hashed(TWO_LAYERS.replace("first", "a"))
    assert len({hashed(TWO_LAYERS), hashed(TWO_LAYERS, -W), hashed(TWO_LAYERS.replace("B = 1", "B = 0"))}) == 3


def test_the_hubs_cache_of_links(two_layers, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(two_layers.with_name(name))
    assert_same(from_onnx(snapshot)(X), from_onnx(two_layers)(X))


def test_initializers_with_the_same_external_bytes_are_tied(two_layers, tmp_path):
    model = onnx.load(two_layers, load_external_data=False)
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.initializer[-1].name = model.graph.node[2].input[1] = "head.w"
    two_layers.write_bytes(model.SerializeToString())
    for path in (two_layers, save_onnx(from_onnx(two_layers), tmp_path / "again.onnx")):
        module = from_onnx(path, ["head.w"])
        assert module.initializers["head.w"] is module.initializers["layer.w"]
        assert len(list(module.parameters())) == 1


def test_local_functions(tmp_path):
    text = """main (float[3, 600] x) => (float[3, 600] y) { y = mine.Twice<slope = 0.5>(x) }
    <domain: "mine", opset_import: ["" : 20, "mine" : 1]>
    Twice <slope> (a) => (b) { c = mine.Leak<by: float = @slope>(a)  b = mine.Leak(c) }
    <domain: "mine", opset_import: ["" : 20]>
    Leak <by: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @by>(a) }"""
    module = from_onnx(write_model(tmp_path, text))
    assert_same(module(X), torch.where(X < 0, X / 8, X))
    assert module.nodes["y/c/b"].op_type == "LeakyRelu"


def test_branches_loops_and_sequences(tmp_path):
    text = """main (float[3, 600] x, bool flag) => (float[3, 600] y, int64 count, float[3] sums) {
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        none = SequenceEmpty()
        yes = Constant<value = bool {1}>()
        done, sums = Loop(count, yes, none) <body = each (int64 i, bool go, seq(float[600]) old) => (bool on, seq(float[600]) new, float s) {
            on = Identity(go)
            row = SequenceAt(rows, i)
            changed = If(flag) <then_branch = a () => (float[600] p) { p = Exp(row) },
                                else_branch = b () => (float[600] q) <float two = {2}> { q = Mul(row, two) }>
            new = SequenceInsert(old, changed)
            s = ReduceSum<keepdims = 0>(row)
        }>
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(done)
        one = SequenceConstruct(stacked)
        y = ConcatFromSequence<axis = 0>(one)
    }"""  # noqa: E501
    for flag in (True, False):
        agrees_with_runtime(write_model(tmp_path, text), x=X, flag=torch.tensor(flag))


@pytest.mark.parametrize("huge", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_huge_negative_masks(tmp_path, huge):
    text = "main (float[3, n] x, float[n] mask) => (float[3, n] y) { s = Add(x, mask)  y = Softmax(s) }"
    module = from_onnx(write_model(tmp_path, text))
    y = module(X, torch.where(torch.arange(600) < 77, 0, huge))
    assert_same(y, torch.nn.functional.pad(module(X[:, :77], torch.zeros(77)), (0, 523)))
    assert relative_error(y[:, :77], X[:, :77].double().softmax(1)) < 1e-7


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax<axis = 1>(x)"),
        (9, "y = Slice<starts = [1, -9], ends = [9, -1], axes = [1, 3]>(x)"),
        (9, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 0], value = 3.0>(x)"),
        (9, "y = Clip<min = -0.5>(x)"),
        (9, 's = Constant<value = float[4] {1, 1, 2, 1.5}>()  y = Upsample<mode = "linear">(x, s)'),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 1.7}>()  y = Resize(x, s)"),
        (13, 's = Constant<value = float[4] {1, 1, 1.1, 1.05}>()  y = Resize<mode = "linear">(x, "", s)'),
        (13, 's = Constant<value = float[4] {1, 1, 1.3, 0.7}>()  y = Resize<mode = "cubic">(x, "", s)'),
        (11, "y, z = Split<axis = 1, split = [1, 3]>(x)"),
        (11, "s = ReduceSum<axes = [0, 2], keepdims = 0>(x)  y = Unsqueeze<axes = [-1, 0]>(s)"),
        (13, "a = Constant<value_ints = [-99]>()  b = Constant<value_ints = [-2]>()  y = Slice(x, b, a, b, b)"),
        (13, 'y = Einsum<equation = "abcd,aecd,aecf->fb">(x, x, x)'),
        (13, "y = Conv<group = 2, dilations = [1, 2], strides = [2, 1], pads = [1, 0, 2, 1]>(x, w)"),
        (13, "y = ConvTranspose<group = 2, dilations = [1, 2], strides = [2, 3], pads = [1, 0, 2, 1]>(x, w)"),
        (13, "y = AveragePool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1>(x)"),
        (19, "y = AveragePool<kernel_shape = [3, 3], strides = [3, 2], ceil_mode = 1, count_include_pad = 1>(x)"),
    ],
)
def test_forms_that_the_node_cases_lack(tmp_path, opset, body):
    text = f"main (float[2, 4, 7, 10] x) => (y) {{ {body} }}"
    path = write_model(tmp_path, text, {"w": stable_randn((4, 2, 3, 2), 1)}, opset=opset)
    agrees_with_runtime(path, x=stable_randn((2, 4, 7, 10), 0))


@pytest.mark.parametrize(
    ("size", "scale", "count"),
    [(10, 0.7, 7), (20, 1.1, 22), (16, 1.2, 19), (30, 1 / 3, 10), (14, None, 18), (14, None, 2)],
)
def test_nearest_pixels_are_torchs_where_float32_cannot_hold_the_scale(tmp_path, size, scale, count):
    text = """main (float[1, 1, n] x) => (y) {
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", scales, sizes)
    }"""
    weights = {
        "scales": torch.tensor([1, 1, scale] if scale else []),
        "sizes": torch.tensor([] if scale else [1, 1, count], dtype=torch.int64),
    }
    x = torch.arange(size).float()[None, None]
    y = from_onnx(write_model(tmp_path, text, weights))(x)
    assert y.shape[2] == count
    assert_same(y, torch.nn.functional.interpolate(x, None if scale else count, scale))


@pytest.mark.parametrize("op", ["ReduceMin", "ReduceMax"])
def test_an_extreme_of_zeros_is_positive(tmp_path, op):
    module = from_onnx(write_model(tmp_path, f"main (float[2, 2] x) => (y) {{ y = {op}<axes = [1]>(x) }}", opset=13))
    assert_same(module(torch.tensor([[0.0, 0.0], [-0.0, 0.0]])), torch.zeros(2, 1))


@pytest.mark.parametrize("product", ["y = MatMul(x, p)", "t = Transpose<perm = [0, 2, 1]>(p)  y = MatMul(t, x)"])
@pytest.mark.parametrize("picks", [[2, 0, 2, -1], [1]])
def test_experts_are_not_copied_and_keep_their_bits(tmp_path, product, picks):
    def module(outputs):
        text = f"main (float[4, 5, 5] x, int64[n] i) => ({outputs}) {{ p = Gather(w, i)  {product} }}"
        return from_onnx(write_model(tmp_path, text, {"w": stable_randn((4, 5, 5), 0)}))

    fused, plain, inputs = module("y"), module("y, p"), (stable_randn((4, 5, 5), 1), torch.tensor(picks))
    assert [node.op_type for node in fused.graph] == ["MatMul"]
    assert_same(fused(*inputs), plain(*inputs)[0])


def test_dropout_follows_the_seed_until_eval(tmp_path):
    text = 'g (float[3, 600] x) => (y) { on = Constant<value = bool {1}>()  y = Dropout(x, "", on) }'
    module, runs = from_onnx(write_model(tmp_path, text)), []
    for _ in range(2):
        set_determinism(1)
        runs.append([get_hash(module(X)), get_hash(module(X))])
    assert runs[0] == runs[1] != runs[1][::-1]
    assert_same(module.eval()(X), X)


def test_everything_that_is_refused_is_listed(tmp_path):
    text = """main (float[2, 2] x, uint64[1] u, bool flag) => (y) {
        a = Det(x)  b = Det(x)  c = com.microsoft.FastGelu(x)  d = mine.Noisy(x)
        e = ScatterND<reduction = "mul">(x, x, x)  f = Relu<new = 1>(x)  g = Cast<to = 17>(x)
        y = If(flag) <then_branch = p () => (r) { r = DFT(x) }, else_branch = q () => (s) { s = Identity(x) }>
    }
    <domain: "mine", opset_import: ["" : 20]> Noisy (a) => (b) { b = RandomNormalLike(a) }"""
    with pytest.raises(BadInput) as refusal:
        from_onnx(write_model(tmp_path, text))
    assert str(refusal.value).split("reproducible: ")[1].split(", ") == [
        "DFT",
        "Det (2 times)",
        "RandomNormalLike",
        "Relu with the attribute new",
        "ScatterND with reduction='mul'",
        "com.microsoft.FastGelu",
        "tensors of type float8e4m3fn",
        "tensors of type uint64",
    ]


def relocate(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (path.parent / "inner").mkdir()
    (path.parent / "inner/model.onnx").write_bytes(model.SerializeToString())
    return path.parent / "inner"


def rewrite(text, **options):
    return lambda path: write_model(path.parent, text, **options)


DAMAGE = {
    "does not exist": lambda path: path.unlink(),
    "is not an ONNX model, or is cut short": lambda path: path.write_bytes(path.read_bytes()[:50]) and None,
    "has no outputs": lambda path: path.write_bytes(b"") or None,
    "weights is missing": lambda path: path.with_name("weights").unlink(),
    "the tensor layer.w lies beyond": lambda path: path.with_name("weights").write_bytes(b"1234") and None,
    "outside the model's folder": relocate,
    "'z' is read before anything gives it": rewrite("g (float x) => (y) { y = Add(x, z) }"),
    "uses opset 99": rewrite("g (float x) => (y) { y = Abs(x) }", opset=99),
    "Exp in a model that gives float64": rewrite("g (double x) => (double y) { y = Exp(x) }"),
    "calls itself": rewrite('g (float x) => (y) { y = mine.F(x) } <domain: "mine"> F (a) => (b) { b = mine.F(a) }'),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_files(two_layers, message):
    with pytest.raises(BadInput, match=message):
        from_onnx(DAMAGE[message](two_layers) or two_layers)


def test_bad_calls(two_layers, tmp_path):
    module = from_onnx(two_layers)
    lookup = from_onnx(write_model(tmp_path / "g", "g (int64[1] i) => (y) { [pick] y = Gather(w, i) }", {"w": X}))
    for call, message in [
        (lambda: module(), "'x' is missing"),
        (lambda: module(X, z=X), "'z' is unknown"),
        (lambda: module(X, X), "too many inputs"),
        (lambda: module(X.double()), r"float64 \[3, 600\], but the model takes torch.float32 \[n, 600\]"),
        (lambda: module(X[:, 1:]), r"\[3, 599\]"),
        (lambda: lookup(torch.tensor([3])), "Gather 'pick': the index 3 is outside an axis of size 3"),
        (lambda: from_onnx(two_layers, ["layer.z"]), "'layer.z' matches no float32 initializer.*layer.w"),
    ]:
        with pytest.raises(BadInput, match=message):
            call()


def test_flushing_subnormals_is_refused(two_layers):
    module = from_onnx(two_layers)
    try:
        assert torch.set_flush_denormal(True)
        with pytest.raises(BadInput, match="set_flush_denormal"):
            module(X)
    finally:
        torch.set_flush_denormal(False)


def test_our_export_runs_on_our_kernels(small):
    module, ids = from_onnx(small.onnx), seeded.integers((2, 20), 300, 0)
    mask = (torch.arange(20) >= torch.tensor([[0], [3]])).long()
    positions, past = (mask.cumsum(1) - 1).clamp(min=0), [torch.zeros(2, 2, 0, 52)] * 4
    with use_backend(native := Native()):
        first, *past = module(ids[:, :19], mask[:, :19], positions[:, :19], *past)
        last = module(ids[:, 19:], mask, positions[:, 19:], *past)[0]
    assert_same(torch.cat([first, last], 1), load(small.checkpoint)(ids, mask).logits)
    assert {"sparse rows", "dense rows"} <= set(native.kernels_used)
    assert sum(x.nbytes for x in module.buffers()) < 1.1 * sum(x.nbytes for x in load(small.checkpoint).buffers())


def change_function(model):
    next(f for f in model.functions if f.name == "Residual").node[0].op_type = "Sub"


def change_tensor(suffix, change):
    def edit(model):
        stored = next(x for x in model.graph.initializer if x.name.endswith(suffix))
        stored.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(stored)), stored.name))

    return edit


@pytest.mark.parametrize(
    ("edit", "message", "is_old"),
    [
        (change_function, "samebits.Residual is not the one", False),
        (change_tensor("high", lambda x: x | 127), "norm of 2", False),
        (change_tensor("low", lambda x: x.view(np.uint8)), "not two planes of bytes", False),
        (change_tensor("offsets", lambda x: x + 1), "does not match its weights", True),
        (change_tensor("high.0", np.zeros_like), "norm of 2", True),
    ],
)
def test_a_changed_export_is_refused(files, edit, message, is_old):
    folder = ROOT / "tests/released/0.1.0/onnx/llama-sparse-16" if is_old else files.onnx
    edit(model := onnx.load(folder / "model.onnx"))
    shutil.rmtree(files.onnx)
    onnx.save(model, path := files.root / "changed.onnx")
    with pytest.raises(BadInput, match=message):
        from_onnx(path)
