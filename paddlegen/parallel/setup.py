"""`init_parallel`: from a job's processes to a mesh."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddlegen.backends.native import exchange, runtime
from paddlegen.errors import OptionError
from paddlegen.parallel import placement, rendezvous
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.cpu_axis import CpuAxis, TwoLevelAxis
from paddlegen.parallel.groups import GroupAxis, LinkedAxis
from paddlegen.parallel.launch import JOB_TOKEN, require_linux
from paddlegen.parallel.links import Links
from paddlegen.parallel.mesh import SINGLE, Mesh

_MODES = ("split_gather", "ring", "all_to_all")
_SHARING_AXES = ("tensor", "sequence")  # those with collectives on tensors
_ORDER = ("data", "pipeline", "sequence", "tensor")  # as fleet has it: a tensor group's ranks are neighbours
# A rank with cores of its own spins so long before it sleeps. That covers the usual lag of a peer.
_SPIN_MICROSECONDS = 1000


def init_parallel(
    tensor: int | None = None,
    pipeline: int | None = None,
    sequence: int | None = None,
    data: int | None = None,
    sequence_mode: str | None = None,
    expert_parallel: bool = False,
) -> Mesh:
    """Arranges the ranks of a job under `paddle.distributed.launch`. Pass the result to `from_pretrained`.

    The degrees must multiply to the number of ranks. One that is left out is 1, or, after your own `fleet.init`, what
    that set. `sequence_mode` is "split_gather" or "ring" over the tensor axis, or "all_to_all" over the sequence axis.
    With `expert_parallel`, the tensor axis deals out whole experts in place of a slice of each.
    """
    given = {"tensor": tensor, "pipeline": pipeline, "sequence": sequence, "data": data}
    for name, degree in given.items():
        if degree is not None and (type(degree) is not int or degree < 1):
            raise OptionError(f"{name} must be a whole number, 1 or more, not {degree!r}.")
    on_cpu = paddle.get_device() == "cpu"
    degrees = {name: degree or 1 for name, degree in given.items()}
    fleet: Any = None
    if not (on_cpu and os.environ.get(JOB_TOKEN)):
        from paddlegen.parallel import fleet  # which is slow to import

        degrees = fleet.adopted_degrees(given) or degrees
    ranks = dist.get_world_size()
    if max(ranks, *degrees.values()) > 1:
        require_linux()
    if math.prod(degrees.values()) != ranks:
        product = " x ".join(f"{name}={degree}" for name, degree in degrees.items())
        raise OptionError(
            f"{product} needs {math.prod(degrees.values())} ranks, but this job has {ranks}. "
            "Set their number with `python -m paddle.distributed.launch --nproc_per_node N`."
        )
    mode = _mode(sequence_mode, degrees)
    if type(expert_parallel) is not bool or (expert_parallel and degrees["tensor"] == 1):
        raise OptionError(f"expert_parallel must be False, or True with tensor above 1, not {expert_parallel!r}.")
    if ranks == 1:
        return SINGLE

    job = _job(fleet, on_cpu)
    world = LinkedAxis("world", range(ranks), job.links)
    Mesh(world=world).agree(lambda: {**degrees, "sequence_mode": mode, "expert_parallel": expert_parallel})
    job.degrees = job.degrees or degrees
    if job.degrees != degrees:
        raise OptionError(f"This job is already arranged as {job.degrees}, and cannot change to {degrees}.")
    if fleet is None:
        grid = np.arange(ranks).reshape([degrees[name] for name in _ORDER])
        place: Any = np.unravel_index(world.rank, grid.shape)
        lines = {name: grid[(*place[:at], slice(None), *place[at + 1 :])].tolist() for at, name in enumerate(_ORDER)}
        groups = dict.fromkeys(degrees)
    else:
        groups = fleet.groups(degrees)
        lines = {name: group.ranks for name, group in groups.items()}
    axes = {name: job.axis(name, lines[name], groups[name]) if size > 1 else Axis() for name, size in degrees.items()}
    places = world.gather_objects((axes["data"].rank, axes["pipeline"].rank))
    stage = [rank for rank, place in enumerate(places) if place == places[world.rank]]
    replicas = [[rank for rank, place in enumerate(places) if place[0] == index] for index in range(degrees["data"])]
    return Mesh(
        **axes,
        stage=LinkedAxis("stage", stage, job.links),
        replica=LinkedAxis("replica", replicas[axes["data"].rank], job.links),
        replica_leaders=[replica[0] for replica in replicas],
        world=world,
        sequence_mode=mode,
        expert_parallel=expert_parallel,
        links=job.links,
    )


def _mode(mode: str | None, degrees: dict[str, int]) -> str | None:
    if mode is not None and mode not in _MODES:
        raise OptionError(f"sequence_mode must be one of {', '.join(_MODES)}, not {mode!r}.")
    if degrees["sequence"] > 1:
        if mode not in (None, "all_to_all"):
            raise OptionError(
                f"sequence_mode={mode!r} works over the tensor axis, and does not go with a sequence axis."
            )
        return "all_to_all"
    if mode == "all_to_all" or (mode and degrees["tensor"] == 1):
        raise OptionError(f"sequence_mode={mode!r} needs {'sequence' if mode == 'all_to_all' else 'tensor'} above 1.")
    return mode


class _Job:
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
        self._world = LinkedAxis("world", range(ranks), self.links)
        self._local = [peer for peer in range(ranks) if self._hosts[peer] == self._hosts[rank]]
        self._regions = np.frombuffer(connections.memory, np.uint8).reshape(len(self._local), len(_SHARING_AXES), -1)
        self.degrees: dict[str, int] | None = None
        self._axes: dict[str, Axis] = {}
        self._has_own_cores = on_cpu and self._pin()

    def _pin(self) -> bool:
        """Leaves alone ranks that the user has placed, or has given more threads than their share of the cores."""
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
        here = [rank for rank in ranks if rank in self._local]
        channel = None
        if all(self._world.gather_objects(runtime.kernels is not None)) and len(here) > 1:
            regions = [self._regions[self._local.index(rank), _SHARING_AXES.index(name)] for rank in here]
            watch = functools.partial(self.links.watch, [rank for rank in here if rank != self.links.rank])
            spin = _SPIN_MICROSECONDS * self._has_own_cores
            channel = exchange.Channel(regions, here.index(self.links.rank), spin, watch)
            self.links.after_call.append(channel.restart)
        leaders = {self._hosts[rank]: rank for rank in reversed(ranks)}.values()
        wanted = tuple(sorted(leaders)) if 1 < len(leaders) < len(ranks) else ()
        # Every rank of the job takes part in making every group.
        made = {each: self._fleet.new_group(each) for each in sorted({*self._world.gather_objects(wanted)} - {()})}
        if not wanted:
            return CpuAxis(name, ranks, self.links, group, channel)
        host = CpuAxis(f"{name} here", here, self.links, None, channel)
        across = CpuAxis(f"{name} across", wanted, self.links, made[wanted]) if self.links.rank in wanted else None
        return TwoLevelAxis(name, ranks, self.links, group, host, across)


_job = functools.cache(_Job)
