"""`late_peer.py FOLDER SETUP HOST`: the other ranks end while rank HOST is past the last of Paddle's destructors."""

import ctypes
import gc
import os
import shlex
import sys
import time
from pathlib import Path


def pause_at_exit(folder, peers):
    """Exit handlers run in reverse order, so one that is added before Paddle is imported runs after all of Paddle's."""
    # A process that has ended has no command line, even before its launcher has noticed.
    running = f"cat {' '.join(f'/proc/$(cat {peer}.pid)/cmdline' for peer in peers)} 2>/dev/null | grep -q ."
    script = f"cd {shlex.quote(str(folder))}; touch exiting; while {running}; do sleep 0.05; done; sleep 0.3"
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.system, ctypes.c_void_p(libc.strdup(script.encode())), None)


if __name__ == "__main__":
    folder, setup, host = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    rank, ranks = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
    (folder / f"{rank}.pid").write_text(str(os.getpid()))
    if rank == host:
        pause_at_exit(folder, set(range(ranks)) - {host})

    from paddle.distributed import fleet

    import paddlegen

    if setup == "own fleet":
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"mp_degree": ranks}
        fleet.init(is_collective=True, strategy=strategy)
    paddlegen.init_parallel(tensor=2, pipeline=ranks // 2)
    gc.freeze()  # as the command does at exit, so that Python never frees the groups and their stores
    while rank != host and not (folder / "exiting").exists():
        time.sleep(0.05)
