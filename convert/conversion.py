"""A whole conversion: a base model and its factors in, any of three kinds of output out."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from ..sparse_ops import BadInput, SparsifiedLinear
from ..sparse_ops.formats.huge_pages import trim_heap
from .building import LayerReport, Progress, convert_layers
from .checkpoint import artifacts
from .checkpoint.assemble import named_tensors
from .checkpoint.storage import stored_bytes
from .checkpoint.writing import write_checkpoint
from .digest import map_digest, tensor_digest
from .sources import open_source
from .sources.base import BaseModel
from .sources.factor_files import short_name
from .sources.factors import with_factors
from .staging import reading, staged_file, staged_folder
from .staging.kinds import CHECKPOINT, LAYERS
from .summary import Summary, count_parameters

TRIMMED_BYTES = 2**25  # of output, between which the temporaries' memory is given back


def _per_layer_folder(save_per_layer: str | Path, tensors_path: str | Path | None) -> Path:
    if tensors_path is None:
        raise BadInput("--save_per_layer needs --tensors_path")
    source = Path(os.path.abspath(Path(tensors_path).expanduser()))
    target = Path(save_per_layer) / source.name
    if source.resolve().is_relative_to(target.resolve()):
        raise BadInput(f"--save_per_layer would write {target} over the factors themselves")
    return target


def write_conversion(
    base: BaseModel,
    bits: int,
    progress: Progress | None,
    folder: Path | None,
    layers: Path | None = None,
    file: Path | None = None,
) -> Summary:
    """Into a staged checkpoint folder, a staged folder of layers and a staged file, as far as they are given."""
    whole: dict[str, Tensor] = {}
    errors: dict[str, float] = {}
    reports: list[LayerReport] = []

    def note(report: LayerReport, total: int) -> None:
        reports.append(report)
        if report.error is not None:
            errors[report.name] = float(f"{report.error:.3g}")
        if progress:
            progress(report, total)

    def groups() -> Iterator[dict[str, Tensor]]:
        done = 0
        for name, module in convert_layers(base, bits, note):
            if layers and isinstance(module, SparsifiedLinear):
                artifacts.save_layer(layers / short_name(name), module)
            if file:
                whole.update(named_tensors(module, name))
            yield named_tensors(module, name)
            if (done := done + sum(x.nbytes for x in module.buffers())) > TRIMMED_BYTES:
                trim_heap()
                done = 0

    if folder:
        if (tokenizer := base.tokenizer()) is not None:
            tokenizer.save_pretrained(folder)
        digests = write_checkpoint(folder, base.config, base.generation_config, groups(), errors)
        size = stored_bytes(folder)
    else:
        found = {name: (tensor_digest(x), x.nbytes) for group in groups() for name, x in group.items()}
        digests, size = {name: x[0] for name, x in found.items()}, sum(x[1] for x in found.values())
    if file:
        artifacts.save_model(file, base.config, base.generation_config, whole)
    return Summary(reports, size, count_parameters(base.architecture), map_digest(digests), notes=tuple(base.notes))


def convert(
    base_model: str | Path,
    tensors_path: str | Path | None = None,
    output: str | Path | None = None,
    *,
    adapter: str | Path | None = None,
    bits: int = 16,
    max_context: int | None = None,
    tensor_type: str | None = None,
    save_per_layer: str | Path | None = None,
    torch_pt_path: str | Path | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Writes a checkpoint folder, a file for each sparse layer, one file for the model, or several of these."""
    if (output, save_per_layer, torch_pt_path) == (None, None, None):
        raise BadInput("there is nothing to write; give --output, --save_per_layer or --torch_pt_path")
    base = with_factors(open_source(base_model, adapter, max_context), tensors_path, tensor_type)
    with reading(*base.paths, tensors_path), ExitStack() as outputs:
        folder = layers = file = None
        if output is not None:
            folder = outputs.enter_context(staged_folder(output, overwrite, CHECKPOINT))
        if save_per_layer is not None:
            target = save_per_layer and _per_layer_folder(save_per_layer, tensors_path)
            layers = outputs.enter_context(staged_folder(target, overwrite, LAYERS))
        if torch_pt_path is not None:
            file = outputs.enter_context(staged_file(torch_pt_path, overwrite))
        return write_conversion(base, bits, progress, folder, layers, file)
