"""Fleet's hybrid communicate group, which is set up here unless the user already has."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.utils import log_util

from paddlegen.errors import OptionError
from paddlegen.parallel import rendezvous, stores, wire

# Each axis's name in fleet's strategy, and in its group's methods.
_AXES = {"tensor": ("mp", "model"), "pipeline": ("pp", "pipe"), "sequence": ("sep", "sep"), "data": ("dp", "data")}
_ADDRESS_BYTES = 1024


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


def adopted_degrees(given: dict[str, int | None]) -> dict[str, int] | None:
    """The degrees of an earlier `fleet.init`, which must agree with those that are given."""
    if (group := topology._HYBRID_PARALLEL_GROUP) is None:
        return None
    degrees = {name: getattr(group, f"get_{long}_parallel_world_size")() for name, (_, long) in _AXES.items()}
    for name, degree in degrees.items():
        if given[name] not in (None, degree):
            raise OptionError(f"{name}={given[name]} was asked for, but fleet is already set up with {degree}.")
    if group.get_sharding_parallel_world_size() > 1:
        raise OptionError("fleet is set up with a sharding degree, which is for training and is not supported.")
    return degrees


def connect(bytes_a_rank: int) -> rendezvous.Connections:
    """Starts Paddle's process group, and lets the ranks find each other through it."""
    if paddle.get_device() == "cpu":
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    elif paddle.is_compiled_with_cuda() and dist.ParallelEnv().device_id >= paddle.device.cuda.device_count():
        raise OptionError(f"This host has more ranks than its {paddle.device.cuda.device_count()} GPUs.")
    with _undisturbed():
        if not dist.is_initialized():
            with stores.separate_stores(_host()):
                dist.init_parallel_env()
        if dist.get_rank() == 0:
            stores.protect_exit()
        return rendezvous.through(_exchange, dist.get_rank(), _host(), bytes_a_rank)


def groups(degrees: dict[str, int]) -> dict[str, Any]:
    """This rank's group along each axis of more than one rank."""
    if topology._HYBRID_PARALLEL_GROUP is None:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {f"{_AXES[name][0]}_degree": degree for name, degree in degrees.items()}
        with _undisturbed(), stores.separate_stores(_host()) if _on_gloo() else contextlib.nullcontext():
            fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    hybrid = fleet.get_hybrid_communicate_group()
    return {name: getattr(hybrid, f"get_{_AXES[name][1]}_parallel_group")() for name in _AXES if degrees[name] > 1}


def new_group(ranks: Sequence[int]) -> Any:
    with _undisturbed(), stores.separate_stores(_host()):
        return dist.new_group(list(ranks))


def _exchange(value: Any) -> list[Any]:
    """All-gathers a small value. Paddle's `all_gather_object` would unpickle what it receives."""
    padded = np.frombuffer(wire.encode(value).ljust(_ADDRESS_BYTES, b"\0"), np.int64)
    parts: list[paddle.Tensor] = []
    dist.all_gather(parts, paddle.to_tensor(padded))
    return [wire.decode(part.numpy().tobytes()) for part in parts]


def _host() -> str:
    return os.environ["PADDLE_CURRENT_ENDPOINT"].rsplit(":", 1)[0]


def _on_gloo() -> bool:
    return dist.get_backend().lower() == "gloo"
