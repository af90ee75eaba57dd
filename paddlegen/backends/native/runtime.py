"""The C++ extension, and the instruction set and number of threads that it uses."""

import contextlib
import importlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paddlegen.errors import OptionError

kernels: Any = None
with contextlib.suppress(ImportError):
    kernels = importlib.import_module("paddlegen.backends.native._kernels")

_MOST_THREADS = 1024


class KernelSettings(NamedTuple):
    instruction_set: str
    threads: int


_settings: KernelSettings | None = None
_owns_cores = False


def settings() -> KernelSettings:
    """The current settings. The environment variables are read at first use, not at import."""
    name = "PADDLEGEN_INSTRUCTION_SET"
    return _settings or configure(os.environ.get(name) or kernels.instruction_sets()[0], default_threads())


def configure(instruction_set: str, threads: int) -> KernelSettings:
    global _settings
    known = kernels.instruction_sets()
    if instruction_set not in known:
        raise OptionError(f"This processor runs the instruction sets {', '.join(known)}, not {instruction_set!r}.")
    if not 1 <= threads <= _MOST_THREADS:
        raise OptionError(f"The kernels run on 1 to {_MOST_THREADS} threads, not {threads}.")
    kernels.configure(known.index(instruction_set), threads)
    _settings = KernelSettings(instruction_set, threads)
    return _settings


def default_threads() -> int:
    """PADDLEGEN_NUM_THREADS, or this rank's share of the physical cores that the process may use."""
    given = os.environ.get("PADDLEGEN_NUM_THREADS", "").strip()
    if given:
        if not given.isdecimal() or not 1 <= int(given) <= _MOST_THREADS:
            raise OptionError(f"PADDLEGEN_NUM_THREADS must be a whole number from 1 to {_MOST_THREADS}, not {given!r}.")
        return int(given)
    ranks = int(os.environ.get("PADDLE_LOCAL_SIZE") or 1)
    cores = physical_cores() / (1 if _owns_cores else ranks)
    return max(1, math.floor(min([_MOST_THREADS, cores, *(quota / ranks for quota in cpu_quotas())])))


def own_cores() -> None:
    """Notes that this rank has been pinned to cores of its own, so that it shares only a cgroup's quota."""
    global _owns_cores
    _owns_cores = True
    if _settings is not None:
        configure(_settings.instruction_set, default_threads())


def physical_cores(root: Path = Path("/sys/devices/system/cpu")) -> int:
    """The cores that this process may use. A core's hardware threads share its arithmetic units, so they count once.

    It gives at least 2 for two of them, since one thread alone cannot keep the memory busy.
    """
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_text(root / f"cpu{index}/topology/thread_siblings_list") or index for index in usable}
    return max(len(cores), min(len(usable), 2))


def cpu_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[float]:
    """The limits, in cores, of this process's control group and of each group above it."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        inside = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (inside, *inside.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_text(folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdecimal():
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
