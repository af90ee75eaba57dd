"""Builds the CPU kernels. Where that fails the package still installs, and runs on Paddle's own operators."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("paddlegen/backends/native/csrc")
LEVEL = ["-O1", "-g1"] if os.environ.get("PADDLEGEN_DEBUG_BUILD") else ["-O3", "-g0"]
# The same kernels as a static library without Python, which a native export links into its operators.
ARCHIVE = "libkernels"


class BuildKernels(build_ext):
    """Compiles each file once for both results, and in parallel, since each instruction set takes a while."""

    def build_extensions(self) -> None:
        compile_in_turn, objects = self.compiler.compile, {}

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            new = [source for source in sources if source not in objects]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                made = pool.map(lambda source: compile_in_turn([source], **options)[0], new)
                objects.update(zip(new, made, strict=True))
            return [objects[source] for source in sources]

        link_shared = self.compiler.link_shared_object

        def link(parts: list[str], target: str, **options: Any) -> None:
            if not target.endswith(".a"):
                return link_shared(parts, target, **options)
            Path(target).unlink(missing_ok=True)  # `ar` would keep the members of an earlier build
            return self.compiler.create_static_lib(parts, ARCHIVE.removeprefix("lib"), os.path.dirname(target))

        self.compiler.compile, self.compiler.link_shared_object = compile_at_once, link
        super().build_extensions()

    def get_ext_filename(self, name: str) -> str:
        return f"{os.path.join(*name.split('.'))}.a" if name.endswith(ARCHIVE) else super().get_ext_filename(name)


def kernels(name: str, sources: set[Path]) -> Extension:
    return Extension(
        f"paddlegen.backends.native.{name}",
        sources=sorted(path.as_posix() for path in sources),
        depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
        # Fusing a product and a sum in one loop but not in its twin would make results depend on the batch.
        extra_compile_args=["-std=c++17", *LEVEL, "-ffp-contract=off", "-fno-math-errno", "-pthread"],
        extra_link_args=["-pthread"],
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        py_limited_api=True,
        language="c++",
        optional=True,
    )


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        kernels("_kernels", set(SOURCES.glob("*.cpp"))),
        kernels(ARCHIVE, set(SOURCES.rglob("*.cpp")) - {SOURCES / "module.cpp"}),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
