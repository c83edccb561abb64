"""A tensor's name in a GGUF file."""

from collections.abc import Callable

import gguf

from ....sparse_ops.model.architecture import Architecture


def file_names(family: str, model: Architecture) -> Callable[[str], str]:
    """From ours, in one of llama.cpp's architectures."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(kind, len(model.blocks))
    return lambda name: str(names.get_name(name + ".weight" * name.endswith(".sinks"), (".weight", ".bias")))
