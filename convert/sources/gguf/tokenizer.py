"""A GGUF file's vocabulary as a tokenizer that gives llama.cpp's token ids."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ....sparse_ops import BadInput
from .settings import as_typed

# A file only names the patterns that cut text into words. They are those of each model's own tokenizer.json.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
ENDINGS, LEAD = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]", r"[^\r\n\p{L}\p{N}]?"
SPACES, UPPER, LOWER = r"\s*[\r\n]+|\s+(?!\S)|\s+", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
QWEN, LLAMA3 = (rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{x}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}" for x in ("", "{1,3}"))
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
TAIL = f"(?:{ENDINGS})?"
GPT4O = (
    rf"{LEAD}{UPPER}*{LOWER}+{TAIL}|{LEAD}{UPPER}+{LOWER}*{TAIL}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
WORDS = {
    "gpt-2 phi-2 olmo": [GPT2],
    "smollm starcoder refact command-r minerva-7b": [r"\p{N}", GPT2],
    "llama3 llama-v3 llama-bpe falcon3 dbrx smaug-bpe": [LLAMA3],
    "qwen2 deepseek-r1-qwen stablelm2 megrez": [QWEN],
    "tekken pixtral": [TEKKEN],
    "gpt-4o": [GPT4O],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"],
}
# These take a word that is a token without merging, and start with BOS unless the file says otherwise.
TIKTOKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
# llama.cpp also stops at these, whatever the file says.
ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
HARMONY = ("<|return|>", "<|call|>")  # where a vocabulary has both, "<|end|>" ends only a part of an answer
UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # in a model named Phi-3, the others swallow the spaces after them
NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
SPACE = "▁"


def _own(header: Mapping[str, Any]) -> dict[str, Any]:
    own = {key.removeprefix("tokenizer.ggml."): x for key, x in header.items() if key.startswith("tokenizer.ggml.")}
    defaults = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} if own.get("model") == "llama" else {}
    count = len(own.get("tokens") or ())
    return {key: x for key, x in (defaults | own).items() if not key.endswith("_id") or x in range(count)}


def _byte_level(given: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    name = given.get("pre")
    patterns = next((x for names, x in WORDS.items() if name in names.split()), None)
    if patterns is None:
        found = f"the pre-tokenizer '{name}' is unsupported" if name else "it does not name its pre-tokenizer"
        raise BadInput(f"{found}; tokenizer.ggml.pre must be one of {', '.join(' '.join(WORDS).split())}")
    if given.get("add_space_prefix"):
        raise BadInput("add_space_prefix is unsupported in a byte-level tokenizer")
    merges = [(x[: x.index(" ", 1)], x[x.index(" ", 1) + 1 :]) for x in given["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in TIKTOKEN))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(given: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """It has no list of merges: of all neighbours that make a token, those whose token scores highest go first."""
    tokens, scores = given["tokens"], given.get("scores") or [0] * len(given["tokens"])
    pairs = [
        (x[:cut], x[cut:])
        for x in vocabulary
        for cut in range(1, len(x))
        if x[:cut] in vocabulary and x[cut:] in vocabulary
    ]
    # Among equal scores, as runs of spaces have, the leftmost goes first, and so the longest grows.
    pairs.sort(key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))
    tokenizer = Tokenizer(
        models.BPE(vocabulary, pairs, unk_token=tokens[given["unknown_token_id"]], byte_fallback=True)
    )
    prefixed = given.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        *[decoders.Strip(" ", 1, 0)] * prefixed,
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _build(given: dict[str, Any], is_phi: bool) -> Tokenizer:
    tokens, is_sentencepiece = given["tokens"], given["model"] == "llama"
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = (_sentencepiece if is_sentencepiece else _byte_level)(given, vocabulary)
    kinds = dict(zip(tokens, given.get("token_type") or (), strict=False))
    kinds |= {token: TokenType.CONTROL for token in ENDS + HARMONY if token in vocabulary}
    kinds |= {"</s>": TokenType.CONTROL} if "</s>" in vocabulary and is_sentencepiece else {}
    whole = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(
                x, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=is_phi and x not in UNSTRIPPED
            )
            for x, kind in kinds.items()
            if kind in whole
        ]
    )
    wanted = {"bos": is_sentencepiece or given.get("pre") in TIKTOKEN, "eos": False}
    added = {x: given[f"{x}_token_id"] for x, default in wanted.items() if given.get(f"add_{x}_token", default)}
    one = [x for x in ("bos", "$A", "eos") if x in added or x == "$A"]
    special = [{"id": x, "ids": [number], "tokens": [tokens[number]]} for x, number in added.items()]
    tokenizer.post_processor = processors.TemplateProcessing(
        one, one + [x.replace("$A", "$B") + ":1" for x in one], special
    )
    return tokenizer


def read_tokenizer(header: Mapping[str, Any]) -> Any | None:
    given = _own(header)
    if (kind := given.get("model", "none")) in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise BadInput(f"its kind of tokenizer, '{kind}', is unsupported; gpt2 and llama work")
    try:
        tokenizer = _build(given, bool(re.search("phi-?3", str(header.get("general.name")), re.I)))
    except BadInput:
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise BadInput(f"its tokenizer is incomplete or damaged: {error!r}") from error
    named = {ours: given["tokens"][given[f"{x}_token_id"]] for x, ours in NAMED.items() if f"{x}_token_id" in given}
    prefix = "tokenizer.chat_template"
    templates = {
        key.removeprefix(prefix)[1:] or "default": x for key, x in header.items() if f"{key}.".startswith(f"{prefix}.")
    }
    template = templates["default"] if list(templates) == ["default"] else templates or None
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)


def token_settings(header: Mapping[str, Any]) -> dict[str, Any]:
    """For a config, and a generation config."""
    given = _own(header)
    ends = [given[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in given]
    named = {x: number for number, x in enumerate(given.get("tokens") or ()) if x in ENDS + HARMONY}
    is_harmony = all(x in named for x in HARMONY)
    ends = list(dict.fromkeys(ends + [number for x, number in named.items() if not (is_harmony and x == "<|end|>")]))
    eos = ends[0] if len(ends) == 1 else ends or None
    return {
        "bos_token_id": given.get("bos_token_id"),
        "eos_token_id": eos,
        "pad_token_id": given.get("padding_token_id"),
    }


def generation_settings(header: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """And the keys of those that transformers has no place for."""
    given = {
        key.removeprefix("general.sampling."): x for key, x in header.items() if key.startswith("general.sampling.")
    }
    sampling = {SAMPLING[key]: as_typed(x) for key, x in given.items() if key in SAMPLING}
    is_sampled = {"do_sample": True} if sampling.keys() - {"repetition_penalty"} else {}
    return token_settings(header) | sampling | is_sampled, [key for key in given if key not in SAMPLING]
