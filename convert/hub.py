"""A model's name or path as a folder, and the small files in it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..sparse_ops import BadInput

if TYPE_CHECKING:
    from transformers import GenerationConfig

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILE_SUFFIXES = (".onnx", ".pt", ".safetensors")
GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.I)
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


_fetched: ContextVar[dict[Any, Path] | None] = ContextVar("samebits_fetched", default=None)


@contextmanager
def asking_once() -> Iterator[None]:
    """Inside, the same files are not asked of the hub again."""
    token = _fetched.set({})
    try:
        yield
    finally:
        _fetched.reset(token)


def is_hub_name(name: str | Path) -> bool:
    """`owner/name`, or any name with `@revision`. A path that is there, or whose folder is, is not one."""
    found = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", name)
    if not found or Path(name).exists():
        return False
    return bool(found[2] or (found[1] and not Path(found[1]).is_dir() and Path(name).suffix not in FILE_SUFFIXES))


def resolve(name: str | Path, patterns: list[str], **hub_options: Any) -> Path:
    """The folder itself, or a hub model's folder in the cache, with the files that match. It may be `name@revision`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        refuse_gguf(path)
        raise BadInput(f"{name} is a file, not a model's folder")
    repository, _, revision = str(name).partition("@")
    if isinstance(name, Path) or repository.count("/") > 1 or name.startswith((".", "/", "~")):
        raise BadInput(f"{name} does not exist")
    if revision and hub_options.setdefault("revision", revision) != revision:
        raise BadInput(f"{name} names another revision than {hub_options['revision']}")
    fetched, key = _fetched.get(), (name, *patterns)
    if fetched is None:
        return _fetch(name, repository, patterns, hub_options)
    if key not in fetched:
        fetched[key] = _fetch(name, repository, patterns, hub_options)
    return fetched[key]


def _fetch(name: str, repository: str, patterns: list[str], hub_options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download  # as the imports below, only where it is needed: it is slow
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(str(snapshot_download(repository, allow_patterns=patterns, **hub_options)))
    except GatedRepoError as error:
        raise BadInput(f"{name} is gated: ask for access on its hub page, and log in with `hf auth login`") from error
    except Exception as error:  # the hub's, its HTTP client's and the name validator's errors
        # Offline, a cache that transformers filled lacks the files that it had no use for, as have we.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"
        raise BadInput(f"{name} is not a folder, and could not be fetched as a hub model ({cause})") from error


def split_file(name: str | Path) -> tuple[str | Path, str | None]:
    """`owner/name:file@revision` as a hub name and what follows the colon. A path that is there has no such part."""
    found = isinstance(name, str) and re.fullmatch(r"([^:@]+):([^@]+)(@.+)?", name)
    return (found[1] + (found[3] or ""), found[2]) if found and not Path(name).expanduser().exists() else (name, None)


def list_files(name: str | Path) -> list[str]:
    """Those in a folder, or all of a hub model's. If the hub does not answer, those in the cache."""
    if (folder := resolve(name, SMALL_FILES)) == Path(name).expanduser():
        return sorted(path.name for path in folder.iterdir() if not path.is_dir())
    from huggingface_hub import list_repo_files

    repository, _, revision = str(name).partition("@")
    try:
        return list_repo_files(repository, revision=revision or None)
    except Exception:  # as in `resolve`, which has just had an answer from the hub or the cache
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def gguf_parts(name: str) -> list[str]:
    """All the files of the GGUF model that this is one of."""
    count = int(found[1]) if (found := GGUF_PART.search(name)) else 1
    return [GGUF_PART.sub(f"-{i + 1:05}-of-{count:05}", name) for i in range(count)]


def refuse_gguf(path: Path) -> None:
    """For a file that was given as a checkpoint."""
    if path.is_file() and is_gguf(path):
        raise BadInput(f"{path} is a GGUF file; make a checkpoint of it with `samebits convert --base_model`")


def refuse_lfs_pointer(path: Path) -> None:
    """For a file that could not be read: a clone without Git LFS has a few lines of text in its place."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs."):
        raise BadInput(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise BadInput(f"{path} is missing")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise BadInput(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return content


def parse_generation_config(settings: dict[str, Any], source: Path) -> "GenerationConfig":
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_dict(settings)
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"{source}: its generation config is not valid: {' '.join(str(error).split())}") from error


def read_generation_config(folder: Path) -> "GenerationConfig | None":
    path = folder / "generation_config.json"
    return parse_generation_config(read_json(path), path) if path.exists() else None


def read_tokenizer(folder: Path) -> Any | None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer, PreTrainedConfig

    # A checkpoint's tokenizer names its own class, and transformers may not know our config yet.
    config = {"config": PreTrainedConfig()} if (folder / "samebits.json").exists() else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **config)
    except Exception as error:  # the tokenizers library raises a bare Exception
        for name in TOKENIZER_FILES:
            refuse_lfs_pointer(folder / name)
        raise BadInput(f"{folder}: its tokenizer cannot be read: {' '.join(str(error).split())}") from error
    if not tokenizer.chat_template and (of_processor := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")
    return tokenizer


def load_tokenizer(name: str | Path) -> Any:
    tokenizer = read_tokenizer(resolve(name, SMALL_FILES)) if not Path(name).is_file() else None
    if tokenizer is None:
        raise BadInput(f"{name} has no tokenizer, so it cannot take text")
    return tokenizer
