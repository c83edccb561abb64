"""Files that llama.cpp converted and quantised, against its own logits and token ids."""

import json
import shutil
from fnmatch import fnmatch

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from families import MIXTURES
from helpers import OTHERS, listing, relative_error
from transformers import AutoModelForCausalLM

from samebits.convert import convert, export_hf, load, patch_model
from samebits.convert.hub import load_tokenizer
from samebits.convert.sources.gguf.files import Stored, read_headers
from samebits.convert.sources.gguf.tensors import KEPT, read_codes, read_floats
from samebits.convert.sources.gguf.tokenizer import read_tokenizer, token_settings
from samebits.sparse_ops import BadInput, formats
from samebits.verify import verify_checkpoint

FOLDER = OTHERS / "gguf"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
FILES = {"llama": "llama.gguf", "qwen2": "qwen2.gguf", "qwen3": "qwen3-00002-of-00002.gguf"}


def rewritten(target, settings=None, tensors=None, source=FOLDER / "llama.gguf"):
    """A setting or a tensor that is None is left out."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "")
    given = {name: x.contents() for name, x in reader.fields.items() if not name.startswith("GGUF.")}
    for name, value in (given | (settings or {})).items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ({x.name: (x.data, x.tensor_type) for x in reader.tensors} | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("family", FILES)
def test_it_is_the_model_that_llama_cpp_runs(family, tmp_path):
    """llama.cpp rounds its activations to 8 bits."""
    summary = convert(source := FOLDER / FILES[family], None, tmp_path / "c")
    model, ids, tokenizer = load(tmp_path / "c"), torch.tensor([EXPECTED["input"]]), load_tokenizer(tmp_path / "c")
    assert relative_error(logits := model(ids).logits, torch.from_numpy(np.load(FOLDER / f"{family}.npy"))) < 0.03
    assert (summary.notes, max(x.bits for x in summary.layers) <= 8) == ((), True)
    assert tokenizer(EXPECTED["texts"]).input_ids == EXPECTED["ids"][family]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s>hi</s>"
    assert model.generation_config.eos_token_id == 2
    verdict = verify_checkpoint(tmp_path / "c", devices=["cpu"], base_model=source)
    assert (verdict.problems, verdict.quality.mean_kl < 1e-4) == ([], True)
    stock = AutoModelForCausalLM.from_pretrained(export_hf(model, tmp_path / "hf"))
    assert relative_error(logits, stock(ids).logits.detach()) < 2e-3


@pytest.mark.parametrize("family", sorted({x.stem for x in FOLDER.glob("*.npy")} - {*FILES}))
def test_each_further_family(family, tmp_path):
    summary = convert(source := FOLDER / f"{family}.gguf", None, tmp_path / "c")
    model, ids = load(tmp_path / "c"), torch.tensor([EXPECTED["input"]])
    assert model.config.family == family
    logits, most = model(ids).logits, 0.03 if family in MIXTURES else 0.006  # the others' files are float16
    assert relative_error(logits, torch.from_numpy(np.load(FOLDER / f"{family}.npy"))) < most
    assert not any("widened" in note for note in summary.notes)
    assert verify_checkpoint(tmp_path / "c", devices=["cpu"], base_model=source).problems == []
    stock = AutoModelForCausalLM.from_pretrained(export_hf(model, tmp_path / "hf"), attn_implementation="eager")
    assert relative_error(logits, stock(ids).logits.detach()) < 2e-3


def test_an_answer_in_parts_does_not_end_with_the_first():
    header = {"tokenizer.ggml.tokens": ["a", "<|return|>", "<|end|>", "<|call|>"], "tokenizer.ggml.eos_token_id": 1}
    assert token_settings(header)["eos_token_id"] == [1, 3]


@pytest.mark.parametrize("pre", EXPECTED["by pre"])
def test_words_are_cut_as_llama_cpp_cuts_them(pre):
    tokenizer = read_tokenizer(read_headers([FOLDER / "vocabulary.gguf"])[0] | {"tokenizer.ggml.pre": pre})
    assert tokenizer(EXPECTED["texts"]).input_ids == EXPECTED["by pre"][pre]
    assert tokenizer.decode(tokenizer.encode(text := EXPECTED["texts"][2], add_special_tokens=False)) == text


@pytest.mark.parametrize("kind", KEPT, ids=lambda kind: kind.name)
def test_any_block_keeps_its_codes(kind, tmp_path):
    (columns, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(0)
    blocks = random.integers(0, 256, (9 * 768 // columns, size), np.uint8)
    for first in KEPT[kind].scales:
        blocks[:, first : first + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = random.integers(120, 124, len(blocks))
    blocks.tofile(tmp_path / "raw")
    codes = read_codes(stored := Stored(tmp_path / "raw", "x", kind, (9, 768), 0, blocks.nbytes))
    assert torch.equal(codes.floats(), read_floats(stored))
    matrix = formats.Grouped.of(codes)
    assert relative_error(matrix.floats(), codes.floats()) < 1e-3
    assert (
        sum(x.nbytes for x in matrix.tensors.values())
        < {"Q2_K": 1.22, "MXFP4": 1.08}.get(kind.name, 1.06) * blocks.nbytes
    )


def test_another_type_is_widened(cli, tmp_path):
    weight, kind = (
        np.random.default_rng(0).normal(0, 0.06, (256, 256)).astype(np.float32),
        gguf.GGMLQuantizationType.TQ2_0,
    )
    source = rewritten(
        tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": (data := gguf.quants.quantize(weight, kind), kind)}
    )
    assert (
        "widened, since no kernel reads their codes: 1 tensors of the type TQ2_0"
        in cli("convert", "--base_model", source, "--output", tmp_path / "c").out
    )
    ours = load(tmp_path / "c").model.layers[0].mlp.up_proj.to_dense()
    assert relative_error(ours, torch.from_numpy(gguf.quants.dequantize(data, kind))) < 5e-4


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "not a model"),
        ({"llama.expert_count": 8}, {}, "expert_used_count is missing"),
        ({"llama.expert_shared_count": 1}, {}, "expert_shared_count = 1"),
        ({"llama.rope.dimension_count": 32}, {}, "dimension_count"),
        ({"llama.block_count": None}, {}, "block_count is missing"),
        ({"llama.feed_forward_length": 512}, {}, r"ffn_gate.weight is \[256, 256\]"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer 'new'"),
        ({}, {"blk.0.ffn_up.weight": None}, "no tensor blk.0.ffn_up.weight"),
        ({}, {"blk.0.extra.weight": (np.ones(4, np.float32), None)}, "extra.weight has no place"),
        (
            {},
            {"blk.0.ffn_up.weight": (np.full((256, 144), 255, np.uint8), gguf.GGMLQuantizationType.Q4_0)},
            "ffn_up.*NaN",
        ),
    ],
)
def test_what_cannot_be_honoured(tmp_path, settings, tensors, message):
    with pytest.raises(BadInput, match=message):
        convert(rewritten(tmp_path / "m.gguf", settings, tensors), None, tmp_path / "c")


@pytest.mark.parametrize(
    ("size", "message"), [(0, "not a GGUF"), (900, "cut short"), (-99, ".weight: the file is cut short")]
)
def test_a_cut_file(cli, tmp_path, size, message):
    (tmp_path / "m.gguf").write_bytes((FOLDER / "llama.gguf").read_bytes()[:size])
    before, result = listing(tmp_path), cli("convert", "--base_model", tmp_path / "m.gguf", "--output", tmp_path / "c")
    assert (result.status, message in result.err, listing(tmp_path)) == (2, True, before), result.err


def test_files_are_found_in_a_folder(tmp_path):
    expected = convert(FOLDER / "llama.gguf", None, tmp_path / "expected").model_hash
    (folder := tmp_path / "models").mkdir()
    for name in ("model.GGUF", "mmproj-model.gguf", "sha256-5e"):
        shutil.copy(FOLDER / "llama.gguf", folder / name)
    for source in (folder, folder / "sha256-5e"):
        assert convert(source, None, tmp_path / "c", overwrite=True).model_hash == expected
    with pytest.raises(BadInput, match="is an input"):
        convert(folder, torch_pt_path=folder / "model.GGUF", overwrite=True)
    part = shutil.copy(FOLDER / "qwen3-00001-of-00002.gguf", folder)
    for source, message in [
        (folder, "several GGUF"),
        (part, "00002.gguf is missing"),
        (shutil.copy(part, tmp_path / "a.gguf"), "part 1 of 2"),
    ]:
        with pytest.raises(BadInput, match=message):
            convert(source, None, tmp_path / "d")


def test_only_the_chosen_file_is_fetched(cli, tmp_path, monkeypatch):
    files = {"m-Q3_K_M.gguf": "llama.gguf", "m-IQ3_K_M.gguf": "qwen2.gguf"}
    files |= {f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf": f"qwen3-0000{i}-of-00002.gguf" for i in (1, 2)}

    def download(repository, allow_patterns, revision):
        assert (repository, revision) == ("owner/m-GGUF", "v1")
        (tmp_path / "cache/Q8_0").mkdir(parents=True, exist_ok=True)
        for name in (name for name in files if any(fnmatch(name, x) for x in allow_patterns)):
            shutil.copy(FOLDER / files[name], tmp_path / "cache" / name)
        return tmp_path / "cache"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [*files, "README.md"])
    with pytest.raises(BadInput, match=r"several GGUF models .* as in owner/m-GGUF:"):
        convert("owner/m-GGUF@v1", None, tmp_path / "c")
    convert("owner/m-GGUF:q3_k_m@v1", None, tmp_path / "c")
    assert [x.name for x in (tmp_path / "cache").rglob("*.gguf")] == ["m-Q3_K_M.gguf"]
    assert (
        cli("convert", "--base_model", "owner/m-GGUF:Q8_0", "--revision", "v1", "--output", tmp_path / "d").status == 0
    )
    assert load(tmp_path / "d").config.family == "qwen3"


def test_no_part_can_be_written_over(cli, tmp_path):
    first, second = (shutil.copy(path, tmp_path) for path in sorted(FOLDER.glob("qwen3-*")))
    convert(first, None, tmp_path / "c")
    assert "is an input" in cli("verify", tmp_path / "c", "--base_model", first, "--receipt", second, "--overwrite").err
    for command in (["inspect", first], ["generate", first, "--prompt", "a"]):
        assert "samebits convert" in cli(*command).err


def test_biases_on_the_queries_keys_and_values_alone(tmp_path):
    biases = {
        f"blk.0.attn_{x}.bias": (np.arange(m, dtype=np.float32), None)
        for x, m in zip("qkv", (256, 128, 128), strict=True)
    }
    convert(rewritten(tmp_path / "m.gguf", tensors=biases), None, tmp_path / "c")
    attention = load(tmp_path / "c").model.layers[0].self_attn
    assert [x.bias[:3].tolist() for x in (attention.k_proj, attention.v_proj, attention.o_proj)] == [
        [0, 2, 4],
        [0, 1, 2],
        [0, 0, 0],
    ]


def test_one_that_transformers_loaded():
    stock = AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file="llama.gguf")
    expected = stock(ids := torch.tensor([EXPECTED["input"]])).logits.detach()
    assert relative_error(patch_model(stock)(ids).logits, expected) < 2e-3
