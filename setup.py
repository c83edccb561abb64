"""Builds the native core. Everything else is in setup.cfg."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = "sparse_ops/csrc"
# These follow the user's CXXFLAGS, so they win: a fused or reordered float operation changes the bits.
FLAGS = Path(SOURCE, "compiler-flags").read_text().split()


class BuildSideBySide(build_ext):
    """setuptools would compile an extension's files one after another."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()


core = Extension(
    "samebits.sparse_ops.backends.native._core",
    sources=sorted(glob(f"{SOURCE}/**/*.cpp", recursive=True)),
    depends=sorted(glob(f"{SOURCE}/**/*.h", recursive=True)),
    extra_compile_args=FLAGS if "-fsanitize" in os.environ.get("CXXFLAGS", "") else [*FLAGS, "-g0"],
    libraries=["dl"],
    py_limited_api=True,
)
FOLDERS = ("sparse_ops", "convert", "verify", "scripts")
packages = [".".join(("samebits", *x.parent.parts)) for folder in FOLDERS for x in Path(folder).rglob("__init__.py")]

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildSideBySide},
    packages=sorted(packages),
    # Unforced, setuptools would keep what another compiler or other flags had built.
    options={"build_ext": {"force": True}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
