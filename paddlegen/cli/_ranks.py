"""Turns the parallel flags into a job of several ranks."""

import math
import os
import sys
from typing import Any

import click

from paddlegen.parallel.launch import launch, under_launcher

_AXES = ("tensor", "pipeline", "sequence", "data")


def spread_for_export(flags: dict[str, Any]) -> dict[str, Any]:
    """As `spread`, for a job that writes or runs an export. A sharded program's collectives need fleet's groups."""
    if "sequence_mode" in flags or any(flags.get(f"{axis}_parallel", 1) > 1 for axis in _AXES[1:]):
        raise click.UsageError("An export can be split only with --tensor-parallel, not by pipeline, sequence or data.")
    return spread(flags, fleet=True)


def spread(flags: dict[str, Any], fleet: bool = False) -> dict[str, Any]:
    """The options of `init_parallel`, or none for a single process.

    If several ranks are needed and no launcher has started them, this runs the whole command on them, and exits.
    `fleet` asks for fleet's groups even on a CPU, and with them for Paddle's rendezvous stores.
    """
    degrees = {axis: flags.get(f"{axis}_parallel", 1) for axis in _AXES}
    mode = flags.get("sequence_mode")
    # These modes split the sequence over the tensor axis.
    over = "tensor" if mode in ("split_gather", "ring") else "sequence"
    if over == "tensor" and degrees["sequence"] > 1:
        if degrees["tensor"] not in (1, degrees["sequence"]):
            raise click.UsageError(f"With --sequence-mode {mode}, --sequence-parallel must equal --tensor-parallel.")
        degrees |= {"tensor": degrees["sequence"], "sequence": 1}
    if mode and degrees[over] == 1:
        raise click.UsageError("--sequence-mode needs --sequence-parallel above 1.")
    experts = {"expert_parallel": True} if flags.get("expert_parallel") else {}
    if experts and degrees["tensor"] == 1:
        raise click.UsageError("--expert-parallel needs --tensor-parallel above 1.")
    ranks = math.prod(degrees.values())
    if ranks > 1 and not under_launcher():
        sys.exit(launch(ranks, sys.argv[1:], fleet))
    alone = ranks == 1 and os.environ.get("PADDLE_TRAINERS_NUM", "1") == "1"
    return {} if alone else degrees | {"sequence_mode": mode} | experts
