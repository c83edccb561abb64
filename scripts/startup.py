"""Lets the commands that only run the engine start without importing what converting and verifying need."""

import gc
import sys
from importlib.util import find_spec, module_from_spec
from typing import Any

USUAL, WHILE_STARTING = gc.get_threshold()[0], 10**7  # new objects between searches for garbage


def _defer(package: str) -> None:
    """Its modules can then be imported without its `__init__`, which runs when one of its own names is asked for."""
    if package in sys.modules:
        return
    spec: Any = find_spec(package)
    module = sys.modules[package] = module_from_spec(spec)
    setattr(sys.modules["samebits"], package.rpartition(".")[2], module)

    def find(name: str) -> Any:
        if name.startswith("_") or find_spec(f"{package}.{name}"):
            raise AttributeError(name)
        del module.__getattr__
        spec.loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = find


def start_quickly() -> None:
    """Imports make millions of objects that all stay, so searching them for garbage is put off too."""
    if "torch" not in sys.modules:
        gc.set_threshold(WHILE_STARTING)
    for package in ("samebits.convert", "samebits.verify"):
        _defer(package)


def has_started() -> None:
    if gc.get_threshold()[0] == WHILE_STARTING:
        gc.freeze()  # which also spares the search at exit
        gc.set_threshold(USUAL)
