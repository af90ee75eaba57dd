"""paddlegen on several ranks, on loopback. The worker is rank 0, and runs this module as each of the others."""

import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from paddlegen import init_parallel
from paddlegen.parallel.launch import rank_environments

from . import Call, Job, llm, paddlegen


def _join(
    folder: str, degrees: dict[str, int], through_llm: bool = False, expert_parallel: bool = False, **options: Any
) -> tuple[Any, Any]:
    mesh = init_parallel(**degrees, **{"expert_parallel": True} if expert_parallel else {})
    engine = functools.partial(llm.Engine, one_call=True) if through_llm else paddlegen.Engine
    return mesh.world, engine(Path(folder), {}, 1, parallel=mesh, **options)


class Engine:
    versions = staticmethod(paddlegen.versions)

    def __init__(
        self, folder: Path, config: dict[str, Any], threads: int, degrees: dict[str, int], **options: Any
    ) -> None:
        own, *others = rank_environments(math.prod(degrees.values()))
        command = [sys.executable, "-m", __name__, json.dumps([str(folder), degrees, options])]
        # They stay in the worker's process group, so they stop and end with it.
        self._others = [subprocess.Popen(command, env=os.environ | each, stdin=subprocess.DEVNULL) for each in others]
        os.environ.update(own)
        self._world, self._engine = _join(str(folder), degrees, **options)

    def prepare(self, job: Job) -> Call:
        # The job travels inside the timed call, so that no rank has a head start.
        return lambda: self._engine.prepare(Job(**self._world.broadcast_object(vars(job))))()


if __name__ == "__main__":
    folder, degrees, options = json.loads(sys.argv[1])
    world, engine = _join(folder, degrees, **options)
    while True:
        engine.prepare(Job(**world.broadcast_object(None)))()
