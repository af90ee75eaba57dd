"""The least that a workload on a Llama or a Granite mixture must read, compute and keep, from the model's config."""

from typing import Any

from .results import Results
from .systems import SYSTEMS
from .workloads import WORKLOADS, Workload

_KNOWN = ("llama", "granitemoe")


def _kv_width(config: dict[str, Any]) -> int:
    return config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]


def cache_bytes(config: dict[str, Any], workload: Workload) -> int:
    """Float32 keys and values, with the prompt shared among beams."""
    tokens = workload.batch * (workload.prompt + workload.beams * workload.new)
    return tokens * config["num_hidden_layers"] * 2 * _kv_width(config) * 4


def weights_read_and_flops(config: dict[str, Any], workload: Workload) -> tuple[int, int]:
    """Of the timed part of one call. Attention is left out, and a pass reads one token's experts: lower bounds."""
    hidden = config["hidden_size"]
    mlp = 3 * config["intermediate_size"] * config.get("num_experts_per_tok", 1) + config.get("num_local_experts", 0)
    body = config["num_hidden_layers"] * hidden * (2 * hidden + 2 * _kv_width(config) + mlp)
    head = hidden * config["vocab_size"]
    passes = workload.new - 1
    products = passes * workload.beams * (body + head)
    if workload.counts != "later":
        passes += 1
        products += workload.prompt * body + head
    return passes * (body + head), 2 * workload.batch * products


def shares(results: Results, system: str, workload_name: str) -> tuple[float, float] | None:
    """The parts of the read bandwidth and of the FMA limit that the system reached, where they can be told."""
    workload, weight_bytes = WORKLOADS[workload_name], SYSTEMS[system].weight_bytes
    best, limits = results.best(system, workload_name), results.median_limits(workload.model.name)
    config = results.configs.get(workload.model.name, {})
    known = config.get("model_type") in _KNOWN and workload.is_uniform
    if results.quick or not (best and limits and weight_bytes and known):
        return None
    weights, flops = weights_read_and_flops(config, workload)
    calls = best.rate / workload.tokens
    return calls * weights * weight_bytes / limits.bytes_per_second, calls * flops / limits.flops
