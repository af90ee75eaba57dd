"""`init_parallel`: from a job's processes to a mesh."""

import functools
import math
import os
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddlegen.errors import OptionError
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.groups import LinkedAxis
from paddlegen.parallel.job import Job
from paddlegen.parallel.launch import JOB_TOKEN, require_linux
from paddlegen.parallel.mesh import SEQUENCE_MODES, SINGLE, Mesh

_ORDER = ("data", "pipeline", "sequence", "tensor")  # as fleet has it: a tensor group's ranks are neighbours
_job = functools.cache(Job)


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
    world = job.world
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
    if mode is not None and mode not in SEQUENCE_MODES:
        raise OptionError(f"sequence_mode must be one of {', '.join(SEQUENCE_MODES)}, not {mode!r}.")
    if degrees["sequence"] > 1:
        if mode not in (None, "all_to_all"):
            raise OptionError(
                f"sequence_mode={mode!r} works over the tensor axis, and does not go with a sequence axis."
            )
        return "all_to_all"
    if mode == "all_to_all" or (mode and degrees["tensor"] == 1):
        raise OptionError(f"sequence_mode={mode!r} needs {'sequence' if mode == 'all_to_all' else 'tensor'} above 1.")
    return mode
