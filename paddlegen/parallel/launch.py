"""Starts the command line on several ranks of this machine, as `paddle.distributed.launch` would.

That launcher cannot give a rank the terminal, and writes the whole environment into log files.
"""

import contextlib
import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from paddlegen.errors import OptionError

# Set for a job whose ranks meet by this secret, and on CPUs need neither fleet nor a port.
JOB_TOKEN = "PADDLEGEN_JOB"
_GRACE = 3.0  # seconds for the other ranks to end by themselves once one has failed
_SET_PARENT_DEATH_SIGNAL = 1


def under_launcher() -> bool:
    return "PADDLE_TRAINERS_NUM" in os.environ


def require_linux() -> None:
    """Refuses several ranks on a system for which Paddle is built with no collective library."""
    if sys.platform != "linux":
        system = {"win32": "Windows", "darwin": "macOS"}.get(sys.platform, sys.platform)
        raise OptionError(f"Several ranks need Linux, since Paddle has no gloo or NCCL on {system}. Use one process.")


def rank_environments(ranks: int, fleet: bool = False) -> list[dict[str, str]]:
    """What each rank of a job on this host needs in its environment. `fleet` asks for fleet's groups on CPUs too."""
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(ranks + 1)]
        master, *endpoints = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    shared = {
        "PADDLE_MASTER": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_TRAINERS_NUM": str(ranks),
        "PADDLE_LOCAL_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "GLOG_minloglevel": "2",
        JOB_TOKEN: "" if fleet else secrets.token_hex(32),
    }
    own = ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", "FLAGS_selected_gpus")
    return [
        shared | dict.fromkeys(own, str(rank)) | {"PADDLE_CURRENT_ENDPOINT": endpoints[rank]} for rank in range(ranks)
    ]


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def _ending(rank: int, status: int) -> str:
    cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
    hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
    return f"Rank {rank} ended with status {status}{cause}.{hint}"


def launch(ranks: int, argv: Sequence[str], fleet: bool = False) -> int:
    """Runs `python -m paddlegen *argv` on each rank. Rank 0 gets this process's input, output and signals."""
    require_linux()
    processes: list[subprocess.Popen[bytes]] = []
    forwarded = set()

    def forward(number: int, _: object) -> None:
        forwarded.add(number)
        processes[0].send_signal(number)

    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, ranks))]
        for log, environment in zip(logs, rank_environments(ranks, fleet), strict=True):
            process = subprocess.Popen(
                [sys.executable, "-m", "paddlegen", *argv],
                env=os.environ | environment,
                stdin=log and subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, forward))

        while not any(statuses := [process.poll() for process in processes]) and None in statuses:
            time.sleep(0.05)
        with contextlib.suppress(subprocess.TimeoutExpired):
            processes[0].wait(_GRACE)
        rank, status = next(((rank, status) for rank, status in enumerate(statuses) if status), (0, 0))
        log = logs[rank]
        killed_by = -(processes[0].returncode or 0)
        # Rank 0 reports the errors that it learns of, but not what killed it or another rank.
        if killed_by > 0:
            if killed_by not in forwarded:
                print(_ending(0, -killed_by), file=sys.stderr)
        elif log is not None and (status < 0 or not processes[0].returncode):
            log.seek(0)
            last_lines = log.read().decode(errors="replace").splitlines()[-5:]
            print(*last_lines, _ending(rank, status), sep="\n", file=sys.stderr)
        status = processes[0].returncode or status
        return 128 - status if status < 0 else status
