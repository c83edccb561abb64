import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samebits.convert.synthetic import SHAPES
from samebits.sparse_ops import Native
from samebits.sparse_ops.backends.table import BACKENDS
from samebits.verify.runtime import open_session, run_on_ids, run_session

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
OTHERS = ROOT / "tests/made_by_others"
needs_shared = pytest.mark.skipif(not (SHARED / "fixtures").is_dir(), reason="../shared/fixtures is absent")

SMALL = SHAPES["small"]
TINY = SMALL | {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "vocab_size": 64}


def tiny(**changes):
    return copy.deepcopy(TINY) | changes


CHAT_ML = (
    "{% for x in messages %}<|start|>{{ x.role }}\n{{ x.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHAT_ML, special=(), added=()):
    """Byte-level BPE, with a few merges. Its first three tokens are special, and 2 ends a turn."""
    merges = [("h", "e"), ("l", "l"), ("he", "ll"), ("Ġ", "t"), ('"', ":"), ("{", '"'), (">", "{"), (">", "x")]
    controls = ["<|pad|>", "<|start|>", "<|end|>"]
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens([*controls, *special])
    inner.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>", chat_template=template)


def assert_same(a, b):
    """The same bytes: unlike `torch.equal`, this tells -0 from +0."""
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    differing = (a.contiguous().view(torch.int32) != b.contiguous().view(torch.int32)).nonzero()
    assert not len(differing), (
        f"{len(differing)} differ; first {a[*differing[0]].item()!r} and {b[*differing[0]].item()!r}"
    )


def relative_error(ours, true):
    return float((ours.double() - true.double()).norm() / true.double().norm())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def flip_byte(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def listing(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def launcher(ranks):
    """The command that stands for `samebits` on so many ranks, over loopback, and its environment."""
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "samebits.scripts.main"]
    return launch if ranks > 1 else [sys.executable, *launch[-2:]], os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}


def torchrun(ranks, *arguments):
    """What a samebits command prints. It must succeed."""
    launch, environment = launcher(ranks)
    return subprocess.check_output([*launch, *map(str, arguments)], text=True, timeout=600, env=environment)


def general_backends(device):
    """Each with a number of threads."""
    listed = [(entry.make(), 1) for entry in BACKENDS if entry.general and entry.runs_on(device)]
    return listed + [(Native(), 3)] * (device == "cpu")


def in_runtime(path, feeds, optimised=True):
    return list(run_session(open_session(Path(path), optimised), feeds))


def onnx_logits(session, ids, mask=None, cached=False):
    return run_on_ids(session, ids, cached, mask=mask)[0]


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")
