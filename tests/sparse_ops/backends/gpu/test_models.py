"""Layers and whole models on a real GPU give the CPU's bytes."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from subprocess import CalledProcessError

import pytest
import torch
from families import FAMILIES, stock_model
from helpers import OTHERS, SMALL, assert_same, torchrun
from transformers import DynamicCache, StaticCache
from triton_backend import Triton, needs_gpu

from samebits.convert import convert, export_onnx, load, patch_model
from samebits.convert.onnx import find_difference
from samebits.convert.synthetic import SHAPES, seeded_layer, seeded_model
from samebits.sparse_ops import BadInput, Reference, Sampler, seeded, use_backend
from samebits.verify import Engine, Request, get_hash, verify_checkpoint

pytestmark = needs_gpu
IDS = seeded.integers((3, 45), 300, 0)
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}


@pytest.fixture
def gpu(small):
    return load(small.checkpoint, device="cuda")


def stepwise(model, ids, lengths, cache=None):
    cache = model.new_cache() if cache is None else cache
    return torch.cat([model(step, past_key_values=cache).logits for step in ids.cuda().split(lengths, 1)], 1).cpu()


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_decodes_in_a_graph(kind):
    model, ids = patch_model(stock_model(kind)), seeded.integers((3, 400), 64, 0)
    expected = model(ids).logits
    with use_backend(backend := Triton()):
        assert_same(stepwise(model.cuda(), ids, [330] + [1] * 70), expected)
    assert "CUDA graph" in backend.kernels_used


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("m", "n"), [(4096, 4096), (11008, 4096), (4096, 11008), (1024, 28672)])
def test_large_layers(m, n, bits):
    layer = seeded_layer(m, n, 0.7, bits, "layer")
    inputs = [seeded.uniform((tokens, n), tokens) ** 3 for tokens in (1, 3, 17, 256, 300)]
    expected = [layer(x) for x in inputs]
    layer.cuda()
    for _ in range(10):  # a race would not show every time
        for x, y in zip(inputs, expected, strict=True):
            assert_same(layer(x.cuda()).cpu(), y)


@pytest.mark.parametrize("name", ["gptq-4bit-asym-actorder", "mlx-mixed", "ct13-24-fp8"])
def test_converted_codes(name, tmp_path):
    convert(OTHERS / name, None, tmp_path / "c")
    assert verify_checkpoint(tmp_path / "c", devices=["cpu", "cuda"]).problems == []


def test_it_moves_there_and_back(model, tmp_path):
    digest, expected = get_hash(model), model(IDS).logits
    assert_same(model.to("cuda")(IDS.cuda()).logits.cpu(), expected)
    with use_backend(Reference()):
        assert_same(model(IDS.cuda()).logits.cpu(), expected)
    assert_same(copy.deepcopy(model)(IDS.cuda()).logits.cpu(), expected)
    model.save_pretrained(tmp_path / "saved")
    exported = export_onnx(model, tmp_path / "onnx")
    assert get_hash(model) == get_hash(load(tmp_path / "saved")) == digest
    assert_same(model.cpu()(IDS).logits, expected)
    assert find_difference(exported, model) is None


@pytest.mark.parametrize("kind", ["own", "dynamic", "static"])
def test_any_split_of_the_cache(model, gpu, kind):
    cache = {"own": gpu.new_cache(), "dynamic": DynamicCache(), "static": StaticCache(gpu.config, 64)}[kind]
    assert_same(stepwise(gpu, IDS, [1, 30, 1, 1, 5, 7], cache), model(IDS).logits)


def test_one_graph_serves_any_cache(model, gpu, monkeypatch):
    """The cache is reallocated as it grows, and a longer mask takes a second graph."""
    ids, captures, begin = seeded.integers((1, 1100), 300, 1), [], torch.cuda.CUDAGraph.capture_begin
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *a, **k: captures.append(begin(*a, **k)))
    expected = model(ids).logits
    with use_backend(backend := Triton()):
        with torch.inference_mode():
            assert_same(stepwise(gpu, ids[:, :80], [10] + [1] * 70), expected[:, :80])
        assert_same(stepwise(gpu, ids, [1000] + [1] * 100), expected)
    assert "CUDA graph" in backend.kernels_used
    assert len(captures) == 2


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate_with_left_padding(model, gpu, options):
    mask = (torch.arange(45) >= torch.tensor([[0], [9], [40]])).long()
    options = options | GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    ours = gpu.generate(IDS.cuda(), attention_mask=mask.cuda(), **options)
    assert_same(torch.stack(ours.logits).cpu(), torch.stack(model.generate(IDS, attention_mask=mask, **options).logits))


def test_an_edited_weight_is_not_run_stale(model, gpu):
    before = stepwise(gpu, IDS[:, :3], 1)
    for one in (model, gpu):
        one.model.layers[0].mlp.up_proj.a.values[:50].neg_()
    after = stepwise(gpu, IDS[:, :3], 1)
    assert not torch.equal(before, after)
    assert_same(after, model(IDS[:, :3]).logits)


def test_several_python_threads(model, gpu):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda ids: stepwise(gpu, ids[None], [20] + [1] * 25), IDS))
    assert_same(torch.cat(found), model(IDS).logits)


def test_threads_capture_and_replay_their_own_models(model, small):
    """Each batch size takes a capture, so one thread captures while the others replay or prefill."""

    def decode(gpu):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [stepwise(gpu, IDS[:batch], [20] + [1] * 25) for batch in (1, 2, 3)]

    expected, copies = model(IDS).logits, [load(small.checkpoint, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(decode, copies):
            for logits in found:
                assert_same(logits, expected[: len(logits)])


def test_compile(model, gpu):
    assert_same(torch.compile(gpu)(IDS.cuda(), use_cache=False).logits.cpu(), model(IDS).logits)


@pytest.mark.parametrize(
    ("shape", "sparsity", "bits"),
    [(SHAPES["smollm2-135m"], 0.5, 16), (SMALL, None, 8), (SHAPES["llama-3.2-1b"] | {"vocab_size": 999}, 0.5, 16)],
)
def test_other_shapes(shape, sparsity, bits):
    model, ids = seeded_model(shape | {"num_hidden_layers": 2}, sparsity, bits), seeded.integers((1, 2100), 300, 2)
    expected = model(ids).logits
    assert_same(stepwise(model.cuda(), ids, [2090] + [1] * 10), expected)


def test_an_input_on_the_wrong_device(gpu):
    with pytest.raises(BadInput, match="an input is on cpu, but the model is on cuda:0"):
        gpu(IDS)


@pytest.mark.parametrize("devices", ["cpu,cuda", "cuda"])
def test_verify(cli, small, devices):
    sources = ["--base_model", small.base, "--tensors_path", small.factors]
    result = cli("verify", small.checkpoint, "--devices", devices, *sources, "--json")
    runs = {(run["runner"], run["device"]): run for run in json.loads(result.out)["runs"]}
    assert result.status == 0
    assert {("dense reference", "cuda:0"), ("Triton", "cuda:0"), ("ONNX Runtime", "cpu")} < runs.keys()
    assert (("dense reference", "cpu") in runs) == ("cpu" in devices)
    assert "CUDA graph" in runs["Triton, cached decoding", "cuda:0"]["kernel"]


def test_a_generation_replays_on_both_devices(cli, files):
    options = [files.checkpoint, "--prompt", "w1 w2", "--seed", 3, "--max_new_tokens", 20]
    there = cli("generate", *options, "--device", "cuda", "--receipt", files.root / "receipt.json")
    assert there.out == cli("generate", *options).out
    replay = json.loads(cli("verify", files.checkpoint, "--replay", files.root / "receipt.json", "--json").out)
    assert replay["ok"]
    assert [run["device"] for run in replay["runs"]][:2] == ["cpu", "cuda:0"]


def test_two_ranks_on_one_gpu(files, capfd):
    with pytest.raises(CalledProcessError):
        torchrun(2, "generate", files.checkpoint, "--prompt", "w1 w2", "--device", "cuda:0")
    assert "ranks 0 and 1 are on the same GPU" in capfd.readouterr().err


def test_compress_and_eval(cli, files):
    (text := files.root / "text.txt").write_text(" ".join(f"w{i}" for i in seeded.integers((600,), 64, 0).tolist()))
    options, found = ["--base_model", files.base, "--calibration", text, "--samples", 8, "--context", 64], {}
    for device in ("cpu", "cuda"):
        assert cli("compress", *options, "--device", device, "--output", files.root / device).status == 0
        scoring = ["eval", files.root / device, "--text", text, "--base_model", files.base, "--json"]
        found[device] = json.loads(cli(*scoring, "--device", "cuda").out)
        assert found[device] == json.loads(cli(*scoring).out)
    assert found["cuda"]["mean_kl"] == pytest.approx(found["cpu"]["mean_kl"], rel=0.3)


def test_the_engine(talker):
    samplers = (Sampler(temperature=seed % 2, seed=seed) for seed in range(5))
    requests = [Request("hello " * (9 + 4 * x.seed), None, 30, x, logprobs=1, receipt=True) for x in samplers]
    on_cpu, on_gpu = (
        [(x.logprobs, x.receipt["layers"]) for x in engine.generate_all(requests)]
        for engine in (Engine(talker.model), Engine(talker.model, talker.draft, device="cuda", memory=2 * 10**5))
    )
    assert on_gpu == on_cpu
