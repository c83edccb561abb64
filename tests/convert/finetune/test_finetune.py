import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import edit_json, general_backends, listing, relative_error, tiny
from transformers import AutoModelForCausalLM

from samebits.convert import convert, load
from samebits.convert.finetune import Settings, finetune
from samebits.convert.finetune.trainer import batch_for, training_backend, training_logits
from samebits.convert.synthetic import seeded_model, write_sources
from samebits.sparse_ops import DenseLinear, SparsifiedLinear, cross_entropy, seeded, use_backend
from samebits.sparse_ops.devices import devices_present
from samebits.verify import get_hash, verify_checkpoint
from samebits.verify.quality.evaluation import evaluate
from samebits.verify.runners import threads

QUICK = ["--steps", 6, "--context", 32]
TRAINED = {
    "adamw": "0767a39dc2df5c8bfee6b01c9edc51c7902c669d4c620076623e387dfbcfdbe8",
    "lamb": "bbfcc78e009e2f6593986aae94f2368a9470ca51027a75e426ba3e342947e47e",
}


def write_text(folder, seed=0):
    """Each word is the one before plus 1 or 2, which a model can learn."""
    path = folder / f"text{seed}.txt"
    path.write_text(" ".join(f"w{i % 64}" for i in (seeded.integers((2000,), 2, seed) + 1).cumsum(0).tolist()))
    return path


@pytest.fixture
def run(cli, files):
    text = write_text(files.root)
    return lambda output, *more, text=text: cli(
        "finetune", files.checkpoint, "--text", text, "--output", files.root / output, *more
    )


def receipt_in(folder):
    return json.loads((folder / "finetune.json").read_text())


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 520, "attention_bias": True}, {"model_type": "qwen3", "head_dim": 16}]
)
def test_gradients_agree_with_float64_autograd(tmp_path, changes):
    """Stock transformers, with the product of the two factors as each weight."""
    base, factors = write_sources(tmp_path, tiny(**changes))
    convert(base, factors, tmp_path / "out")
    model, ids = load(tmp_path / "out"), seeded.integers((2, 21), 64, 0)
    backend = training_backend(model, torch.device("cpu"))
    cross_entropy(training_logits(model, backend, ids[:, :-1]), ids[:, 1:]).backward()

    true = {name: model.get_submodule(name).to_dense().double().requires_grad_() for name in backend.factors}
    weights = {}
    for name, layer in model.named_modules():
        if isinstance(layer, SparsifiedLinear):
            weights[f"{name}.weight"] = true[f"{name}.a"] @ true[f"{name}.b"]
        elif isinstance(layer, DenseLinear):
            weights[f"{name}.weight"] = layer.to_dense().double()
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float64)
    logits = torch.func.functional_call(stock, weights, ids[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    assert len(true) == 26
    for name, factor in backend.factors.items():
        assert relative_error(factor.values.grad, true[name].grad[true[name] != 0]) < 1e-5


@pytest.mark.parametrize("device", devices_present())
@pytest.mark.parametrize("optimizer", TRAINED)
def test_one_seed_gives_one_model(small, tmp_path, device, optimizer):
    settings = Settings(steps=2, seed=3, optimizer=optimizer, learning_rate=0.002, batch=2, context=20, dropout=0.1)
    teacher = small.base if optimizer == "lamb" else None
    for index, (backend, count) in enumerate(general_backends(device)):
        with use_backend(backend), threads(count):
            output = tmp_path / str(index)
            receipt = finetune(
                small.checkpoint, write_text(tmp_path), output, settings, base_model=teacher, device=device
            )
        assert receipt.output_hash == get_hash(load(output)) == TRAINED[optimizer]


def test_seeds_and_receipts(run, files):
    result = run("a", *QUICK, "--receipt", copy := files.root / "receipt.json")
    receipt = receipt_in(files.root / "a")
    assert "step 6/6: loss" in result.err and "left" in result.err
    assert receipt == json.loads(copy.read_text())
    assert receipt["model_hash"] == get_hash(load(files.checkpoint))
    assert len({step["weights_hash"] for step in receipt["steps"]}) == 6
    assert not (files.root / "a.partial").exists()
    assert run("b", *QUICK, "--seed", 1).status == 0
    assert receipt_in(files.root / "b")["output_hash"] != receipt["output_hash"]

    assert "the receipt is reproduced" in run("c", "--replay", copy).out
    assert listing(files.root / "c") == listing(files.root / "a")
    assert "the base model differs" in run("d", "--replay", copy, "--base_model", files.base).out
    receipt["steps"][3]["weights_hash"] = "0"
    edit_json(copy, steps=receipt["steps"])
    result = run("d", "--replay", copy)
    assert (result.status, "step 4 differs" in result.out, (files.root / "d").exists()) == (1, True, False)


def test_it_goes_on_after_a_kill(run, files):
    """The killed process also has other kernels, of ours and of torch's."""
    options = [*QUICK, "--save_every", 2, "--dropout", 0.1]
    code = f"""if True:
        import os, sys
        from samebits.scripts import main
        from samebits.scripts.commands import finetune
        finetune.StepLines.__call__ = lambda self, step, loss: step == 4 and os.kill(os.getpid(), {signal.SIGKILL})
        main.main(sys.argv[1:])"""
    arguments = ["finetune", files.checkpoint, "--text", write_text(files.root), "--output", files.root / "a", *options]
    plain = os.environ | {"SAMEBITS_ISA": "portable", "ATEN_CPU_CAPABILITY": "default"}
    assert subprocess.run([sys.executable, "-c", code, *map(str, arguments)], env=plain).returncode == -signal.SIGKILL
    assert not (files.root / "a").exists()
    assert "unfinished run whose seed was 0" in run("a", *options, "--seed", 9).err
    assert "resumed after step 2" in run("a", *options).err
    assert run("b", *options).status == 0
    assert listing(files.root / "a") == listing(files.root / "b")


@pytest.mark.parametrize("bits", [16, 8])
def test_it_learns_with_the_pattern_fixed(files, bits):
    convert(files.base, files.factors, first := files.root / "first", bits=bits)
    finetune(
        first,
        write_text(files.root),
        second := files.root / "second",
        Settings(30, learning_rate=0.03, batch=2, context=32),
    )
    held_out = write_text(files.root, seed=1)
    assert evaluate(second, held_out, context=32).perplexity < 0.5 * evaluate(first, held_out, context=32).perplexity
    before, after = load(first).state_dict(), load(second).state_dict()
    for name, x in after.items():
        trained = name.split(".")[-2] in "ab" and not name.endswith("mask")
        assert (x.shape, x.dtype, torch.equal(x, before[name])) == (before[name].shape, before[name].dtype, not trained)
        assert x.all() or not (trained and name.endswith("values"))
    assert verify_checkpoint(second).problems == []


def test_distilling_moves_towards_the_teacher(files):
    teacher, _ = write_sources(files.root / "teacher", tiny(num_hidden_layers=1))
    settings, text = Settings(20, learning_rate=0.02, batch=2, context=32), write_text(files.root)
    finetune(files.checkpoint, text, files.root / "out", settings, base_model=teacher)
    before, after = (
        evaluate(x, write_text(files.root, 1), context=32, windows=4, base_model=teacher).mean_kl
        for x in (files.checkpoint, files.root / "out")
    )
    assert after < 0.7 * before


def test_each_window_comes_once_in_a_pass():
    batches = [batch_for(step, torch.arange(25), Settings(batch=2, context=4)) for step in range(6)]
    first, second = torch.cat(batches)[:, 0].split(6)
    assert sorted(first.tolist()) == sorted(second.tolist()) == [0, 4, 8, 12, 16, 20]
    assert not torch.equal(first, second)


def test_divergence_leaves_the_last_good_model(run, files):
    result = run("out", *QUICK, "--learning_rate", 1e30)
    assert (result.status, (files.root / "out").exists()) == (2, False)
    assert "the loss is not finite after step 1; lower --learning_rate" in result.err
    ids = torch.tensor([[1, 2, 3]])
    good = load(files.root / "out.partial/last-good")
    assert relative_error(good(ids).logits, load(files.checkpoint)(ids).logits) < 1e-3
    assert run("out", *QUICK, "--overwrite").status == 0


def test_bad_input(cli, run, files):
    (empty := files.root / "empty.txt").write_text("")
    (short := files.root / "short.txt").write_text("w1 w2 w3")
    shutil.copytree(files.checkpoint, dense := files.root / "dense")
    seeded_model(tiny(), None).save_pretrained(dense)
    before = listing(files.root)
    for result, message in [
        (run("out", text=empty), "empty.txt is empty"),
        (run("out", text=short), "has only 3 tokens, and one step takes 257"),
        (run("out", text=files.root / "absent.txt"), "absent.txt"),
        (run("out", "--learning_rate", "nan"), "learning_rate is nan"),
        (run("out", "--dropout", 1), "dropout probability"),
        (run("out", "--device", "cuda:99"), "cuda:99"),
        (run("out", "--replay", files.checkpoint / "config.json"), "not the receipt of a fine-tuning"),
        (run("dense"), "already exists"),
        (cli("finetune", dense, "--text", write_text(files.root), "--output", files.root / "out"), "no sparse layer"),
    ]:
        assert result.status == 2
        assert message in result.err
    assert listing(files.root) == before
