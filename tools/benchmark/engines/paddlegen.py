"""paddlegen's `generate`, on either backend."""

import gc
import math
import time
from pathlib import Path
from typing import Any

import paddle

from ..machine import memory
from . import Call, Job

_WINDOW = 1024


def versions() -> dict[str, str]:
    from paddlegen import __version__
    from paddlegen.backends.choice import describe

    # The backend named there is the default one, which a system need not use.
    kernels = {name: value for name, value in describe().items() if name != "backend"}
    return {"paddlegen": __version__, "paddle": paddle.__version__, **kernels}


def keywords_for(job: Job, new: int) -> dict[str, Any]:
    return {"max_new_tokens": new, "min_new_tokens": 0 if job.may_end else new, "num_beams": job.beams, **job.options}


def count_parameters(model: Any) -> int:
    return sum(math.prod(entry.shape) for entry in model._held.values())


def matrix_bytes() -> int:
    from paddlegen.backends.base import Matrix

    # The model keeps no list of its matrices, and this process has no others.
    return sum(each.nbytes for each in gc.get_objects() if Matrix in type(each).__mro__)


class Engine:
    versions = staticmethod(versions)

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        threads: int,
        keywords: dict[str, Any] | None = None,
        assistant: str | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self._folder, self._paddle_bytes, start = folder, memory("VmRSS"), time.perf_counter()
        self._model, self._batch_size = self._load(folder, **options), batch_size
        self._load_seconds = time.perf_counter() - start
        self._keywords = dict(keywords or {})
        if assistant:
            self._keywords["assistant_model"] = self._load(assistant, **options)

    @staticmethod
    def _load(source: Path | str, **options: Any) -> Any:
        # Imported late because our own import counts as loading.
        from paddlegen.loading.auto import load_model

        return load_model(str(source), **options)

    def prepare(self, job: Job) -> Call:
        size = self._batch_size or len(job.prompts)
        keywords = self._keywords | ({"streamer": job.clock} if job.clock else {})

        def batch(start: int) -> list[list[int]]:
            prompts, lengths = job.prompts[start : start + size], job.lengths[start : start + size]
            ids, _ = self._model.generate(prompts, **keywords_for(job, max(lengths)), **keywords)
            return [row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)]

        return lambda: [row for start in range(0, len(job.prompts), size) for row in batch(start)]

    @paddle.no_grad()
    def perplexity(self, ids: list[int]) -> float:
        total = 0.0
        # Windows share one token, so that each but the very first is scored once.
        for start in range(0, len(ids) - 1, _WINDOW - 1):
            window = paddle.to_tensor([ids[start : start + _WINDOW]])
            total += float(self._model(window, labels=window, output_logits=False).loss) * (window.shape[1] - 1)
        return math.exp(total / (len(ids) - 1))

    @paddle.no_grad()
    def divergence_on_prose(self, ids: list[int], exact: str) -> float:
        """The mean KL divergence of the next token's distribution from that of the model in the folder `exact`."""
        from paddlegen.loading.auto import load_model

        logits = (model(paddle.to_tensor([ids])).logits[0] for model in (load_model(exact), self._model))
        wanted, found = (x - paddle.logsumexp(x, -1, keepdim=True) for x in logits)
        return float((wanted.exp() * (wanted - found)).sum(-1).mean())

    divergence_on_code = divergence_on_prose

    def seconds_to_load(self) -> float:
        return self._load_seconds

    def peak_memory_over_file(self) -> float:
        """Beyond Paddle's own memory."""
        return (memory("VmHWM") - self._paddle_bytes) / (self._folder / "model.safetensors").stat().st_size

    def bits_a_weight(self) -> float:
        return 16 * self.weights_over_bf16()

    def cache_bytes_per_token(self) -> float:
        from paddlegen.engine.kv_cache import KVCache

        cache = KVCache(self._model._network)
        return sum(pool.block_bytes for pool in cache.block_pools.values()) / cache.block_size

    def weights_over_bf16(self) -> float:
        return matrix_bytes() / (2 * count_parameters(self._model))
