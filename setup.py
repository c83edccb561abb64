"""Builds the native core. Everything else is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

core = Extension(
    "samebits.sparse_ops.native._core",
    sources=sorted(glob("sparse_ops/native/*.cpp")),
    depends=sorted(glob("sparse_ops/native/*.h")),
    # These follow the user's CXXFLAGS, so they win: a fused or reordered float operation changes the bits.
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-fno-fast-math",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fwrapv",
        "-fopenmp",
        "-fvisibility=hidden",
    ],
    extra_link_args=["-fopenmp"],
    py_limited_api=True,
)

setup(ext_modules=[core], options={"bdist_wheel": {"py_limited_api": "cp311"}})
