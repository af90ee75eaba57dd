"""Builds the CPU kernels. Where that fails the package still installs, and runs on Paddle's own operators."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("paddlegen/backends/native/csrc")
LEVEL = ["-O1", "-g1"] if os.environ.get("PADDLEGEN_DEBUG_BUILD") else ["-O3", "-g0"]


class BuildInParallel(build_ext):
    """setuptools compiles one extension's files in turn, and each instruction set takes a while."""

    def build_extension(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            "paddlegen.backends.native._kernels",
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
