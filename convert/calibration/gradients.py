"""How much the loss cares about each output of each layer, from one backward pass made a block at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...sparse_ops.model.architecture import EMBEDDING, HEAD, STACKS
from ..pickles import write_pickle
from .blocks import FloatModel, batches, watching
from .floats import product

HEAD_TOKENS = 256  # whose logits are held at once

Labels = Callable[[Tensor, Tensor], Tensor]  # from probabilities [tokens, vocabulary] and the tokens that do follow


class Seen(NamedTuple):
    """A layer's next few tokens. All of one layer's come in order, and a block's before those of the block below."""

    name: str
    weight: Tensor
    x: Tensor  # [tokens, n]; for the embedding, the ids
    slope: Tensor  # [tokens, m]: the loss's gradient at the output
    # In a stack, a row of x and of `slope` is one token's in one expert, and this says which.
    experts: Tensor | None = None


def _through_head(model: FloatModel, hidden: list[Tensor], ids: Tensor, labels: Labels) -> Iterator[Seen]:
    """Turns `hidden` into the loss's gradient there. A sample's last token has no loss."""
    norm, linear, finish = model.head()
    weight: Tensor = linear.weight  # type: ignore[assignment]
    transposed = weight.T.contiguous()
    for i, tokens in enumerate(batches(ids.to(model.device))):
        with torch.enable_grad():
            normed = norm(hidden[i].requires_grad_())
        following = nn.functional.pad(tokens[:, 1:], (0, 1), value=-1).flatten()
        slopes = []
        for x, given in zip(normed.flatten(0, 1).split(HEAD_TOKENS), following.split(HEAD_TOKENS), strict=True):
            slope = (logits := finish(product(x, weight))).softmax(1)
            slope[torch.arange(len(x), device=x.device), labels(slope, given)] -= 1
            slope *= (given >= 0)[:, None] * finish.slope(logits)  # type: ignore[operator]
            slopes.append(product(slope, transposed))
            yield Seen(HEAD, weight, x, slope)
        (hidden[i],) = torch.autograd.grad(normed, hidden[i], torch.cat(slopes).view(normed.shape))


@torch.no_grad()
def backward_pass(
    model: FloatModel, ids: Tensor, labels: Labels, lowest: int, scratch: Path, advance: Callable[[float], None]
) -> Iterator[Seen]:
    """From the head down to the block `lowest`. The blocks' inputs wait on disk, so memory does not grow with them."""
    depth = model.config.num_hidden_layers
    work = 3 * depth - 2 * lowest  # a backward pass costs two forward ones
    with TemporaryDirectory(dir=scratch) as folder:
        stream = model.embed(ids)
        for index in range(depth):
            if index >= lowest:
                write_pickle(Path(folder, str(index)), stream)
            block = model.block(index, quick=True)
            stream = [model.run(block, x) for x in stream]
            advance((index + 1) / work)
        yield from _through_head(model, stream, ids, labels)

        for index in reversed(range(lowest, depth)):
            block, shapes = model.block(index, quick=True), model.layout.blocks[index].shapes
            for i, x in enumerate(torch.load(Path(folder, str(index)), weights_only=True)):
                with torch.enable_grad(), watching(block, [*shapes, *(f">{name}" for name in shapes)]) as seen:
                    y = model.run(block, x.requires_grad_())
                stream[i], *slopes = torch.autograd.grad(y, [x, *(seen[name] for name in shapes)], stream[i])
                for name, slope in zip(shapes, slopes, strict=True):
                    weight, given = block.get_parameter(f"{name}.weight"), seen[f">{name}"].detach()
                    experts: Any = block.get_submodule("mlp.experts").numbers if name in STACKS else None
                    yield Seen(
                        f"model.layers.{index}.{name}", weight, given.flatten(0, -2), slope.flatten(0, -2), experts
                    )
            advance((3 * depth - 2 * index) / work)
    if lowest == 0:
        table = model.table(EMBEDDING)
        for tokens, slope in zip(batches(ids), stream, strict=True):
            yield Seen(EMBEDDING, table, tokens.flatten(), slope.flatten(0, 1) * model.input_scale)
