"""Holds the Arm kernels, and clang's build of all kernels, to the bits of GCC's x86 ones.

Needs an x86 Linux with AVX2, and Debian's g++, g++-aarch64-linux-gnu, qemu-user and clang. Emulation says nothing
about speed.
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "paddlegen/backends/native/csrc"
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-pthread", f"-I{SOURCES}"]
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
# Each build's compiler, and for each way to run it, the instruction set that it must choose there.
ARM = {"neon-dotprod": [*QEMU, "neoverse-n1"], "neon": [*QEMU, "cortex-a72"]}
BUILDS = {
    "g++, x86": (["g++"], {None: []}),
    "g++, Arm": (["aarch64-linux-gnu-g++"], ARM),
    "clang, x86": (["clang++"], {None: []}),
    "clang, Arm": (["clang++", "--target=aarch64-linux-gnu"], ARM),
}


def build(compiler: list[str], folder: Path) -> str:
    sources = [
        ROOT / "tests/backends/same_bits.cpp",
        *(path for path in SOURCES.glob("*.cpp") if path.stem != "module"),
    ]
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda path: subprocess.run([*compiler, *FLAGS, "-c", path], cwd=folder, check=True), sources))
    subprocess.run([*compiler, "-pthread", *folder.glob("*.o"), "-o", folder / "same_bits"], check=True)
    return str(folder / "same_bits")


def hashes(command: list[str]) -> dict[str, dict[str, str]]:
    """For each instruction set, the fastest first, each case's hash."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name, case, value in map(str.split, subprocess.check_output(command, text=True).splitlines()):
        found[name][case] = value
    return found


def main() -> None:
    reference, failed = None, False
    for title, (compiler, runs) in BUILDS.items():
        with tempfile.TemporaryDirectory() as folder:
            program = build(compiler, Path(folder))
            for fastest, emulator in runs.items():
                found = hashes([*emulator, program])
                reference = reference or found
                if fastest not in (None, next(iter(found))):
                    sys.exit(f"{title}: {emulator[-1]} chose {next(iter(found))}, not {fastest}.")
                for name, cases in found.items():
                    # Only the generic set has no fused multiply-add. A hash of 0 stands for NaN or infinity.
                    wanted = reference["generic" if name == "generic" else "avx2"]
                    wrong = [case for case, value in wanted.items() if value == "0" or cases.get(case) != value]
                    print(f"{title}, {name}: {len(wanted) - len(wrong)} of {len(wanted)} are equal", *wrong, flush=True)
                    failed |= bool(wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
