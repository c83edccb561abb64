import io
import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import huggingface_hub
import pytest

from samebits.convert import load
from samebits.sparse_ops import BadInput, Sampler
from samebits.verify import Engine, Request

SYSTEM, USER = {"role": "system", "content": "be brief"}, {"role": "user", "content": "héllo\nthere"}


@pytest.fixture
def typed(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))


@pytest.fixture
def generate(cli, talker):
    def run(*options):
        result = cli("generate", talker.model, "--max_new_tokens=12", "--seed=2", *options)
        assert result.status == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


@pytest.fixture
def expected(talker):
    engine = Engine(talker.model)
    return lambda **asked: engine.generate(Request(max_new_tokens=12, sampler=Sampler(1.0, seed=2), **asked))


def test_each_way_to_give_a_chat(generate, expected, typed, tmp_path):
    files = {"list": json.dumps([SYSTEM, USER], indent=1), "object": json.dumps({"messages": [SYSTEM]})}
    for name, text in (files | {"lines": f"{json.dumps(SYSTEM)}\n{json.dumps(USER)}\n"}).items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    typed("\ufeffhéllo\r\nthere\r\n".encode())
    reply = expected(messages=[SYSTEM, USER])
    for options in (
        ["--system", "be brief"],
        ["--system", "be brief", "--prompt", USER["content"]],
        ["--messages", tmp_path / "list"],
        ["--messages", tmp_path / "lines"],
        ["--messages", tmp_path / "object", "--prompt", USER["content"]],
    ):
        (result,) = generate("--json", *options)
        assert (result["text"], result["tokens"], result["prompt_tokens"]) == (
            reply.text,
            reply.tokens,
            reply.prompt_tokens,
        )
        assert result["tokens_per_second"] > 0


def test_a_file_of_prompts(generate, expected, talker, tmp_path):
    lines = ["a", {"prompt": "b", "id": 7}, [USER], {"messages": [SYSTEM, USER]}, {"text": "c"}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    asked = [{"prompt": "a"}, {"prompt": "b"}, {"messages": [USER]}, {"messages": [SYSTEM, USER]}, {"prompt": "c"}]
    results = generate("--prompts", path, "--draft", talker.draft, "--stop", "e", "--stop", "7", "--logprobs", 1)
    assert [x["text"] for x in results] == [expected(stop=["e", "7"], **x).text for x in asked]
    assert [x.get("id") for x in results] == [None, 7, None, None, None]
    assert all(len(x["logprobs"]) == len(x["tokens"]) for x in results)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('"a"\n""', ["--prompts", "FILE"], "line 2: the prompt is empty"),
        ('{"prompt": "a", "seed": 1}', ["--prompts", "FILE"], "seed"),
        ("", ["--prompts", "FILE"], "no prompts"),
        ('"a"', ["--prompts", "FILE", "--prompt", "a"], "--prompt does not go"),
        (json.dumps([SYSTEM, USER]), ["--messages", "FILE", "--system", "a"], "system prompt already"),
        (json.dumps([USER]), ["--messages", "FILE", "--receipt", "FILE", "--overwrite"], "is an input"),
        ("[]", ["--messages", "FILE"], "at least one"),
        ("", ["--prompt", "a", "--logprobs", 1], "--json"),
        ("", ["--prompt", "a", "--revision", "main"], "--revision goes with a hub name"),
    ],
)
def test_refusals(cli, talker, tmp_path, text, options, message):
    (tmp_path / "file").write_text(text)
    result = cli("generate", talker.model, *(tmp_path / "file" if x == "FILE" else x for x in options))
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err


def test_chat(cli, talker, expected, typed):
    typed("héllo\\\nthere\n\nmore\n/reset\nhéllo\\\nthere\n/exit\nnever\n".encode())
    result = cli("chat", talker.model, "--system", "be brief", "--seed", 2, "--max_new_tokens", 12)
    first = expected(messages=[SYSTEM, USER]).text
    turns = [{"role": "assistant", "content": first}, {"role": "user", "content": "more"}]
    assert result.out == f"{first}\n{expected(messages=[SYSTEM, USER, *turns]).text}\n{first}\n"


def test_hub_names(cli, talker, tmp_path, monkeypatch):
    def download(name, allow_patterns, revision=None):
        asked.append((name, revision))
        (folder := tmp_path / "cache").mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in talker.model.glob(pattern)):
            shutil.copy(file, folder)
        return folder

    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("hello " * 9)
    for line in (
        "generate us/m --revision v1 --draft us/d@refs/pr/1 --prompt a --max_new_tokens 1",
        "inspect us/m",
        "eval us/m@v2 --text text --context 8",
        "export us/m --format hf --output plain",
    ):
        assert cli(*line.split()).status == 0
    load("us/m", revision="v3")
    assert asked == [
        ("us/m", "v1"),
        ("us/d", "refs/pr/1"),
        ("us/m", None),
        ("us/m", "v2"),
        ("us/m", None),
        ("us/m", "v3"),
    ]
    for typo in ("plain/absent", "absent", "out/absent.onnx"):
        assert (cli("generate", typo, "--prompt=a").status, len(asked)) == (2, 6)
    with pytest.raises(BadInput, match="no revision"):
        load(talker.model, revision="v1")


def test_version(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("--version")
    assert capsys.readouterr().out == f"samebits {version('samebits')}\n"


def test_generate_imports_nothing_slow_and_defers_nothing_that_it_needs(talker, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "samebits.scripts.main",
        "generate",
        talker.model,
        "--chat",
        "--prompt=a",
    ]
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "torch" in imported
    bare = "import sys; from transformers import AutoTokenizer; print(*sys.modules)"  # older ones bring the compiler
    imported -= set(subprocess.check_output([sys.executable, "-c", bare], text=True).split())
    assert not imported & {"torch._dynamo", "transformers.modeling_utils", "onnx", "scipy", "sympy", "fastapi"}
    assert "[transformers]" not in log
    subprocess.run([*command, "--receipt", tmp_path / "receipt.json"], capture_output=True, check=True)
