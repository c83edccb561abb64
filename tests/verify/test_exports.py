"""Every part of an export is compared, and the exports of earlier releases stay ours."""

import functools
import json
import shutil
from types import SimpleNamespace

import onnx
import pytest
import torch
from helpers import ROOT, assert_same, onnx_logits
from onnx import TensorProto, helper

from samebits.convert import from_onnx, load
from samebits.convert.onnx import export_onnx, find_difference
from samebits.convert.onnx.export import functions
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import runtime

OLD = ROOT / "tests/released/0.1.0"
NAME = "mistral-dense-8"


@pytest.fixture(scope="module")
def model():
    return load(OLD / "checkpoints" / NAME)


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(OLD / "onnx" / NAME, tmp_path / "onnx") / "model.onnx"


def rewrite(path, edit):
    found = onnx.load(path, load_external_data=False)
    edit(found)
    path.write_bytes(found.SerializeToString())


def swap_presents(found):
    """Each attention still reads the right tensors, so one pass gives the right logits."""
    other = {"present.0.key": "present.0.value", "present.0.value": "present.0.key"}
    for names in (names for node in found.graph.node for names in (node.input, node.output)):
        names[:] = [other.get(name, name) for name in names]


def axis(value, index):
    return value.type.tensor_type.shape.dim[index]


EDITS = {
    "swapped outputs": lambda x: x.graph.output.reverse(),
    "swapped values": swap_presents,
    "past last": lambda x: next(node for node in x.graph.node if "present.0.key" in node.output).input.reverse(),
    "dropped output": lambda x: x.graph.output.pop(),
    "added input": lambda x: x.graph.input.append(helper.make_tensor_value_info("more", TensorProto.FLOAT, [1])),
    "fixed batch": lambda x: setattr(axis(x.graph.input[0], 0), "dim_value", 1),
    "vocabulary": lambda x: setattr(axis(x.graph.output[0], 2), "dim_value", 65),
    "type": lambda x: setattr(x.graph.input[1].type.tensor_type, "elem_type", TensorProto.INT32),
    "inner shape": lambda x: x.graph.value_info.append(
        helper.make_tensor_value_info("embed_5", TensorProto.FLOAT, [1])
    ),
    "opset": lambda x: setattr(x.opset_import[0], "version", 19),
    "our opset": lambda x: setattr(x.opset_import[1], "version", 99),
    "IR version": lambda x: setattr(x, "ir_version", 8),
    "repeated tensor": lambda x: x.graph.initializer.append(x.graph.initializer[0]),
    "unused tensor": lambda x: x.graph.initializer.append(helper.make_tensor("more", TensorProto.FLOAT, [1], [0])),
    "sparse tensor": lambda x: x.graph.sparse_initializer.add(),
    "training": lambda x: x.training_info.add(),
    "function body": lambda x: x.functions[-1].node.pop(0),
    "repeated function": lambda x: x.functions.append(x.functions[0]),
    "dropped function": lambda x: x.functions.pop(),
    "added function": lambda x: x.functions.add(name="More", domain="other"),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("is_old", [True, False])
def test_an_edit_fails_with_or_without_the_checkpoint(cli, model, path, name, is_old):
    path = path if is_old else export_onnx(model, path.parent, overwrite=True)
    rewrite(path, EDITS[name])
    assert find_difference(path, model)
    result = cli("verify", path, "--tokens", 1)
    assert result.status in (1, 2), result.out + result.err


def test_another_models_export_fails_without_a_crash(cli, tmp_path):
    other = ["--onnx", OLD / "onnx/llama-sparse-16", "--reproducer", tmp_path / "case.safetensors"]
    result = cli("verify", OLD / "checkpoints/qwen2-sparse-8", "--tokens", 2, *other)
    assert (result.status, "is not the export of this checkpoint" in result.out) == (1, True)


def test_labels_and_the_place_of_the_data_may_change(model, path):
    found = onnx.load(path)
    found.doc_string = found.graph.name = "mine"
    found.metadata_props.add(key="licence", value="MIT")
    onnx.save(found, whole := path.with_name("whole.onnx"))
    assert find_difference(whole, model) is None


def test_links_as_in_the_hubs_cache(cli, model, path, tmp_path):
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    for number, file in enumerate(sorted(path.parent.iterdir())):
        (snapshot / file.name).symlink_to(f"../../onnx/{file.rename(file.with_name(str(number))).name}")
    assert find_difference(snapshot / "model.onnx", model) is None
    report = json.loads(cli("verify", snapshot, "--tokens", 3, "--json").out)
    assert (report["ok"], report["runs"][-1]["runner"]) == (True, "ONNX Runtime, cached decoding")
    ids = torch.tensor([[1, 2]])
    trace = next(runtime.export_runners(snapshot / "model.onnx", model)).trace(ids)
    assert_same(trace["lm_head"][""], model(ids).logits)


def test_released_bodies_outlive_a_change(model, path, tmp_path, monkeypatch):
    def changed(function):
        def body(g, *inputs):
            g.Constant(value_int=0)
            return function(g, *inputs)

        return functools.wraps(function)(body)

    for name in {x.name for x in onnx.load(OLD / "onnx/qwen3-sparse-8/model.onnx").functions} & {*vars(functions)}:
        monkeypatch.setattr(functions, name, changed(getattr(functions, name)))
    today = export_onnx(model, tmp_path / "today")
    assert not any(x in onnx.load(path).functions for x in onnx.load(today).functions)
    assert find_difference(today, model) is None
    for old in (ROOT / "tests/released").glob("*/onnx/*/model.onnx"):
        assert find_difference(old, load(old.parents[2] / "checkpoints" / old.parent.name)) is None
        assert "Rescale" in {node.op_type for node in from_onnx(old).graph}
    rewrite(path, lambda x: setattr(x.functions[-1].node[-1], "op_type", "Sub"))
    assert "is not the one that this samebits" in find_difference(path, model)
    with pytest.raises(BadInput, match="is not the one that this samebits"):
        from_onnx(path)


def test_a_long_prompt_goes_in_parts(model, path, monkeypatch):
    monkeypatch.setattr(runtime, "PREFILL_TOKENS", 16)
    session, ids, sizes = runtime.open_session(path), seeded.integers((1, 40), 64, 0), []

    def run(names, feeds):
        sizes.append(feeds["input_ids"].shape[1])
        return session.run(names, feeds)

    assert_same(
        onnx_logits(SimpleNamespace(run=run, get_inputs=session.get_inputs, get_outputs=session.get_outputs), ids),
        model(ids).logits,
    )
    assert sizes == [16, 16, 8]
