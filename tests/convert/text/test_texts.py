"""Texts, chats and their files give the ids that the tokenizer gives the whole text."""

import json
import random
from datetime import datetime
from itertools import repeat

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from samebits.convert.text import tokens as texts
from samebits.convert.text.documents import file_ids, read_documents
from samebits.convert.text.tokens import chat_text, token_ids
from samebits.sparse_ops import BadInput

WORDS = ["the", " the", " tide", "water", "  ", "\n", "\n\n", "2024", "7", "é", "e\u0301", "海", "🌊", "<s>", ".", "aa"]
PROSE = "".join(random.Random(0).choices(WORDS, k=3000))
TEXTS = {
    "prose": PROSE,
    "long runs": "".join(PROSE[: 301 + i] + run * (701 + i) for i, run in enumerate(["7", " ", "a", "\n", "🌊"] * 2)),
    "one word": "a" * 3001,
    "whole chunks": PROSE[:1024],
    "empty": "",
}
TURNS = [{"role": "user", "content": "the tide"}, {"role": "assistant", "content": "water"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def trained(kind):
    """As Llama 3's, Llama 2's, or a table of words. Each puts <s> before a text and </s> after it."""
    special = {"special_tokens": ["<s>", "</s>", "?"], "show_progress": False}
    core = Tokenizer(models.WordLevel(unk_token="?") if kind == "words" else models.BPE(unk_token="?"))
    if kind == "bytes":
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+"), "isolated")
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "pieces":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(**special) if kind == "words" else trainers.BpeTrainer(vocab_size=90, **special)
    core.train_from_iterator(TEXTS.values(), trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=TEMPLATE)


@pytest.fixture
def tokenizer():
    return trained("bytes")


@pytest.mark.parametrize("kind", ["bytes", "pieces", "words"])
def test_chunks_give_the_whole_texts_ids(kind, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK", 512)
    monkeypatch.setattr(texts, "MARGIN", 64)
    tokenizer = trained(kind)
    for name, text in TEXTS.items():
        whole = tokenizer(text).input_ids
        for limit in (None, 1, 200, len(whole) - 1, len(whole) + 1):
            assert token_ids(tokenizer, text, limit).tolist() == whole[:limit], (name, limit)
        assert token_ids(tokenizer, iter(text)).tolist() == whole


def test_only_what_is_needed_is_read(tokenizer):
    pieces = repeat(PROSE, 1000)
    assert token_ids(tokenizer, pieces, 100).tolist() == tokenizer(PROSE).input_ids[:100]
    assert len(list(pieces)) > 980


def test_half_a_character(tokenizer):
    with pytest.raises(BadInput, match=r"character 3 .*\\ud83c.*surrogate"):
        token_ids(tokenizer, "a \ud83c")
    with pytest.raises(BadInput, match="surrogate"):
        chat_text(tokenizer, [{"role": "user", "content": "\udce9"}], True, datetime(2020, 1, 1))


@pytest.mark.parametrize("start", ["", "\n", "  ", "  {% if true %}\n{% endif %}", "{#- a -#} "])
def test_a_chat_is_rendered_as_transformers_renders_it(tokenizer, start):
    tokenizer.chat_template = {"default": start + TEMPLATE + "{{ add_generation_prompt }}\n", "other": "no"}
    expected = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, tokenize=False)
    assert chat_text(tokenizer, TURNS, True, datetime(2020, 1, 1)) == expected


def test_a_template_is_told_the_date(tokenizer):
    tokenizer.chat_template = (
        "{% macro year() %}{{ strftime_now('%Y') | int + 1 }}{% endmacro %}"
        "{% if strftime_now is defined %}{{ strftime_now('%d %b') | upper }} {{ year() }}{% endif %}"
    )
    assert chat_text(tokenizer, TURNS, False, datetime(1999, 3, 4)) == "04 MAR 2000"


@pytest.mark.parametrize("template", [None, "{% if %}", "{{ none + 1 }}", "{{ raise_exception('no') }}", {"rag": "x"}])
def test_a_template_that_fails(tokenizer, template):
    tokenizer.chat_template = template
    with pytest.raises(BadInput, match="chat template"):
        chat_text(tokenizer, TURNS, False, datetime(2020, 1, 1))


RECORDS = [{"text": "a\u2028b", "id": 1}, "c", {"messages": TURNS}, TURNS]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize("suffix", ["jsonl", "JSON"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=1),
        "[" + LINES.replace("\n", "\n,") + "]",
    ],
)
def test_forms_of_json(tokenizer, tmp_path, suffix, content):
    (path := tmp_path / f"text.{suffix}").write_bytes(content.encode())
    chat = "<s>user: the tide\nassistant: water\n"
    assert "".join(read_documents(path, tokenizer)) == f"a\u2028b\n\nc\n\n{chat}\n\n{chat}"


def test_a_chat_file_starts_with_one_start_token(tokenizer, tmp_path):
    (path := tmp_path / "chat.json").write_text(json.dumps({"messages": TURNS}, indent=1))
    assert file_ids(tokenizer, path, 90).tolist()[:-1] == tokenizer.apply_chat_template(TURNS)["input_ids"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n{"content": "b"}', r"line 2: the record has the keys \['content'\]"),
        (b'"a"\n\n{"text": "b"\n"c"', "line 3, column 13: it is neither"),
        (b'[\n"a",\n"b"\n"c"]', "line 4, column 1: it is neither"),
        (b'["a", 3]', "item 2: the record is 3"),
        (b'"a"\n"\\ud83d"', "line 2: character 1 .* surrogate"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', 'line 1: .*"role"'),
        (b"[" * 10**5, "line 1: it is neither"),
        ('"é"'.encode("cp1252"), "not UTF-8 text: it has the byte 0xe9"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'"the tide"', "has the token .* outside the model's vocabulary of 3"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_used(tokenizer, tmp_path, content, message):
    (path := tmp_path / "text.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        file_ids(tokenizer, path, 3)
