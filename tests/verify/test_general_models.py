"""Real models from the hub: close to stock, and one hash on every instruction set and thread count."""

import runpy
import subprocess

import pytest
import torch
from helpers import ROOT, assert_same, relative_error, require
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoProcessor, AutoTokenizer

from samebits.convert import from_onnx, make_reproducible
from samebits.sparse_ops import Native, instruction_sets, seeded, use_backend
from samebits.verify import get_hash
from samebits.verify.bench.general import MODELS, Pair
from samebits.verify.onnx_models import distance, graph_runners


def one_hash(pair):
    outputs = [runner.run(pair.feeds)[0] for runner in graph_runners(pair.ours, ["cpu"])]
    assert distance(outputs[0], pair.stock_outputs()) < 1e-5
    (digest,) = {get_hash(found[0]) for found in outputs}
    return digest


@pytest.mark.parametrize("name", ["distilgpt2", "resnet-50", "gpt-oss-experts"])
def test_a_torch_model(name):
    one_hash(MODELS[name](1, 16))


def test_minilm():
    pair = MODELS["all-minilm-l6-v2"](3, 24)
    pair.feeds["attention_mask"][1, 9:] = 0
    assert one_hash(pair) == "907304f89e1bed5fac911c01b404fdba4c22138eded5413c29e64f6c16e2fa89"
    assert_same(pair.ours(**{name: x[1:2] for name, x in pair.feeds.items()}), pair.ours(**pair.feeds)[1:2])


def test_the_smollm2_example(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples/reproduce_smollm2.py"))
    stock, ids = example["export"](path := tmp_path / "model.onnx")
    ours = from_onnx(path)
    assert example["check"](ours, ids)
    assert capsys.readouterr().out.count(example["EXPECTED"]) >= 2
    assert one_hash(Pair(ours, {"input_ids": ids}, stock)) == example["EXPECTED"]


def test_a_sentence_has_the_same_bytes_in_any_batch():
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    words = (ROOT / "LICENSE").read_text().split()
    sentences = [" ".join(words[i : i + 1 + i * 7 % 41]) for i in range(100)]
    ours = make_reproducible(stock, stock.preprocess(sentences[:2]))
    options = {"convert_to_tensor": True, "normalize_embeddings": True}
    alone = torch.stack([ours.encode(sentence, **options) for sentence in sentences])
    assert relative_error(alone, stock.encode(sentences, **options)) < 1e-5
    for size in (7, 100):
        order = seeded.integers((100,), 2**40, size).argsort()
        batches = [[sentences[i] for i in part] for part in order.split(size)]  # `encode` would sort them by length
        assert_same(torch.cat([ours.encode(batch, batch_size=size, **options) for batch in batches]), alone[order])
    ours.max_seq_length, ours.truncate_dim = 4, 9
    assert len(ours.encode(sentences[5], output_value="token_embeddings")) == 4
    assert ours.encode(sentences[5]).shape == (9,)
    assert ours.drivers.graphs == []


def generated_everywhere(stock, prompt, **options):
    """Stock's tokens, once they are ours too, from logits that are the same with every instruction set."""
    ours = make_reproducible(stock, (), {**prompt, "decoder_input_ids": torch.tensor([[0]])}, dynamic=False)
    expected, hashes = stock.generate(**prompt, **options), set()
    for isa in instruction_sets():
        seen = []
        with use_backend(Native(isa)):
            found = ours.generate(**prompt, **options, logits_processor=[lambda _, x, seen=seen: seen.append(x) or x])
        assert torch.equal(found, expected)
        hashes.add(get_hash(seen))
    assert len(hashes) == 1 and len(seen) > 4
    return expected[0]


def test_t5_translates():
    tokenizer, stock = (x.from_pretrained("google-t5/t5-small") for x in (AutoTokenizer, AutoModelForSeq2SeqLM))
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    assert tokenizer.decode(generated_everywhere(stock, prompt), skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_whisper_transcribes(tmp_path):
    require("espeak-ng")
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "a.wav", "The house is wonderful."], check=True)
    rate, sound = wavfile.read(tmp_path / "a.wav")
    processor, stock = (x.from_pretrained("openai/whisper-tiny") for x in (AutoProcessor, AutoModelForSpeechSeq2Seq))
    prompt = processor(resample_poly(sound / 2**15, 16000, rate), sampling_rate=16000, return_tensors="pt")
    assert "house is wonderful" in processor.decode(generated_everywhere(stock, prompt, language="en"))
