"""Layers by block, sparsity patterns, and ONNX graphs."""

import re
from collections import defaultdict
from collections.abc import Sequence

import onnx
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from ...convert.building import LayerReport

PIXELS = 768  # along a pattern's longer side


def by_block(layers: Sequence[LayerReport], measure: str) -> Figure | None:
    """A line for each kind of layer. `measure` is `density` or `error`; None if no layer has one."""
    lines = defaultdict(list)
    for layer in layers:
        if (place := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.(\w+)", layer.name)) and getattr(
            layer, measure
        ) is not None:
            lines[place[2]].append((int(place[1]), getattr(layer, measure)))
    if not lines:
        return None
    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    for kind, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker=".", linewidth=1, label=kind)
    axes.set(xlabel="block", ylabel="density" if measure == "density" else "error, ‖W − A·B‖ / ‖W‖", ylim=(0, None))
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=8)
    return figure


def patterns(name: str, masks: dict[str, Tensor]) -> Figure:
    """Black is non-zero. A large matrix is averaged into greys."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(1, len(masks), squeeze=False, width_ratios=[x.shape[1] for x in masks.values()])[0]
    for axes, (key, mask) in zip(panels, masks.items(), strict=True):
        (rows, columns), shrink = mask.shape, -(-max(mask.shape) // PIXELS)
        image = adaptive_avg_pool2d(mask[None].float(), (-(-rows // shrink), -(-columns // shrink)))[0]
        axes.imshow(image.numpy(), cmap="Greys", vmin=0, vmax=1, extent=(0, columns, rows, 0))
        axes.set_title(f"{key}: {rows}×{columns}, {mask.count_nonzero() / mask.numel():.1%} non-zero")
    figure.suptitle(name, parse_math=False)
    return figure


def graph(model: onnx.ModelProto, most: int) -> Figure:
    """The first `most` nodes, each a row below the last of its inputs. Constants and weights are left out."""
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    used = {name for node in nodes[:most] for name in node.input}
    boxes: list[tuple[str, list[str], list[str]]] = [
        (x.name, [], [x.name]) for x in model.graph.input if x.name in used
    ]
    boxes += [(node.op_type, list(node.input), list(node.output)) for node in nodes[:most]]
    maker = {name: index for index, (_, _, outputs) in enumerate(boxes) for name in outputs}
    edges = [(maker[name], index) for index, (_, inputs, _) in enumerate(boxes) for name in inputs if name in maker]
    depth = [0] * len(boxes)
    for source, target in edges:
        depth[target] = max(depth[target], depth[source] + 1)
    for index, (_, inputs, _) in enumerate(boxes):
        if not inputs and (users := [depth[target] for source, target in edges if source == index]):
            depth[index] = min(users) - 1
    places = [(depth[:i].count(row) - (depth.count(row) - 1) / 2, -row) for i, row in enumerate(depth)]

    widest = max(map(depth.count, depth))
    figure = Figure(figsize=(min(2 + 1.9 * widest, 100), 1 + 0.42 * max(depth)), layout="constrained")
    axes = figure.subplots()
    for source, target in dict.fromkeys(edges):
        bend = 0 if depth[target] == depth[source] + 1 else 0.3
        arrow = {"arrowstyle": "->", "color": "0.55", "shrinkA": 8, "shrinkB": 8, "connectionstyle": f"arc3,rad={bend}"}
        axes.annotate("", places[target], places[source], arrowprops=arrow, zorder=1)
    for (label, inputs, _), (x, y) in zip(boxes, places, strict=True):
        box = {"boxstyle": "round", "facecolor": "#dbe9f6" if inputs else "#fdebd0", "edgecolor": "0.6"}
        axes.text(x, y, label, ha="center", va="center", fontsize=8, bbox=box, parse_math=False, zorder=2)
    axes.set(xlim=(-widest / 2 - 0.5, widest / 2 + 0.5), ylim=(-max(depth) - 0.5, 0.5))
    axes.set_title(f"{min(most, len(nodes))} of {len(nodes)} nodes")
    axes.set_axis_off()
    return figure
