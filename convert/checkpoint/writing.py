"""Writes a checkpoint's folder."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig

from ..digest import tensor_digest
from .config import SamebitsConfig, with_versions
from .storage import SHARD, in_shards, write_manifest, write_shard


def write_checkpoint(
    folder: Path,
    config: SamebitsConfig,
    generation: GenerationConfig | None,
    groups: Iterable[dict[str, Tensor]],
    errors: dict[str, float],
) -> dict[str, str]:
    """Fills an empty folder, holding a shard of `groups` at a time, and gives each tensor's digest.

    `errors` is read once `groups` has ended.
    """
    (folder / "config.json").touch()
    if generation is not None:
        (folder / "generation_config.json").write_text(generation.to_json_string(), encoding="utf-8")
    manifest: dict[str, dict[str, str]] = {}
    for shard in in_shards(groups):
        write_shard(path := folder / SHARD.format(len(manifest) + 1), shard)
        manifest[path.name] = {name: tensor_digest(tensor) for name, tensor in shard.items()}
    write_manifest(folder, {"sha256": manifest, "errors": errors})
    digests = {name: digest for shard_digests in manifest.values() for name, digest in shard_digests.items()}
    (folder / "config.json").write_text(with_versions(config, digests).to_json_string(), encoding="utf-8")
    return digests
