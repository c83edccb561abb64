"""Every family but Llama, on tiny random models that stock transformers wrote."""

import json
import warnings

import pytest
import torch
from families import FAMILIES, MIXTURES, WINDOW, stock_model, write_stock
from helpers import assert_same, byte_tokenizer, edit_json, onnx_logits, relative_error, torchrun
from transformers import AutoModelForCausalLM, DynamicCache

from samebits.convert import convert, export_hf, export_onnx, load, patch_model
from samebits.convert.calibration.blocks import FloatModel
from samebits.convert.compress import Settings, compress
from samebits.convert.finetune.trainer import training_backend, training_logits
from samebits.convert.quantize import Settings as Quantizing
from samebits.convert.quantize import quantize
from samebits.convert.sources import open_source
from samebits.sparse_ops import BadInput, Native, SparsifiedLinear, seeded, use_backend
from samebits.verify import Engine, Request, get_hash, verify_checkpoint
from samebits.verify.onnx_models import verify_onnx
from samebits.verify.runtime import open_session

IDS = seeded.integers((2, 8 * WINDOW), 64, 0)
GREEDY = {"max_new_tokens": 12, "do_sample": False, "attention_mask": torch.ones_like(IDS)}
each_family = pytest.mark.parametrize("kind", FAMILIES)


def stock_logits(folder, ids=IDS):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)(ids).logits


def convert_to(source, output, **options):
    convert(source, None, output, **options)
    return output


@each_family
def test_convert(tmp_path, kind):
    stock = write_stock(tmp_path / "base", kind)
    convert(tmp_path / "base", None, tmp_path / "out")
    ours = load(tmp_path / "out")
    assert relative_error(logits := ours(IDS).logits, stock(IDS).logits) < 1e-3
    assert torch.equal(ours.generate(IDS, **GREEDY), stock.generate(IDS, **GREEDY))
    states = (x(IDS, output_hidden_states=True).hidden_states for x in (ours, stock))
    assert max(map(relative_error, *states)) < 1e-3
    embeds = stock.get_input_embeddings()(IDS)
    assert relative_error(ours(inputs_embeds=embeds).logits, logits) < 1e-3

    assert relative_error(stock_logits(export_hf(ours, tmp_path / "hf")), logits) < 1e-3
    assert convert(tmp_path / "out", None, tmp_path / "again").model_hash == get_hash(ours)
    assert get_hash(patch_model(stock)) == get_hash(ours)
    version = json.loads((tmp_path / "out/config.json").read_text())["format_version"]
    assert version == (1 if kind == "qwen3" else 2)


@each_family
def test_every_runner_gives_one_hash_alone_in_a_batch_and_with_a_cache(tmp_path, kind):
    write_stock(tmp_path / "base", kind)
    convert(tmp_path / "base", None, tmp_path / "out")
    session = open_session(export_onnx(ours := load(tmp_path / "out"), tmp_path / "onnx"))
    verdict = verify_checkpoint(tmp_path / "out", onnx=tmp_path / "onnx", base_model=tmp_path / "base")
    assert (verdict.problems, verdict.quality.mean_kl < 1e-5) == ([], True)
    assert verify_onnx(tmp_path / "onnx", expect=verdict.output_hash).problems == []

    mask = torch.ones_like(IDS)
    mask[0, :13] = mask[1, 30:45] = mask[1, -3:] = 0
    cache = DynamicCache(config=ours.config)
    parts = [ours(IDS[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in ((0, 40), (40, 41), (41, 72))]
    assert_same(batched := ours(IDS, mask).logits, torch.cat(parts, 1))
    assert_same(batched, onnx_logits(session, IDS, mask, cached=True))
    assert_same(batched, torch.compile(ours, backend="eager", fullgraph=True)(IDS, mask, use_cache=False).logits)
    torch.compiler.reset()
    for ids, real, logits in zip(IDS, mask.bool(), batched, strict=True):
        assert_same(logits[real], ours(ids[real][None]).logits[0])


@each_family
def test_a_step_is_one_native_call(kind):
    class Counting(Native):
        calls = 0

        def run(self, *arguments):
            self.calls += 1
            super().run(*arguments)

    ours = patch_model(stock_model(kind))
    with warnings.catch_warnings(action="error"), use_backend(backend := Counting()):
        ours(IDS)
    assert backend.calls == 1


def test_a_module_that_cannot_be_recorded_is_announced_and_keeps_its_rope():
    class Wrapped(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return self.inner(*arguments)

    expected = (ours := patch_model(stock_model("gemma3_text")))(IDS).logits
    ours.model.layers[0] = Wrapped(ours.model.layers[0])
    with pytest.warns(UserWarning, match="model.layers.0 is a Wrapped, so each step runs module by module"):
        assert_same(ours(IDS).logits, expected)


@each_family
def test_compress_and_quantize(tmp_path, kind):
    expected = write_stock(tmp_path / "base", kind)(IDS).logits
    floats = FloatModel(open_source(tmp_path / "base"), torch.device("cpu"))
    assert relative_error(floats.head()(floats.hidden(IDS)[0]), expected) < 1e-5

    compress(tmp_path / "base", tmp_path / "sparse", Settings(0.2, (1,), samples=8, context=32), device="cpu")
    ours = load(tmp_path / "sparse")
    assert isinstance(ours.model.layers[1].self_attn.o_proj, SparsifiedLinear)
    assert relative_error(ours(IDS).logits, expected) < 0.15
    if kind not in MIXTURES:
        trained = training_logits(ours, training_backend(ours, torch.device("cpu")), IDS)
        assert relative_error(trained.detach(), ours(IDS).logits) < 1e-3

    expected = write_stock(tmp_path / "wide", kind, hidden_size=192)(IDS).logits
    summary = quantize(tmp_path / "wide", tmp_path / "codes", Quantizing(8.1, samples=8, context=32), device="cpu")
    assert summary.bits <= 8.1
    errors = (load(tmp_path / "codes")(IDS).logits - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.median() < 0.15  # a few tokens go to other experts
    assert verify_checkpoint(tmp_path / "codes", base_model=tmp_path / "wide").problems == []


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "qwen3_moe"])
def test_the_engine_alone_and_on_two_ranks(tmp_path, kind):
    write_stock(tmp_path / "base", kind, vocab_size=288)
    byte_tokenizer().save_pretrained(tmp_path / "base")
    convert(tmp_path / "base", None, out := tmp_path / "out")
    with Engine(out) as engine:
        alone = engine.generate(Request(prompt="hello there", max_new_tokens=150))
    ids = torch.tensor([byte_tokenizer().encode("hello there")])
    assert alone.tokens == load(out).generate(ids, max_new_tokens=150, do_sample=False)[0, ids.shape[1] :].tolist()
    split = torchrun(2, "generate", out, "--prompt", "hello there", "--max_new_tokens", 150, "--json")
    assert json.loads(split)["text"] == alone.text


def test_longrope_is_fixed_for_a_context(tmp_path, cli):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1, 1.5, 2], "long_factor": [3, 8, 20]}
    sizes = {"original_max_position_embeddings": 40, "max_position_embeddings": 640}
    stock, base = write_stock(tmp_path / "base", "phi3", rope_parameters=rope, **sizes), tmp_path / "base"
    assert "limited to 40 tokens" in convert(base, None, tmp_path / "short").notes[0]
    assert cli("convert", "--base_model", base, "--output", tmp_path / "long", "--max_context", 100).status == 0
    for name, ids, limit in (("short", IDS[:, :40], 40), ("long", IDS, 100)):
        ours = load(tmp_path / name)
        logits = ours(ids).logits
        assert relative_error(logits, stock(ids).logits) < 1e-3
        assert_same(ours(ids[:, :5]).logits, logits[:, :5])
        assert (
            relative_error(stock_logits(export_hf(ours, tmp_path / f"{name}.hf"), ids[:, :30]), logits[:, :30]) < 1e-3
        )
        exported = json.loads((tmp_path / f"{name}.hf/config.json").read_text())
        assert (len(exported["rope_scaling"]), exported["max_position_embeddings"]) == (3, 640)  # as other tools need
        assert load(convert_to(tmp_path / f"{name}.hf", tmp_path / f"{name}.back")).config.longrope_context == limit
        verdict = verify_checkpoint(tmp_path / name, base_model=base)
        assert (verdict.problems, verdict.quality.mean_kl < 1e-5) == ([], True)
        with pytest.raises(BadInput, match=f"the {limit} for which its RoPE is fixed"):
            ours(IDS.repeat(1, 2))
    assert get_hash(patch_model(stock, max_context=100)) == get_hash(ours)
    for source, context, message in (
        (base, 641, "from 1 to the model's 640"),
        (tmp_path / "short", 100, "the original model"),
    ):
        with pytest.raises(BadInput, match=message):
            convert(source, None, tmp_path / "other", max_context=context)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen3", {"model_type": "qwen3_next", "layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "type 'linear_attention' is unsupported"),
        ("granite", {"model_type": "granitemoehybrid"}, "'granitemoehybrid'"),
        ("granite", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("gemma2", {"hidden_activation": "gelu"}, "activation 'gelu'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "see ahead"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"final_logit_softcapping": 1e6}, "above 1000"),
        ("mistral", {"sliding_window": 0}, "window is 0"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("mixtral", {"num_local_experts": 3}, "experts.3.*number of experts too low"),
        ("mixtral", {"num_local_experts": 5}, "no tensor model.layers.0.mlp.experts.4.gate_proj"),
        ("gpt_oss", {"num_local_experts": 4}, "the config (has 4 experts|implies)"),
    ],
)
def test_what_is_refused(tmp_path, kind, changes, message):
    write_stock(tmp_path / "base", kind)
    edit_json(tmp_path / "base/config.json", **changes)
    with pytest.raises(BadInput, match=message):
        convert(tmp_path / "base", None, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"window": 8}),
        ("mistral", {"window": None}),
        ("gemma2", {"base_layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma2", {"attn_logit_softcapping": 2.0}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("granite", {"residual_multiplier": 1.0}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"num_experts_per_tok": 2}),
        ("gpt_oss", {"swiglu_limit": 8.0}),
    ],
)
def test_what_changes_the_logits_is_in_the_tensors(tmp_path, kind, changes):
    patch_model(stock_model(kind)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(BadInput, match="its config was changed"):
        load(tmp_path)


@pytest.mark.parametrize("changes", [{"local_rope_parameters": None}, {"family": [1]}, {"longrope_context": "x"}])
def test_a_damaged_key_is_named(tmp_path, changes):
    patch_model(stock_model("gemma3_text")).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    for opening in (load, Engine):
        with pytest.raises(BadInput, match=r"config|family"):
            opening(tmp_path)


def test_a_window_that_no_layer_uses_changes_nothing():
    with_window = stock_model("qwen3", sliding_window=4, use_sliding_window=True, max_window_layers=2)
    assert get_hash(patch_model(with_window)) == get_hash(patch_model(stock_model("qwen3")))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gemma2", "final_logit_softcapping", None),
        ("granite", "logits_scaling", 1),
        ("gpt_oss", "output_router_logits", True),
    ],
)
def test_a_later_change_of_the_config_is_not_ignored(kind, key, value):
    count = (stock := stock_model(kind)).num_parameters()
    setattr((ours := patch_model(stock)).config, key, value)
    assert ours.num_parameters() == count
    with pytest.raises(BadInput, match=f"{key} was set"):
        ours(IDS)
