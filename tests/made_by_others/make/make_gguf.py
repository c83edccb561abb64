"""Tiny models through llama.cpp's converter and quantiser, with its logits and token ids. Give its source folder."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import llama_cpp
import numpy as np
import sentencepiece
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

OUT, IDS = Path("gguf"), list(range(3, 300, 13))
TEXTS = [
    "It's 1234567 or 3.14; I'LL say HelloWorld/path\n",
    "a  b     c" + " " * 19 + "d \n\n\te\r\n ",
    "你好世界 日本語のテキスト 한국어 café e\u0301 🙂",
    "<s>user 12</s> <s>  </s>",
]
PRE = ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o", "deepseek-coder")
SIZES = {"vocab_size": 352, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
SCALED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {  # the config, the converter's options, and the quantiser's type
    "llama": ({"hidden_size": 256, "rope_parameters": LLAMA3}, [], "Q3_K_M"),
    "qwen2": ({"hidden_size": 64, "rope_parameters": SCALED | {"rope_type": "yarn"}}, [], "Q5_1"),
    "qwen3": ({"hidden_size": 64, "head_dim": 32, "tie_word_embeddings": True}, ["--split-max-tensors", "8"], None),
}


def open_model(path, **options):
    return llama_cpp.Llama(str(path), verbose=False, **options)


def token_ids(path):
    model = open_model(path, vocab_only=True)
    return [model.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS]


def save_model(folder, family, settings):
    torch.manual_seed(0)
    sizes = SIZES | {"intermediate_size": settings["hidden_size"], "max_position_embeddings": 128}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | settings))
    for name, x in model.named_parameters():
        x.data = torch.randn(x.shape) * x.shape[-1] ** -0.5 + ("norm" in name)
    model.save_pretrained(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 9),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=352,
        byte_fallback=True,
        character_coverage=0.98,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    template = "{% for x in messages %}<s>{{ x.content }}</s>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def make_model(family, scratch):
    settings, options, kind = MODELS[family]
    save_model(scratch / family, family, settings)
    first = (scratch if kind else OUT) / f"{family}.gguf"
    command = [sys.executable, Path(sys.argv[1], "convert_hf_to_gguf.py"), scratch / family, "--outfile", first]
    subprocess.run([*command, "--outtype", "f16" if kind else "q8_0", *options], check=True)
    if kind:
        wanted = llama_cpp.llama_model_quantize_default_params()
        wanted.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert not llama_cpp.llama_model_quantize(bytes(first), bytes(OUT / first.name), ctypes.byref(wanted))
    (model := open_model(path := min(OUT.glob(f"{family}*.gguf")), logits_all=True, n_ctx=64)).eval(IDS)
    np.save(OUT / f"{family}.npy", model.scores[: len(IDS)].astype(np.float16))
    return token_ids(path)


def write_vocabulary(path, pre):
    """Its merges were learnt on uncut text, so they cross the cuts of any wrong pattern."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[start : start + size] for text in TEXTS for size in (2, 3, 4) for start in range(len(text))]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator(pieces, trainer)
    tokens, writer = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id), gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(tokens) - 2))
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return token_ids(path)


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        ids = {family: make_model(family, Path(scratch)) for family in MODELS}
    words = {pre: write_vocabulary(OUT / "vocabulary.gguf", pre) for pre in PRE}
    (OUT / "expected.json").write_text(json.dumps({"input": IDS, "texts": TEXTS, "ids": ids, "by pre": words}) + "\n")
