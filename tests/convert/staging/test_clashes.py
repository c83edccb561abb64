"""An output is not an input, a special file, another output, or another run's."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import listing

from samebits.convert import convert, load
from samebits.convert.compress import compress
from samebits.convert.finetune import Settings, finetune
from samebits.convert.staging import reading, staged_file
from samebits.sparse_ops import BadInput, seeded
from samebits.verify import get_hash

TRAIN = "finetune checkpoint --text text.txt --context 8 --steps 3"
GENERATE = "generate checkpoint --prompt w1 --max_new_tokens 2"
QUICK = Settings(steps=3, context=8)


@pytest.fixture(autouse=True)
def folder(files, monkeypatch):
    monkeypatch.chdir(files.root)
    for name in ("text.txt", "text.csv"):
        (files.root / name).write_text(" ".join(f"w{i}" for i in seeded.integers((200,), 64, 0).tolist()))
    os.symlink("text.txt", "link.txt")
    os.symlink("checkpoint", "alias")
    os.mkfifo("pipe.csv")
    os.symlink("pipe.csv", "pipe-link")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --output out --receipt text.txt", "is an input"),
        (f"{TRAIN} --output out --receipt link.txt", "is an input"),
        (f"{TRAIN.replace('text.txt', 'link.txt')} --output out --receipt base/../text.txt", "is an input"),
        (f"{TRAIN} --output alias", "is an input"),
        (f"{TRAIN} --output out --base_model base --receipt base/config.json", "is an input"),
        (f"{GENERATE} --receipt alias/tokenizer.json", "is an input"),
        (f"{GENERATE} --receipt checkpoint/generation_config.json", "would be read as a part"),
        ("verify checkpoint --text text.csv --report text.csv", "is an input"),
        ("verify checkpoint --onnx onnx --receipt onnx/model.onnx.data", "is an input"),
        ("verify checkpoint --onnx onnx/model.onnx --receipt onnx/model.onnx.data", "is an input"),
        ("verify onnx/model.onnx --receipt onnx/model.onnx.data", "is an input"),
        ("verify checkpoint --reproducer checkpoint/samebits-00001.safetensors", "is an input"),
        ("export checkpoint --output alias", "is an input"),
        ("convert --base_model base --torch_pt_path base/model.safetensors", "is an input"),
        ("convert --base_model base --tensors_path factors --torch_pt_path factors/0/mlp.up_proj/a", "is an input"),
        ("compress --base_model base --output out --save_legacy base", "is an input"),
        (f"{GENERATE} --receipt pipe.csv", "must be a plain file"),
        (f"{GENERATE} --receipt pipe-link", "must be a plain file"),
        ("verify checkpoint --report pipe.csv", "must be a plain file"),
        ("export checkpoint --output pipe.csv", "is a file"),
        ("verify checkpoint --receipt r.csv --report base/../r.csv", "two outputs"),
        ("verify checkpoint --receipt r.json --reproducer r.json", "two outputs"),
        ("convert --base_model base --output out --torch_pt_path out", "two outputs"),
        ("convert --base_model base --output out --torch_pt_path out/config.json", "would share files"),
        ("convert --base_model base --tensors_path factors --output l/factors --save_per_layer l", "two outputs"),
        ("compress --base_model base --output out --save_legacy out", "two outputs"),
        ("compress --base_model base --output out --save_legacy out.partial/factors", "would share files"),
        (f"{TRAIN} --output out --receipt out.partial/state.pt", "would share files"),
        ("convert --base_model base --tensors_path factors --output factors/0/new", "as a layer"),
        ("export checkpoint --output=", "path is empty"),
    ],
)
def test_refused_at_once(cli, files, line, message):
    before = listing(files.root)
    result = cli(*line.split(), "--overwrite")
    assert (result.status, message in result.err) == (2, True), result.err
    assert listing(files.root) == before


@pytest.mark.parametrize(
    "line",
    [
        "export checkpoint --output checkpoint/onnx",
        f"{GENERATE} --receipt checkpoint/receipt.json",
        "convert --base_model base --output base/exact",
        "convert --base_model base --tensors_path factors --output out --save_per_layer out --torch_pt_path out/m.pt",
    ],
)
def test_neighbours_are_no_clash(cli, line):
    for options in ([], ["--overwrite"]):
        result = cli(*line.split(), *options)
        assert result.status == 0, result.err


def test_python_calls_spare_their_inputs(files):
    before = listing(files.root)
    for call in (
        lambda: convert("base", torch_pt_path="base/model.safetensors", overwrite=True),
        lambda: finetune("checkpoint", "text.txt", "alias", QUICK, overwrite=True),
        lambda: compress("base", "base", overwrite=True),
    ):
        with pytest.raises(BadInput, match="is an input"):
            call()
    assert listing(files.root) == before


def test_an_input_that_moves_under_the_output(files):
    with pytest.raises(BadInput, match="is an input"), reading("link.txt"), staged_file("out", True) as path:
        path.write_text("ours")
        os.rename("text.txt", "out")
        os.symlink("out", "text.txt")
    assert (files.root / "link.txt").read_text().startswith("w")


@pytest.mark.parametrize("earlier", [False, True])
def test_two_runs_cannot_share_an_output(files, earlier):
    def others(step, loss):
        for call in (
            lambda: finetune("checkpoint", "text.txt", "out", Settings(steps=2, context=8), overwrite=True),
            lambda: compress("base", "out", overwrite=True),
            lambda: convert("base", None, "out", overwrite=True),
            lambda: convert("base", None, "out.partial", overwrite=True),
        ):
            with ThreadPoolExecutor() as pool, pytest.raises(BadInput, match="another run is writing"):
                pool.submit(call).result()

    if earlier:
        shutil.copytree("checkpoint", "out")
    shared = finetune("checkpoint", "text.txt", "out", QUICK, save_every=1, overwrite=True, progress=others)
    assert get_hash(load("out")) == shared.output_hash == finetune("checkpoint", "text.txt", "alone", QUICK).output_hash
    assert not list(files.root.rglob("*partial*"))


def test_last_good_survives_being_the_input(cli, files):
    again = TRAIN.replace("checkpoint", "out.partial/last-good") + " --output out --overwrite"
    assert cli(*TRAIN.split(), "--output", "out", "--learning_rate", 1e30).status == 2
    (files.root / "out.partial/log.txt").write_text("mine")
    good = listing(files.root / "out.partial/last-good")
    assert "out.partial/last-good-2" in cli(*again.split(), "--learning_rate", 1e30).err
    assert cli(*again.split()).status == 0
    assert listing(files.root / "out.partial/last-good") == good
    assert sorted(os.listdir("out.partial")) == ["last-good", "log.txt"]


@pytest.mark.parametrize("name", ["state.pt", "job.pt"])
def test_a_users_partial_folder_is_left_alone(cli, files, name):
    os.mkdir("out.partial")
    shutil.copy("factors/0/mlp.up_proj/a", f"out.partial/{name}")
    before = listing(files.root)
    assert "in the way" in cli(*TRAIN.split(), "--output", "out", "--overwrite").err
    assert listing(files.root) == before
