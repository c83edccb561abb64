import shutil
from types import SimpleNamespace

import pytest
import triton_backend  # before anything else imports Triton
from helpers import SMALL, byte_tokenizer, tiny
from hypothesis import settings
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samebits.convert import convert, export_onnx, load
from samebits.convert.synthetic import seeded_model, write_sources
from samebits.scripts.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
if not triton_backend.HAS_TRITON:
    collect_ignore = ["sparse_ops/backends/gpu", "scripts/test_on_a_gpu.py", "test_gpu_script.py"]


def write_tokenizer(folder):
    """Its words are w0 to w63."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = (
        "{% for x in messages %}w7 {{ x.content }}{% endfor %}{% if add_generation_prompt %} w8{% endif %}"
    )
    tokenizer.save_pretrained(folder)


def make_files(folder, settings):
    base, factors = write_sources(folder, settings)
    write_tokenizer(base)
    convert(base, factors, folder / "checkpoint")
    export_onnx(load(folder / "checkpoint"), folder / "onnx")
    return folder


def paths(folder):
    return SimpleNamespace(root=folder, **{name: folder / name for name in ("base", "factors", "checkpoint", "onnx")})


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Wider than two blocks. Read only."""
    return paths(make_files(tmp_path_factory.mktemp("small"), SMALL))


@pytest.fixture(scope="session")
def tiny_original(tmp_path_factory):
    return make_files(tmp_path_factory.mktemp("tiny"), tiny())


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A tiny model with a real kind of tokenizer and chat template, and a poor draft for it. Read only."""
    folder = tmp_path_factory.mktemp("talker")
    for name, depth in (("model", 2), ("draft", 1)):
        settings = tiny(vocab_size=288, num_hidden_layers=depth, eos_token_id=2, max_position_embeddings=1024)
        seeded_model(settings, None, 8).save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
    return SimpleNamespace(model=folder / "model", draft=folder / "draft")


@pytest.fixture
def files(tiny_original, tmp_path):
    """A tiny model's sources, checkpoint and export, free to be damaged."""
    return paths(shutil.copytree(tiny_original, tmp_path / "files"))


@pytest.fixture
def model(small):
    return load(small.checkpoint)


@pytest.fixture
def cli(capsys):
    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
