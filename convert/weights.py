"""Other tools' weight files, as tensors that are read one at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..sparse_ops import BadInput
from . import hub
from .pickles import Inert, read_pickle

Readers = dict[str, Callable[[], Tensor]]
STEMS = {"safetensors": "model", "bin": "pytorch_model"}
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
    if path.suffix != ".safetensors":
        return state_of(read_pickle(path))[name]
    with _open_safetensors(path) as file:
        return file.get_tensor(name)


class _PickledModule:
    """Unpickling a whole model is slow, so its file stays mapped until `MAPPED_BYTES` of it have been handed out."""

    def __init__(self, path: Path, state: dict[str, Tensor]) -> None:
        self._path, self._state, self._handed = path, state, 0

    def read(self, name: str) -> Tensor:
        if self._handed > MAPPED_BYTES:
            self._state, self._handed = state_of(read_pickle(self._path)), 0
        self._handed += self._state[name].numel() * self._state[name].element_size()
        return self._state[name]


def file_readers(path: Path) -> Readers:
    if path.suffix == ".safetensors":
        return {name: partial(_read_tensor, path, name) for name in _open_safetensors(path).keys()}  # noqa: SIM118
    state = state_of(saved := read_pickle(path))
    read = _PickledModule(path, state).read if isinstance(saved, Inert) else partial(_read_tensor, path)
    return {name: partial(read, name) for name in state}


def _weight_files(folder: Path, suffix: str) -> list[Path]:
    if (single := folder / f"{STEMS[suffix]}.{suffix}").exists():
        return [single]
    if not (index := folder / f"{STEMS[suffix]}.{suffix}.index.json").exists():
        return []
    shards = hub.read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise BadInput(f"{index} has no weight_map of file names")
    return [folder / Path(shard).name for shard in sorted(set(shards.values()))]


def has_weights(folder: Path) -> bool:
    return any(_weight_files(folder, suffix) for suffix in STEMS)


def model_readers(name: str | Path) -> Readers:
    """Of a `save_pretrained` folder or a hub model."""
    for suffix, stem in STEMS.items():
        if files := _weight_files(hub.resolve(name, [*hub.SMALL_FILES, f"{stem}*.{suffix}"]), suffix):
            return {key: reader for path in files for key, reader in file_readers(path).items()}
    raise BadInput(f"{name} has no model.safetensors or pytorch_model.bin")
