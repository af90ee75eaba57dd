"""The Prometheus metrics at /metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paddlegen.engine.loops import EngineLoop

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics(Collector):
    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "paddlegen", "registry": self.registry}
        self.requests = Counter(
            "requests", "Requests to generate, by status; 499 if the client left.", ["status"], **ours
        )
        self.tokens = Counter("tokens", "Tokens of finished prompts: prompt, cached or completion.", ["kind"], **ours)
        self.seconds = Histogram("request_seconds", "Time to the end of an answer.", buckets=_SECONDS, **ours)
        self.first_token = Histogram("first_token_seconds", "Time to a stream's first token.", buckets=_SECONDS, **ours)

    def count(self, usage: dict[str, Any]) -> None:
        self.tokens.labels("prompt").inc(usage["prompt_tokens"])
        self.tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self.tokens.labels("completion").inc(usage["completion_tokens"])

    def collect(self) -> Iterator[Metric]:
        load = self._loop.load
        yield GaugeMetricFamily("paddlegen_prompts_running", "Prompts that are running.", load.running)
        yield GaugeMetricFamily(
            "paddlegen_prompts_waiting", "Prompts that wait for room in the batch or cache.", load.waiting
        )
        yield GaugeMetricFamily("paddlegen_cache_blocks", "Blocks that the cache may have.", load.blocks)
        yield GaugeMetricFamily("paddlegen_cache_blocks_used", "Blocks held by prompts or prefixes.", load.blocks_used)
        yield GaugeMetricFamily("paddlegen_cache_blocks_kept", "Blocks kept as prefixes.", load.blocks_cached)
        yield GaugeMetricFamily("paddlegen_cache_bytes", "Bytes that the cache may take.", load.bytes)
        yield GaugeMetricFamily("paddlegen_cache_bytes_used", "Bytes of the blocks in use.", load.bytes_used)
        yield CounterMetricFamily("paddlegen_preemptions", "Prompts that gave up their blocks.", load.preemptions)
