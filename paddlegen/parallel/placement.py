"""Which cores each rank of a host runs on.

Linux places a page on the NUMA node of the thread that first writes it, so a pinned rank's weights are on its own node.
"""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

Core = frozenset[int]  # the numbers of its hardware threads
Node = Sequence[Core]


def read_topology(usable: Collection[int], root: Path = Path("/sys/devices/system/cpu")) -> list[Node]:
    """The usable cores of each NUMA node. Cores that share a last-level cache are listed together."""
    nodes: dict[int, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    for cpu in usable:
        folder = root / f"cpu{cpu}"
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        cache = _first_cpu(folder / "cache/index3/shared_cpu_list", 0)
        nodes[node][cache, _first_cpu(folder / "topology/thread_siblings_list", cpu)].add(cpu)
    return [[frozenset(cores[key]) for key in sorted(cores)] for _, cores in sorted(nodes.items())]


def _first_cpu(listing: Path, default: int) -> int:
    """Of a list such as "0-3,64-67", which containers may hide."""
    return int(listing.read_text().replace("-", ",").split(",")[0]) if listing.exists() else default


def plan(nodes: Sequence[Node], ranks: int) -> list[frozenset[int]] | None:
    """Each rank's hardware threads, or None if there are fewer of them than ranks.

    Ranks get whole cores while there are enough, and whole nodes or parts of one node wherever that is nearly even. The
    slowest rank sets the pace, so an even split that crosses nodes beats an uneven one that does not.
    """
    if sum(map(len, nodes)) < ranks:
        nodes = [[frozenset([cpu]) for core in node for cpu in sorted(core)] for node in nodes]
    cores = list(itertools.chain(*nodes))
    if len(cores) < ranks:
        return None
    shares = _split(cores, ranks)
    if ranks >= len(nodes):
        counts = [1] * len(nodes)
        for _ in range(ranks - len(nodes)):
            counts[max(range(len(nodes)), key=lambda at: len(nodes[at]) / (counts[at] + 1))] += 1
        within = [share for node, count in zip(nodes, counts, strict=True) for share in _split(node, count)]
        if min(map(len, within)) >= 0.7 * min(map(len, shares)):
            shares = within
    return [frozenset().union(*share) for share in shares]


def _split(cores: Sequence[Core], parts: int) -> list[Sequence[Core]]:
    return [cores[len(cores) * at // parts : len(cores) * (at + 1) // parts] for at in range(parts)]


def pin(cpus: Collection[int]) -> None:
    """Moves all threads of this process. Later ones inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
