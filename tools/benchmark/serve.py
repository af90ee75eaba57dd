"""A worker's side: load one engine, then answer each JSON line of stdin with one on stdout."""

import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from .engines import Clock, Engine, Job
from .machine import memory


class Server:
    _engine: Engine

    def load(self, module: str, folder: str, config: dict[str, Any], threads: int, options: dict[str, Any]) -> Any:
        engine_class = importlib.import_module(module, f"{__package__}.engines").Engine
        library_bytes = memory("VmRSS")
        start = time.perf_counter()
        self._engine = engine_class(Path(folder), config, threads, **options)
        return {
            "seconds": time.perf_counter() - start,
            "library_bytes": library_bytes,
            "loaded_bytes": memory("VmRSS"),
            "versions": self._engine.versions(),
        }

    def figure(self, name: str, **arguments: Any) -> Any:
        return {"value": getattr(self._engine, name)(**arguments)}

    def generate(self, later: bool, **fields: Any) -> Any:
        job = Job(**fields, clock=Clock() if later else None)
        call, clock, new = self._engine.prepare(job), job.clock, job.new
        start = time.perf_counter()
        rows = call()
        end = time.perf_counter()
        whole = end - start
        if clock:
            if len(clock.times) < new:
                raise RuntimeError(f"the clock saw {len(clock.times)} steps of {new}")
            # Counted from the end, because a streamer may be handed the prompt first.
            start = clock.times[-new]
        return {"seconds": end - start, "call_seconds": whole, "rows": rows, "peak_bytes": memory("VmHWM")}


def main() -> None:
    # Libraries print as they like, so the answers get the pipe to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # The checkout goes last, so that an environment's own paddlegen is the one measured.
    sys.path.append(sys.path.pop(0))
    server = Server()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = getattr(server, method)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    # The benchmark is gone, and an engine's children must not outlive it. A worker leads their process group.
    os.killpg(os.getpid(), signal.SIGKILL)
