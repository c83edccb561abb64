"""The command line and the bookkeeping that the scripts here share."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

KEPT = {"config.json", "quantize_config.json", "adapter_config.json", "model.safetensors.index.json"}


def load(source, dtype=None):
    return AutoModelForCausalLM.from_pretrained(source, torch_dtype=dtype or "auto").eval()


def matrices(model):
    """The 2-D floating-point weights of a model."""
    state = model.state_dict()
    return {k: w for k, w in state.items() if k.endswith(".weight") and w.ndim == 2 and w.is_floating_point()}


def samples(source, count=4, length=128):
    """Random tokens to calibrate on."""
    vocab = AutoConfig.from_pretrained(source).vocab_size
    return torch.randint(3, vocab, (count, length), generator=torch.Generator().manual_seed(0))


def scratch_source(source, scratch):
    """Some libraries insist on a tokenizer. The tiny model has none, so they get a copy of it with one."""
    if not Path(source).is_dir() or Path(source, "tokenizer.json").exists():
        return source
    shutil.copytree(source, scratch, dirs_exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0", bos_token="w1", eos_token="w2")
    tokenizer.save_pretrained(scratch)
    return scratch


def write_fixture(folder, weights):
    for path in folder.iterdir():
        if path.name not in KEPT and path.suffix != ".safetensors":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    products = {k: w.detach().double().numpy() @ np.cos(np.arange(w.shape[1]) ** 2.0) for k, w in weights.items()}
    np.savez_compressed(folder / "expected.npz", **products)


def main(make, variants):
    """`make(source, folder, settings)` saves a variant and returns its weights as the library dequantises them."""
    parser = argparse.ArgumentParser()
    parser.add_argument("variants", nargs="+", metavar="VARIANT", help=", ".join(variants))
    parser.add_argument("--source", default="float")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--full", action="store_true", help="keep the tokenizer, and the changed weights in full")
    args = parser.parse_args()
    for name in args.variants:
        torch.manual_seed(0)
        folder = args.out / name
        weights = make(args.source, folder, variants[name])
        before = matrices(load(args.source, torch.float32))
        assert weights.keys() == before.keys(), weights.keys() ^ before.keys()
        weights = {k: w.detach().float().contiguous().clone() for k, w in weights.items()}
        changed = {k: w for k, w in weights.items() if not torch.equal(w, before[k])}
        errors = [float((w - before[k]).norm() / before[k].norm()) for k, w in changed.items()]
        print(f"\nMADE {name}: {len(changed)} weights changed, by {min(errors):.3f} to {max(errors):.3f}")
        if args.full:
            AutoTokenizer.from_pretrained(args.source).save_pretrained(folder)
            save_file(changed, args.out / f"{name}.ref.safetensors")
        else:
            write_fixture(folder, weights)
