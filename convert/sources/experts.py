"""Experts' tensors as others lay them out, to and from our stacks, in which one expert's rows follow another's.

transformers holds a block's experts in three-dimensional tensors, with gate and up together. It saves those of a
Mixtral or a Qwen apart. gpt-oss has them transposed, with gate's and up's rows taking turns, and saves them so.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.formats.codes import Codes
from ...sparse_ops.model.architecture import Architecture, MixtureLayout, Projection
from .weights import Readers

MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
FUSED = re.compile(r"(.*\.mlp\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales|_scale_inv)")
SIDES: dict[str, dict[str, int | None]] = {"down": {"down": None}, "gate_up": {"gate": 0, "up": 1}}
PARTS = {"": "weight", "_scale_inv": "weight_scale_inv"}
MLX = re.compile(r"(.*\.mlp)\.(?:switch_mlp|experts)\.((?:gate|up|down)_proj)\.(weight|scales|biases|bias)")
WIDENED = "widened, since a layer's experts must be quantised alike, with their columns in order: layers of experts"


def expert_name(stack: str, expert: int) -> str:
    """`….experts.up_proj` as `….experts.3.up_proj`."""
    parent, _, name = stack.rpartition(".")
    return f"{parent}.{expert}.{name}"


def each_expert(model: Architecture) -> dict[str, Projection]:
    shapes = model.projections()
    return {
        expert_name(stack, expert): shapes[stack]._replace(m=shapes[stack].m // layout.count)
        for stack, layout in model.stacks.items()
        for expert in range(layout.count)
    }


def _usual_name(name: str) -> str:
    if ".block_sparse_moe." not in name:
        return name
    for ours, theirs in MIXTRAL.items():
        name = name.replace(f".{theirs}.", f".{ours}.")
    return name.replace(".block_sparse_moe.", ".mlp.")


def _rows(name: str, read: Callable[[], Tensor], count: int, cut: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    if (x := read()).ndim < 2 or len(x) != count:
        raise BadInput(f"{name} has the shape {list(x.shape)}, but the config has {count} experts")
    return cut(x).flatten(0, 1).contiguous()


def _cut(layout: MixtureLayout, is_weight: bool, side: int | None, x: Tensor) -> Tensor:
    """`side` is 0 for gate and 1 for up."""
    x = x.mT if layout.style == "gpt_oss" and is_weight else x
    if side is None:
        return x
    return x[:, side::2] if layout.style == "gpt_oss" else x.tensor_split(2, 1)[side]


def unfused(stored: Readers, model: Architecture) -> Readers:
    """With our names, and with tensors that hold all of a block's experts as stacks."""
    readers: Readers = {}
    for name, read in stored.items():
        found = {(usual := _usual_name(name) if model.stacks else name): read}
        if (fused := FUSED.fullmatch(usual)) and (layout := model.stacks.get(f"{fused[1]}.down_proj")):
            part, cut = PARTS.get(fused[3], fused[3][1:]), partial(_cut, layout, not fused[3])
            found = {
                f"{fused[1]}.{x}_proj.{part}": partial(_rows, name, read, layout.count, partial(cut, side))
                for x, side in SIDES[fused[2]].items()
            }
        elif (mlx := MLX.fullmatch(usual)) and (layout := model.stacks.get(stack := f"{mlx[1]}.experts.{mlx[2]}")):
            found = {f"{stack}.{mlx[3]}": partial(_rows, name, read, layout.count)}
        if twice := found.keys() & readers.keys():
            raise BadInput(f"two of its tensors stand for {min(twice)}; one is {name}")
        readers |= found
    return readers


def _joined_floats(readers: Readers, shape: tuple[int, ...]) -> Tensor:
    """It fills one tensor, so that the stack is not held twice."""
    whole = None
    for expert, (name, read) in enumerate(readers.items()):
        if (x := read()).shape != shape or not x.is_floating_point():
            raise BadInput(f"{name} is {x.dtype} {list(x.shape)}, but the config implies floats {list(shape)}")
        x = x.float() if x.element_size() == 1 else x
        whole = x.new_empty(len(readers), *shape) if whole is None else whole
        (whole := whole.to(torch.promote_types(whole.dtype, x.dtype)))[expert] = x
    assert whole is not None
    return whole.flatten(0, 1)


def _with_offsets(x: Codes) -> Codes:
    return x if x.terms.shape[1] == 2 else replace(x, terms=torch.cat([x.terms, x.terms * -(2 ** (x.bits - 1))], 1))


def _form(x: Codes | Tensor) -> Any:
    if isinstance(x, Tensor) or x.order is not None:
        return None
    return x.bits, x.group, x.blocks is None, None if x.levels is None else x.levels.nan_to_num().tolist()


def _joined_codes(each: Sequence[Callable[[int, int], Any]], notes: list[str], m: int, n: int) -> Codes | Tensor:
    layers = [read(m // len(each), n) for read in each]
    if _form(layers[0]) is None or any(_form(x) != _form(layers[0]) for x in layers):
        if WIDENED not in notes and any(isinstance(x, Codes) for x in layers):
            notes.append(WIDENED)
        return torch.cat([x.floats() if isinstance(x, Codes) else x for x in layers])
    if any(x.terms.shape[1] == 2 for x in layers):
        layers = list(map(_with_offsets, layers))
    by_row = [name for name in ("codes", "terms", "blocks") if getattr(layers[0], name) is not None]
    return replace(layers[0], **{name: torch.cat([getattr(x, name) for x in layers]) for name in by_row})


def stacked(readers: Readers, layers: dict[str, Any], model: Architecture, notes: list[str]) -> None:
    """Replaces the readers of experts that are stored apart, as floats and as codes, by those of their stack."""
    shapes = model.projections()
    for stack, layout in model.stacks.items():
        (m, n, biased), names = shapes[stack], [expert_name(stack, expert) for expert in range(layout.count)]
        rows = m // layout.count
        for part, shape in [("weight", (rows, n)), ("bias", (rows,))][: 1 + biased]:
            if f"{stack}.{part}" not in readers:
                if missing := [name for name in names if f"{name}.{part}" not in readers]:
                    raise BadInput(f"the base model has no tensor {missing[0]}.{part}")
                own = {f"{name}.{part}": readers.pop(f"{name}.{part}") for name in names}
                readers[f"{stack}.{part}"] = partial(_joined_floats, own, shape)
        if all(name in layers for name in names):
            layers[stack] = partial(_joined_codes, [layers.pop(name) for name in names], notes)


def as_held(tensors: Mapping[str, Tensor], model: Architecture) -> dict[str, Tensor]:
    """Our tensors as a transformers model holds them. Any of a block's gate come with those of its up."""
    held = {}
    for name, x in tensors.items():
        stack, _, part = name.rpartition(".")
        if (layout := model.stacks.get(stack)) is None:
            held[name] = x
        elif not stack.endswith("up_proj"):
            x = x.unflatten(0, (layout.count, -1))
            if stack.endswith("gate_proj"):
                up = tensors[name.replace("gate_proj", "up_proj")].view(x.shape)
                x = torch.stack([x, up], 2 if layout.style == "gpt_oss" else 1).flatten(1, 2)
            x = x.mT.contiguous() if layout.style == "gpt_oss" and part == "weight" else x
            held[stack.replace("gate_proj", "gate_up_proj") + "_bias" * (part == "bias")] = x
    return held


def as_saved(tensors: Mapping[str, Tensor], model: Architecture) -> Iterator[tuple[str, Tensor]]:
    """The same as transformers saves them, which is what other tools read."""
    if (style := next((x.style for x in model.stacks.values()), None)) == "gpt_oss":
        yield from as_held(tensors, model).items()
        return
    for name, x in tensors.items():
        layer, _, part = name.rpartition(".")
        is_mixtral = style == "mixtral" and ".mlp." in name
        theirs = layer.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else layer
        if layer not in model.stacks:
            yield f"{theirs}.{part}", x
            continue
        parent, _, own = theirs.rpartition(".")
        for expert, rows in enumerate(x.chunk(model.stacks[layer].count)):
            yield f"{parent}.{expert}.{MIXTRAL[own] if is_mixtral else own}.{part}", rows.clone()
