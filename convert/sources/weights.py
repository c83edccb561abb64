"""Other tools' weight files, as tensors that are read one at a time."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .. import hub
from ..digest import tensor_digest
from ..pickles import Inert, is_mapped, read_pickle
from .names import stock_names

Readers = dict[str, Callable[[], Tensor]]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAPPED_BYTES = 2**28


def state_of(saved: Any, prefix: str = "", seen: frozenset[int] = frozenset()) -> dict[str, Tensor]:
    """The tensors of a pickled module, or of a state dict, by name."""
    if isinstance(saved, Tensor):
        return {prefix[:-1]: saved.detach()}
    if isinstance(saved, Inert):
        groups = [vars(saved).get(key) for key in ("_parameters", "_buffers", "_modules")]
        groups.append({key: x for key, x in vars(saved).items() if isinstance(x, Tensor)})
    else:
        groups = [saved]
    if id(saved) in seen:
        return {}
    items = (item for group in groups if isinstance(group, dict) for item in group.items())
    return {name: x for key, part in items for name, x in state_of(part, f"{prefix}{key}.", seen | {id(saved)}).items()}


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        hub.refuse_lfs_pointer(path)
        raise BadInput(f"{path} is missing, truncated or not a safetensors file: {error}") from error


def _read_tensor(path: Path, name: str) -> Tensor:
    # Opened anew each time: pages of a file that stays mapped count against the process.
    with _open_safetensors(path) as file:
        try:
            return file.get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            raise BadInput(f"{path}: its {name} cannot be read: {error}") from error


class _Pickles:
    """Holds one of a model's `torch.save` files at a time, since unpickling is slow.

    A mapped file is opened anew once `MAPPED_BYTES` of it have been handed out, which gives its pages back.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._state: dict[str, Tensor] = {}
        self._handed = 0

    def state(self, path: Path) -> dict[str, Tensor]:
        if path != self._path or (self._handed > MAPPED_BYTES and is_mapped(path)):
            self._path, self._state = None, {}
            self._path, self._state, self._handed = path, state_of(read_pickle(path)), 0
        return self._state

    def read(self, path: Path, name: str) -> Tensor:
        tensor = self.state(path)[name]
        if tensor.is_meta:
            raise BadInput(f"{path}: its {name} was saved from the meta device, and has no values")
        self._handed += tensor.numel() * tensor.element_size()
        return tensor


def file_readers(*paths: Path, rename: bool = True) -> Readers:
    """Of one file, or of a model's shards, by the names that transformers uses."""
    readers: Readers = {}
    pickles = _Pickles()
    for path in paths:
        safe = path.suffix == ".safetensors"
        for name in _open_safetensors(path).keys() if safe else pickles.state(path):
            read = partial(_read_tensor if safe else pickles.read, path, name)
            if name in readers and tensor_digest(read()) != tensor_digest(readers[name]()):
                raise BadInput(f"{path}: an earlier shard holds another {name}. Are they from two models?")
            readers[name] = read
    with about(paths[0]):
        return stock_names(readers) if rename else readers


def _weight_files(path: Path) -> list[Path]:
    """The file itself, or the shards of the index that it is."""
    if not path.name.endswith(".index.json"):
        return [path]
    shards = hub.read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise BadInput(f"{path} has no weight_map of file names")
    return [path.parent / Path(shard).name for shard in sorted(set(shards.values()))]


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for file in WEIGHT_FILES for name in (file, f"{file}.index.json"))


def model_readers(name: str | Path, named_file: Any = None, any_name: bool = False) -> Readers:
    """Of a `save_pretrained` folder or a hub model. Its config may name the file to read.

    With `any_name`, a lone file will do: AutoGPTQ names it after its settings.
    """
    files = [Path(str(named_file).removesuffix(".index.json"))] if named_file else list(map(Path, WEIGHT_FILES))
    for file in files:
        folder = hub.resolve(name, [*hub.SMALL_FILES, f"{file.stem}*{file.suffix}"])
        for path in (folder / file.name, folder / f"{file.name}.index.json"):
            if path.is_file() or path.is_symlink():
                return file_readers(*_weight_files(path))
    others = [x for x in hub.list_files(name) if re.fullmatch(r"[^/]*(\.safetensors|model[^/]*\.bin)", x)]
    safest = [x for x in others if x.endswith(".safetensors")] or others
    if any_name and len(safest) == 1:
        return file_readers(hub.resolve(name, safest) / safest[0])
    found = (
        f"; it has {', '.join(others)}, which no config, index or quantize_config.json accounts for" if others else ""
    )
    raise BadInput(f"{name} has no {' or '.join(map(str, files))}{found}")
