"""Runs a script on several ranks, under Paddle's own launcher, on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launch(script, ranks, *arguments, timeout=600):
    """Returns the launcher's exit status and each rank's output."""
    # The launcher writes the whole environment into its log folder.
    with tempfile.TemporaryDirectory() as logs:
        command = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--log_dir", logs]
        command += ["--nproc_per_node", str(ranks), str(script), *map(str, arguments)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), "PADDLEGEN_NUM_THREADS": "1"}
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as launcher:
            try:
                launcher.wait(timeout)
            except subprocess.TimeoutExpired:
                launcher.send_signal(signal.SIGTERM)  # it then ends its ranks
        return launcher.returncode, [(Path(logs) / f"workerlog.{rank}").read_text() for rank in range(ranks)]


def run(script, ranks, *arguments, **options):
    """As `launch`, for a script that must succeed."""
    status, logs = launch(script, ranks, *arguments, **options)
    assert status == 0, "\n".join(f"--- rank {rank}\n{log[-3000:]}" for rank, log in enumerate(logs))
    return logs
