"""How much the loss cares about each output of each layer, from one backward pass made a block at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..pickles import write_pickle
from .blocks import FloatModel, batches, watching


def _loss_gradient(head: torch.nn.Module, hidden: Tensor, ids: Tensor) -> Tensor:
    hidden = hidden.detach().requires_grad_()
    for states, tokens in zip(hidden, ids, strict=True):
        for part, following in zip(states[:-1].split(256), tokens[1:].split(256), strict=True):
            cross_entropy(head(part), following.to(part.device), reduction="sum").backward()
    assert hidden.grad is not None
    return hidden.grad


def second_moments(
    model: FloatModel, ids: Tensor, blocks: Sequence[int], scratch: Path, advance: Callable[[float], None]
) -> dict[str, Tensor]:
    """For each layer of `blocks`, the sums over tokens of its squared inputs, and then of its squared output gradients.

    The blocks' inputs wait on disk, so that memory does not grow with their number.
    """
    shapes, depth = model.base.architecture.blocks[0].shapes, model.config.num_hidden_layers
    found: dict[str, Tensor] = {}
    work = 3 * depth - 2 * min(blocks)  # a backward pass costs two forward ones
    with TemporaryDirectory(dir=scratch) as folder:
        hidden = model.embed(ids)
        for index in range(depth):
            if index >= min(blocks):
                write_pickle(Path(folder, str(index)), hidden)
            block = model.block(index)
            hidden = [model.run(block, x) for x in hidden]
            advance((index + 1) / work)
        with torch.enable_grad():
            head = model.head()
            gradients = [_loss_gradient(head, x, part) for x, part in zip(hidden, batches(ids), strict=True)]
            del head, hidden

            for index in reversed(range(min(blocks), depth)):
                block, sums = model.block(index), {name: torch.zeros(n + m) for name, (m, n) in shapes.items()}
                for i, x in enumerate(torch.load(Path(folder, str(index)), weights_only=True)):
                    with watching(block, [*shapes, *(f">{name}" for name in shapes)]) as seen:
                        y = model.run(block, x.requires_grad_())
                    gradients[i], *slopes = torch.autograd.grad(y, [x, *(seen[name] for name in shapes)], gradients[i])
                    for name, slope in zip(shapes, slopes, strict=True):
                        both = (seen[f">{name}"].detach(), slope)
                        sums[name] += torch.cat([part.square().sum((0, 1)) for part in both]).cpu()
                if index in blocks:
                    found |= {f"model.layers.{index}.{name}": total for name, total in sums.items()}
                advance((3 * depth - 2 * index) / work)
    return found
