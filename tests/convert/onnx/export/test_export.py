import shutil

import onnx
import onnxruntime
import pytest
import torch
from helpers import assert_same, listing, onnx_logits, tiny

from samebits.convert import convert, export_onnx, load
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import BadInput, seeded

LEVELS = onnxruntime.GraphOptimizationLevel.__members__


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("threads", [1, 2])
def test_the_same_bytes_at_each_level(small, model, level, threads):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = LEVELS[level], threads
    session = onnxruntime.InferenceSession(small.onnx / "model.onnx", options)
    ids, places = seeded.integers((3, 40), 300, 0), torch.arange(40)
    mask = torch.stack([places >= 0, places >= 11, places < 33]).long()
    expected = model(ids, attention_mask=mask).logits
    assert_same(onnx_logits(session, ids, mask), expected)
    assert_same(onnx_logits(session, ids, mask, cached=True), expected)
    assert_same(onnx_logits(session, ids[1:2, 11:]), expected[1:2, 11:])


def test_it_is_standard(small):
    onnx.checker.check_model(small.onnx / "model.onnx", full_check=True)
    model = onnx.load(small.onnx / "model.onnx", load_external_data=False)
    assert {node.domain for function in model.functions for node in function.node} == {""}
    assert {node.op_type for node in model.graph.node if node.domain} == {function.name for function in model.functions}
    assert [x.name for x in model.graph.input][:4] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
    ]
    assert [x.name for x in model.graph.output][:3] == ["logits", "present.0.key", "present.0.value"]
    assert not any(x.name.startswith("lm_head") for x in model.graph.initializer)


def test_biases_eight_bits_and_a_moved_folder(tmp_path):
    sources = write_sources(tmp_path, tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=False))
    convert(*sources, tmp_path / "checkpoint", bits=8)
    model, ids = load(tmp_path / "checkpoint"), seeded.integers((1, 9), 64, 0)
    shutil.move(export_onnx(model, tmp_path / "first").parent, tmp_path / "moved")
    assert_same(onnx_logits(onnxruntime.InferenceSession(tmp_path / "moved/model.onnx"), ids), model(ids).logits)


def test_it_replaces_nothing_unasked(files):
    before = listing(files.onnx)
    with pytest.raises(BadInput, match="already exists"):
        export_onnx(load(files.checkpoint), files.onnx)
    export_onnx(load(files.checkpoint), files.onnx, overwrite=True)
    assert listing(files.onnx) == before
