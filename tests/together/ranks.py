"""Run on two ranks, it tries one job's cells of docs/features.md: `ranks.py JOB FOLDER`."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import paddlegen
from tests.together import kinds, ways

# By the job that serves them, since a job cannot change its degrees.
JOBS = {
    "tensor": {"tensor": {"tensor": 2}, "`expert_parallel`": {"tensor": 2, "expert_parallel": True}},
    **{name: {name: {name: 2}} for name in ("pipeline", "sequence", "data")},
}


@contextlib.contextmanager
def interpreting():
    """Makes Triton's interpreter quicker."""
    from tools.gpu_check.interpreter import quicker_interpreter

    # It would spend most of a step on the segments that a graph keeps ready for longer texts.
    with quicker_interpreter(), mock.patch("paddlegen.backends.triton.executor._LEAST_CAPTURED_SEGMENTS", 1):
        yield


def main(job, place):
    wanted, found = json.loads((place / "cells.json").read_text()), {}
    llama = kinds.files(place, "llama")
    features, common = ways.features(llama), ways.common(llama)
    for layout, degrees in JOBS[job].items():
        mesh = paddlegen.init_parallel(**degrees)
        model, found[layout] = ways.load(llama, parallel=mesh), {}
        trials = {layers: kinds.Trials(place, layers, mesh) for layers in (1, 2)}
        for row in wanted[layout]:
            if row in features:
                cell = ways.attempt(ways.generate, model, ways.PROMPTS, features[row] | common)
            elif row in kinds.KINDS:
                cell = ways.attempt(trials[2].found, row, layout)
            else:
                with interpreting() if row == "Triton" else contextlib.nullcontext():
                    cell = ways.attempt(trials[kinds.depth(layout, row)].found, "experts", row)
            found[layout][row] = cell
    (place / f"{mesh.rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
