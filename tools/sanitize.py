"""Runs the thread pool and the exchange under ThreadSanitizer, and the kernel tests under AddressSanitizer and UBSan.

Those two also get native exports, with bad inputs and damaged weights.
Needs Linux and GCC. It builds in a temporary copy, so the checkout's own extension stays as it is.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
SOURCES = "paddlegen/backends/native/csrc"
COMPILER = "g++"
# The first builds without a compiler, and the second only runs a large model through the same kernels.
LEFT_OUT = "not without_a_compiler and not smollm"
KERNEL_TESTS = ("tests/backends", "tests/cache", "-k", LEFT_OUT)
EXPORT_TESTS = ("tests/export/test_native.py", "-k", "bad_inputs or damaged or further_options or several_passes")


def run(folder: Path, *command: str, **environment: str) -> None:
    print("+", *command, file=sys.stderr, flush=True)
    if subprocess.run(command, cwd=folder, env={**os.environ, **environment}).returncode:
        sys.exit("That command failed.")


def library(name: str) -> str:
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def check_threads(folder: Path) -> None:
    sources = ["tests/backends/thread_pool_stress.cpp", f"{SOURCES}/threads.cpp", f"{SOURCES}/exchange.cpp"]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCES}"]
    run(folder, COMPILER, *flags, *sources, "-o", "stress")
    run(folder, "./stress", TSAN_OPTIONS="halt_on_error=1")


def check_memory(folder: Path, *selections: tuple[str, ...]) -> None:
    # Python's own flags make signed overflow wrap, which would hide it.
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv"
    build = {"CC": "gcc", "CXX": COMPILER, "CFLAGS": flags, "CXXFLAGS": flags, "LDFLAGS": flags}
    run(folder, sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", **build, PADDLEGEN_DEBUG_BUILD="1")
    if not list(folder.glob("paddlegen/backends/native/_kernels*.so")):
        sys.exit("The extension did not build.")
    for selection in selections:
        run(
            folder,
            *(sys.executable, "-m", "pytest", "--quiet", "--capture=sys", *selection),
            # The sanitizer must find the C++ library at start-up, or the first exception ends the process.
            LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
            # Under the sanitizer's dlopen, Paddle no longer finds its own libraries.
            LD_LIBRARY_PATH=str(Path(sysconfig.get_path("platlib"), "paddle", "libs")),
            # Python frees little at exit, and Paddle frees some of its arrays with the wrong operator.
            ASAN_OPTIONS="detect_leaks=0:alloc_dealloc_mismatch=0",
            UBSAN_OPTIONS="print_stacktrace=1",
            # An export compiles its operators' wrapper with these, into a cache that goes with the folder. Paddle hides
            # its type information, so the check of dynamic types would take each of its objects for a stranger.
            CXXFLAGS=f"{flags} -fno-sanitize=vptr",
            **({"XDG_CACHE_HOME": str(folder / "cache")} if selection is EXPORT_TESTS else {}),
        )


@click.command(help=__doc__)
@click.option("--exports", "exports_only", is_flag=True, help="Check only the native exports.")
def main(exports_only: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("paddlegen", "tests"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("*.so", "*.a", "__pycache__"))
        for part in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / part, folder)
        if exports_only:
            check_memory(folder, EXPORT_TESTS)
        else:
            check_threads(folder)
            check_memory(folder, KERNEL_TESTS, EXPORT_TESTS)
    print("The sanitizers found nothing.")


if __name__ == "__main__":
    main()
