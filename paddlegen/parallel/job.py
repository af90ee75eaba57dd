"""What the ranks of a job set up once: their links, their cores, their shared memory and their axes."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle.distributed as dist

from paddlegen.backends.native import exchange, runtime
from paddlegen.parallel import placement, rendezvous
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.cpu_axis import CpuAxis, TwoLevelAxis
from paddlegen.parallel.groups import GroupAxis, LinkedAxis
from paddlegen.parallel.launch import JOB_TOKEN
from paddlegen.parallel.links import Links

_SHARING_AXES = ("tensor", "sequence")  # those with collectives on tensors
# A rank with cores of its own spins so long before it sleeps. That covers the usual lag of a peer.
_SPIN_MICROSECONDS = 1000


class Job:
    """What all meshes of a process share: its links, its cores, and its host's memory."""

    def __init__(self, fleet: Any, on_cpu: bool) -> None:
        self._fleet, self._on_cpu = fleet, on_cpu
        rank, ranks, size = dist.get_rank(), dist.get_world_size(), len(_SHARING_AXES) * exchange.REGION_BYTES
        if fleet is None:
            connections = rendezvous.on_one_host(rank, ranks, os.environ[JOB_TOKEN], size)
        else:
            connections = fleet.connect(size)
        self.links, self._hosts = Links(connections), connections.hosts
        self.links.patience = None if on_cpu else 30
        self.world = LinkedAxis("world", range(ranks), self.links)
        self._local = [peer for peer in range(ranks) if self._hosts[peer] == self._hosts[rank]]
        self._regions = np.frombuffer(connections.memory, np.uint8).reshape(len(self._local), len(_SHARING_AXES), -1)
        self.degrees: dict[str, int] | None = None
        self._axes: dict[str, Axis] = {}
        self._has_own_cores = on_cpu and self._pin()

    def _pin(self) -> bool:
        """Pins this rank to its share of the host's cores, and returns whether no other rank runs on its cores.

        Ranks are left alone if the user has placed them, or has given them more threads than their share.
        """
        usable, local = os.sched_getaffinity(0), LinkedAxis("host", self._local, self.links)
        threads = runtime.default_threads()
        masks, counts = zip(*local.gather_objects((usable, threads)), strict=True)
        if any(mask != usable for mask in masks):
            if sum(map(len, masks)) > len(set().union(*masks)):
                return False
        elif (shares := placement.plan(placement.read_topology(usable), local.size)) and all(
            count <= len(share) for count, share in zip(counts, shares, strict=True)
        ):
            placement.pin(shares[local.rank])
        else:
            return False
        runtime.own_cores()
        return True

    def axis(self, name: str, ranks: Sequence[int], group: Any) -> Axis:
        """All ranks must ask for their axes in one order."""
        if name not in self._axes:
            if not self._on_cpu:
                self._axes[name] = GroupAxis(name, ranks, self.links, group)
            elif name not in _SHARING_AXES:
                self._axes[name] = CpuAxis(name, ranks, self.links, group)
            else:
                self._axes[name] = self._sharing_axis(name, ranks, group)
        return self._axes[name]

    def _sharing_axis(self, name: str, ranks: Sequence[int], group: Any) -> Axis:
        """An axis whose ranks on one host exchange tensors through shared memory."""
        here = [rank for rank in ranks if rank in self._local]
        channel = None
        if all(self.world.gather_objects(runtime.kernels is not None)) and len(here) > 1:
            regions = [self._regions[self._local.index(rank), _SHARING_AXES.index(name)] for rank in here]
            watch = functools.partial(self.links.watch, [rank for rank in here if rank != self.links.rank])
            spin = _SPIN_MICROSECONDS * self._has_own_cores
            channel = exchange.Channel(regions, here.index(self.links.rank), spin, watch)
            self.links.after_call.append(channel.restart)
        leaders = {self._hosts[rank]: rank for rank in reversed(ranks)}.values()
        wanted = tuple(sorted(leaders)) if 1 < len(leaders) < len(ranks) else ()
        # Every rank of the job takes part in making every group.
        made = {each: self._fleet.new_group(each) for each in sorted({*self.world.gather_objects(wanted)} - {()})}
        if not wanted:
            return CpuAxis(name, ranks, self.links, group, channel)
        host = CpuAxis(f"{name} here", here, self.links, None, channel)
        across = CpuAxis(f"{name} across", wanted, self.links, made[wanted]) if self.links.rank in wanted else None
        return TwoLevelAxis(name, ranks, self.links, group, host, across)
