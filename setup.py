"""Builds the CPU kernels. Where that fails the package still installs, and runs on Paddle's own operators."""

import os
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("paddlegen/ops/csrc")
LEVEL = ["-O1", "-g1"] if os.environ.get("PADDLEGEN_DEBUG_BUILD") else ["-O3", "-g0"]

setup(
    ext_modules=[
        Extension(
            "paddlegen.ops._kernels",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.cpp")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            # Fusing a product and a sum in one loop but not in its twin would make results depend on the batch.
            extra_compile_args=["-std=c++17", *LEVEL, "-ffp-contract=off", "-fno-math-errno", "-pthread"],
            extra_link_args=["-pthread"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            py_limited_api=True,
            language="c++",
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
