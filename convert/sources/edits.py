"""Finds what was done to a model in memory that neither its config nor its weights record."""

import re
from typing import Any

import torch
from torch import nn

from ...sparse_ops import BadInput
from .names import FIELDS
from .stock import stock_skeleton

# These libraries move tensors and record outputs through hooks, which change no result. The last also rounds
# activations, which the config records.
PLUMBING = ("accelerate.", "transformers.", "compressed_tensors.")
# These replace a layer by one of their own, whose tensors say all that it does.
LAYERS_FROM = ("bitsandbytes.", "gptqmodel.", "compressed_tensors.", "peft.", "transformers.integrations.")
SETTINGS = ("is_causal", "sliding_window", "use_rope", "top_k", "norm_topk_prob")  # besides those that are floats


def _is_plumbing(function: Any) -> bool:
    return (getattr(getattr(function, "func", function), "__module__", None) or "").startswith(PLUMBING)


def _wraps_for_plumbing(forward: Any) -> bool:
    """A wrapper's `__module__` may be that of what it wraps, so a plain function is known by its globals."""
    if hasattr(forward, "func"):
        return _is_plumbing(forward)
    return getattr(forward, "__globals__", {}).get("__name__", "").startswith("compressed_tensors.")


def _edit(module: nn.Module, stock: nn.Module) -> str | None:
    if type(module).forward is not type(stock).forward and not type(module).__module__.startswith(LAYERS_FROM):
        return f"is a {type(module).__name__}, where its config gives a {type(stock).__name__}"
    own_forward = vars(module).get("forward", module.forward)
    if getattr(own_forward, "__func__", None) is not type(module).forward and not _wraps_for_plumbing(own_forward):
        return "has had its forward replaced"
    if not all(map(_is_plumbing, [*module._forward_pre_hooks.values(), *module._forward_hooks.values()])):
        return "has a forward hook"
    if (inner := getattr(module, "base_layer", None)) is not None:  # an adapter's wrapper
        return _edit(inner, stock)
    for key, expected in vars(stock).items():
        matters = key in SETTINGS or (type(expected) is float and "dropout" not in key)
        if matters and getattr(module, key, None) != expected:
            return f"has {key}={getattr(module, key, None)}, where its config gives {expected}"
    # longrope overwrites its frequencies for a long text, and restores them from the original ones.
    prefix = "original_" * (getattr(stock, "rope_type", None) == "longrope")
    for key, theirs in stock.named_buffers(recurse=False):
        if key == "embed_scale" or re.fullmatch(rf"(\w+_attention_)?{prefix}inv_freq", key):
            ours = getattr(module, key).cpu().float()  # `.half()` and `.bfloat16()` round it
            if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=2**-7, atol=2**-24):
                return f"has {'another scale' if key == 'embed_scale' else 'other frequencies'} than its config gives"
    return None


def refuse_edits(model: Any) -> None:
    """The exact model is built from the config and the weights alone, so it would lose any other change."""
    modules = dict(model.named_modules(remove_duplicate=False))
    modules |= {name.replace(".original_module.", "."): x for name, x in modules.items()}  # of PEFT's modules_to_save
    for name, stock in stock_skeleton(model.config).named_modules():
        if hasattr(modules.get(name), FIELDS[0]):  # a layer of the published kernel
            continue
        if edit := _edit(modules[name], stock) if name in modules else "is missing":
            raise BadInput(f"{name or 'the model'} {edit}; the exact model would lose that, so undo it first")
