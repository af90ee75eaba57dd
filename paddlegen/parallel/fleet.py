"""Builds the mesh from fleet's hybrid communicate group, which it sets up unless the user already has."""

import contextlib
import functools
import io
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.utils import log_util

from paddlegen.errors import OptionError
from paddlegen.parallel import gloo
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.groups import GroupAxis, LinkedAxis
from paddlegen.parallel.launch import require_linux
from paddlegen.parallel.links import Links
from paddlegen.parallel.mesh import SINGLE, Mesh

# Each axis's name in fleet's strategy, and in its group's methods.
_AXES = {"tensor": ("mp", "model"), "pipeline": ("pp", "pipe"), "sequence": ("sep", "sep"), "data": ("dp", "data")}
_MODES = ("split_gather", "ring", "all_to_all")


def init_parallel(
    tensor: int | None = None,
    pipeline: int | None = None,
    sequence: int | None = None,
    data: int | None = None,
    sequence_mode: str | None = None,
) -> Mesh:
    """Arranges the ranks of a job under `paddle.distributed.launch`. Pass the result to `from_pretrained`.

    The degrees must multiply to the number of ranks. One that is left out is 1, or, after your own `fleet.init`, what
    that set. `sequence_mode` is "split_gather" or "ring" over the tensor axis, or "all_to_all" over the sequence axis.
    """
    given = {"tensor": tensor, "pipeline": pipeline, "sequence": sequence, "data": data}
    for name, degree in given.items():
        if degree is not None and (type(degree) is not int or degree < 1):
            raise OptionError(f"{name} must be a whole number, 1 or more, not {degree!r}.")
    adopted = topology._HYBRID_PARALLEL_GROUP
    degrees = {name: degree or 1 for name, degree in given.items()} if adopted is None else _adopt(adopted, given)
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
    if ranks == 1:
        return SINGLE

    with _undisturbed():
        links = _links()
        world = LinkedAxis("world", range(ranks), links)
        Mesh(world=world).agree(lambda: {**degrees, "sequence_mode": mode})
        group = adopted or _init_fleet(degrees)

    kind = gloo.GlooAxis if _on_gloo() else GroupAxis
    axes = {
        name: kind(name, getattr(group, f"get_{_AXES[name][1]}_parallel_group")(), links) if degree > 1 else Axis()
        for name, degree in degrees.items()
    }
    places = world.gather_objects((axes["pipeline"].rank, axes["data"].rank))
    stage = np.flatnonzero([place == places[world.rank] for place in places]).tolist()
    return Mesh(**axes, stage=LinkedAxis("stage", stage, links), world=world, sequence_mode=mode, links=links)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hides fleet's side effects: it prints its settings, warns about other ranks' groups, and reseeds Paddle."""
    states = {device: paddle.get_rng_state(device) for device in {"cpu", paddle.get_device()}}
    log_util.set_log_level("ERROR")
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Current global rank")
        yield
    for device, state in states.items():
        paddle.set_rng_state(state, device)


def _adopt(group: Any, given: dict[str, int | None]) -> dict[str, int]:
    degrees = {name: getattr(group, f"get_{long}_parallel_world_size")() for name, (_, long) in _AXES.items()}
    for name, degree in degrees.items():
        if given[name] not in (None, degree):
            raise OptionError(f"{name}={given[name]} was asked for, but fleet is already set up with {degree}.")
    if group.get_sharding_parallel_world_size() > 1:
        raise OptionError("fleet is set up with a sharding degree, which is for training and is not supported.")
    return degrees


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


def _host() -> str:
    return os.environ["PADDLE_CURRENT_ENDPOINT"].rsplit(":", 1)[0]


@functools.cache
def _links() -> Links:
    if paddle.get_device() == "cpu":
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    elif paddle.is_compiled_with_cuda() and dist.ParallelEnv().device_id >= paddle.device.cuda.device_count():
        raise OptionError(f"This host has more ranks than its {paddle.device.cuda.device_count()} GPUs.")
    if not dist.is_initialized():
        with gloo.separate_stores(_host()):
            dist.init_parallel_env()

    def exchange(value: Any) -> list[Any]:
        values: list[Any] = []
        dist.all_gather_object(values, value)
        return values

    links = Links(dist.get_rank(), _host(), exchange)
    links.patience = None if _on_gloo() else 30
    return links


def _on_gloo() -> bool:
    return dist.get_backend().lower() == "gloo"


def _init_fleet(degrees: dict[str, int]) -> Any:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{_AXES[name][0]}_degree": degree for name, degree in degrees.items()}
    with gloo.separate_stores(_host()) if _on_gloo() else contextlib.nullcontext():
        fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    return fleet.get_hybrid_communicate_group()
