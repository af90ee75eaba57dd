"""llama.cpp through its C interface, which leaves out the Python wrapper's cost and lets rows share a step."""

import os
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from . import Call, Job

# llama.cpp rounds a sequence's context up to a multiple of this.
_CONTEXT_STEP = 256


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], threads: int, flash: bool) -> None:
        llama.llama_backend_init()
        path = folder / "model.gguf"
        self._model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
        if not self._model:
            raise OSError(f"llama.cpp cannot load {path}")
        self._config, self._threads, self._flash = config, threads, flash
        self._contexts: dict[tuple[int, int], tuple[Any, Any]] = {}

    def versions(self) -> dict[str, str]:
        return {"llama-cpp-python": llama.__version__, "build": llama.llama_print_system_info().decode().strip(" |")}

    def _context(self, rows: int, length: int) -> tuple[Any, Any]:
        """A context and a batch just large enough, kept so that later calls find their memory warm."""
        length += -length % _CONTEXT_STEP
        if (rows, length) not in self._contexts:
            params = llama.llama_context_default_params()
            params.n_ctx = params.n_batch = rows * length
            params.n_seq_max = rows
            params.n_threads = params.n_threads_batch = self._threads
            params.flash_attn_type = (
                llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if self._flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
            )
            context = llama.llama_init_from_model(self._model, params)
            if not context:
                raise RuntimeError(f"llama.cpp cannot make a context for {rows} rows of {length} tokens")
            self._contexts[rows, length] = context, llama.llama_batch_init(rows * length, 0, 1)
        return self._contexts[rows, length]

    def _step(self, context: Any, batch: Any, rows: list[list[int]], position: int) -> list[int]:
        """Feed each row's tokens from `position` on, and give each row's likeliest next token."""
        width = len(rows[0])
        batch.n_tokens = len(rows) * width
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                slot = row * width + offset
                batch.token[slot] = token
                batch.pos[slot] = position + offset
                batch.n_seq_id[slot] = 1
                batch.seq_id[slot][0] = row
                batch.logits[slot] = offset == width - 1
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(rows), self._config["vocab_size"]))
        logits[:, self._config["eos_token_id"]] = -np.inf
        return logits.argmax(axis=1).tolist()

    def prepare(self, job: Job) -> Call:
        context, batch = self._context(len(job.prompts), len(job.prompts[0]) + job.new)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)

        def call() -> list[list[int]]:
            steps, rows, position = [], job.prompts, 0
            for _ in range(job.new):
                steps.append(self._step(context, batch, rows, position))
                position += len(rows[0])
                rows = [[token] for token in steps[-1]]
                if job.clock:
                    job.clock.put()
            return [list(row) for row in zip(*steps, strict=True)]

        return call
