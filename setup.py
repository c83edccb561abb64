"""Builds the native core. Everything else is in setup.cfg."""

import os
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

SOURCE = "sparse_ops/csrc"
# These follow the user's CXXFLAGS, so they win: a fused or reordered float operation changes the bits.
FLAGS = Path(SOURCE, "compiler-flags").read_text().split()

core = Extension(
    "samebits.sparse_ops.backends.native._core",
    sources=sorted(glob(f"{SOURCE}/**/*.cpp", recursive=True)),
    depends=sorted(glob(f"{SOURCE}/**/*.h", recursive=True)),
    extra_compile_args=FLAGS if "-fsanitize" in os.environ.get("CXXFLAGS", "") else [*FLAGS, "-g0"],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
)
FOLDERS = ("sparse_ops", "convert", "verify", "scripts")
packages = [".".join(("samebits", *x.parent.parts)) for folder in FOLDERS for x in Path(folder).rglob("__init__.py")]

setup(ext_modules=[core], packages=sorted(packages), options={"bdist_wheel": {"py_limited_api": "cp311"}})
