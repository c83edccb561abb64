"""Builds the two native cores. Everything else is in setup.cfg."""

import os
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

# These follow the user's CXXFLAGS, so they win: a fused or reordered float operation changes the bits.
FLAGS = Path("sparse_ops/compiler-flags").read_text().split()


def core(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob(f"{folder}/*.h")),
        extra_compile_args=FLAGS if "-fsanitize" in os.environ.get("CXXFLAGS", "") else [*FLAGS, "-g0"],
        extra_link_args=["-fopenmp"],
        py_limited_api=True,
    )


setup(
    ext_modules=[
        core("samebits.sparse_ops.native._core", "sparse_ops/native"),
        core("samebits.sparse_ops.general._core", "sparse_ops/general/native"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
