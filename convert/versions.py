"""The version numbers in stored files. A release reads every version up to its own."""

from collections.abc import Mapping
from typing import Any

from ..sparse_ops import BadInput


def read_versions(content: Mapping[str, Any], newest: Mapping[str, int]) -> dict[str, int]:
    """The versions that a file names, under the keys of `newest`."""
    for key, known in newest.items():
        found = content.get(key)
        if type(found) is not int or found < 1:
            raise BadInput(f"its {key} is {'missing' if found is None else repr(found)}; it must be 1 or more")
        if found > known:
            raise BadInput(f"its {key} is {found}, but this samebits reads up to {known}; upgrade samebits")
    return {key: content[key] for key in newest}
