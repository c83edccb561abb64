"""Builds the two native cores. Everything else is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

# These follow the user's CXXFLAGS, so they win: a fused or reordered float operation changes the bits.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fwrapv",
    "-fopenmp",
    "-fvisibility=hidden",
]


def core(name: str, folder: str) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob(f"{folder}/*.h")),
        extra_compile_args=FLAGS,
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
