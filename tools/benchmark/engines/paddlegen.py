"""paddlegen, on either backend."""

from pathlib import Path
from typing import Any

import paddle

from . import Call, Job


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, **options: Any) -> None:
        # Imported late because our own import counts as loading.
        from paddlegen.loading.auto import load_model

        self._model = load_model(str(folder), **options)

    def versions(self) -> dict[str, str]:
        from paddlegen import __version__, ops

        return {"paddlegen": __version__, "paddle": paddle.__version__, **ops.describe()}

    def prepare(self, job: Job) -> Call:
        options = {"max_new_tokens": job.new, "min_new_tokens": job.new, "num_beams": job.beams, **job.options}
        if job.clock:
            options["streamer"] = job.clock
        return lambda: self._model.generate(job.prompts, **options)[0].tolist()
