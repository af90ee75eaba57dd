"""What this machine is, and how fast it can read and multiply."""

import json
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from .commands import run_command

# The flag of a processor that multiplies in bf16.
BF16 = "avx512_bf16"


def proc_fields(path: str) -> dict[str, str]:
    """The `name: value` lines of a file under /proc; none where there is no such file."""
    lines = Path(path).read_text().splitlines() if os.path.exists(path) else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def memory(field: str) -> int:
    """Bytes of this process, by a field of its status such as VmRSS."""
    return int(proc_fields("/proc/self/status")[field].removesuffix("kB")) * 1024


def cpu_info() -> dict[str, str]:
    return proc_fields("/proc/cpuinfo")


def cpu_flags() -> list[str]:
    cpu = cpu_info()
    return cpu.get("flags", cpu.get("Features", "")).split()


def describe() -> dict[str, str]:
    cpu = cpu_info()
    notable = ("avx2", "fma", "avx512f", BF16, "avx512_vnni", "avx_vnni", "amx_tile", "asimd", "sve")
    flags = cpu_flags()
    return {
        "CPU": f"{cpu.get('model name', platform.machine())}, family {cpu.get('cpu family', 'unknown')}",
        "Instruction sets": " ".join(flag for flag in notable if flag in flags),
        "Usable cores": str(len(os.sched_getaffinity(0))),
        "Memory": f"{os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 1e9:.0f} GB",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops: float


def build_limits(cache: Path) -> Path:
    """Compile limits.c for this very machine, so that it uses the widest vectors there are."""
    program = cache / "limits"
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
    run_command([os.environ.get("CC", "cc"), *flags, Path(__file__).with_name("limits.c"), "-o", program])
    return program


def measure_limits(program: Path, threads: int) -> Limits:
    return Limits(**json.loads(run_command([program, str(threads)])))
