"""Rotary frequencies from a config's rope parameters."""

import functools
import math
from typing import Any

import numpy as np

from paddlegen.backends.attention import Rope
from paddlegen.errors import CheckpointError

_WIDEST_HEAD = 1 << 14
_LAST_POSITION = 2**31 - 1


def rope_type(parameters: dict[str, Any]) -> Any:
    return parameters.get("rope_type") or parameters.get("type") or "default"


def _number(parameters: dict[str, Any], name: str, default: float | None = None) -> float:
    value = default if parameters.get(name) is None else parameters[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-9 < value < 1e30:
        raise CheckpointError(
            f"Rope of type {rope_type(parameters)!r} needs a positive number for {name}, not {value!r}."
        )
    return value


def scaled_context(parameters: dict[str, Any], context: int) -> int:
    """How many positions the rope serves. `context` is max_position_embeddings, which may or may not count scaling."""
    kind, trained = rope_type(parameters), float(context)
    if kind not in ("linear", "dynamic", "yarn"):
        return context
    if kind == "yarn":
        trained = _number(parameters, "original_max_position_embeddings", context)
    return min(max(context, int(trained * _number(parameters, "factor", 1))), _LAST_POSITION)


def long_after(parameters: dict[str, Any], context: int) -> int | None:
    """The length beyond which longrope takes its long factors, if they differ from the short ones."""
    if rope_type(parameters) != "longrope" or parameters.get("short_factor") == parameters.get("long_factor"):
        return None
    return math.ceil(_number(parameters, "original_max_position_embeddings", context))


def latent_scale(parameters: dict[str, Any]) -> float:
    """The factor by which DeepSeek's YaRN multiplies the attention scores, in the columns without rope too."""
    if rope_type(parameters) == "default" or not parameters.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * _number(parameters, "mscale_all_dim") * math.log(max(_number(parameters, "factor"), 1))) ** 2


def make_rope(parameters: dict[str, Any], head_dim: int, context: int, interleaved: bool = False) -> Rope:
    """`parameters` are as in transformers' `rope_parameters`."""
    kind, number = rope_type(parameters), functools.partial(_number, parameters)
    # No weight's shape has been checked yet, so a damaged config could ask for a huge array here.
    if not 0 < head_dim <= _WIDEST_HEAD:
        raise CheckpointError(f"head_dim, or hidden_size over num_attention_heads, cannot be {head_dim}.")
    rotated = int(head_dim * number("partial_rotary_factor", 1))
    if not 0 < rotated <= head_dim or rotated % 2:
        raise CheckpointError(
            f"Rope cannot rotate {rotated} of a head's {head_dim} columns in pairs. "
            "See partial_rotary_factor and head_dim."
        )
    theta, scale, long_frequencies = number("rope_theta"), 1.0, None
    # Rounded where transformers rounds, since an error here grows with the position.
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / np.float32(rotated)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)

    if kind == "linear":
        frequencies = frequencies / number("factor")
    elif kind == "llama3":
        turns = frequencies * (number("original_max_position_embeddings", context) / math.tau)
        frequencies = _stretch(
            frequencies, number("factor"), turns, number("low_freq_factor"), number("high_freq_factor")
        )
    elif kind == "yarn":
        trained = number("original_max_position_embeddings", context)
        factor = number("factor", context / trained)
        # YaRN's correction range: the pairs that make beta_fast and beta_slow rotations within the trained context.
        fast, slow = (
            rotated * math.log(trained / (math.tau * turns)) / (2 * math.log(theta) or 1e-9)
            for turns in (number("beta_fast", 32), number("beta_slow", 1))
        )
        if parameters.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        frequencies = _stretch(frequencies, factor, -np.arange(rotated // 2), -min(slow, rotated - 1), -max(fast, 0))
        growth = 0.1 * math.log(max(factor, 1))
        scale = 1 + growth
        if parameters.get("mscale") and parameters.get("mscale_all_dim"):
            scale = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
        scale = number("attention_factor", scale)
    elif kind == "longrope":
        for name in sorted(parameters.keys() & {"short_mscale", "long_mscale"}):
            raise CheckpointError(f"Rope of type 'longrope' with {name} is not supported.")
        if long_after(parameters, context):
            long_frequencies = frequencies / _divisors(parameters, "long_factor", rotated // 2)
        frequencies = frequencies / _divisors(parameters, "short_factor", rotated // 2)
        trained = number("original_max_position_embeddings", context)
        growth = math.log(max(number("factor", context / trained), 1)) / math.log(max(trained, 2))
        scale = number("attention_factor", math.sqrt(1 + growth))
    elif kind not in ("default", "dynamic"):
        raise CheckpointError(
            f"Rope of type {kind!r} is not supported, only default, linear, dynamic, llama3, yarn and longrope."
        )
    dynamic_growth = number("factor", 1) / context if kind == "dynamic" else 0.0
    return Rope(frequencies.astype(np.float32), scale, interleaved, dynamic_growth, long_frequencies)


def _divisors(parameters: dict[str, Any], name: str, count: int) -> np.ndarray:
    listed = parameters.get(name)
    if not isinstance(listed, list) or len(listed) != count:
        raise CheckpointError(f"Rope of type 'longrope' needs {count} numbers for {name}, not {listed!r:.60}.")
    return np.array([_number(parameters | {name: each}, name) for each in listed], np.float32)


def _stretch(frequencies: np.ndarray, factor: float, measure: np.ndarray, low: float, high: float) -> np.ndarray:
    """Divides frequencies by `factor` where `measure` is below `low`, keeps them above `high`, and blends between."""
    kept = np.clip((measure - high) / (high - low or 1e-3) + 1, 0, 1)
    return frequencies * (kept + (1 - kept) / factor)
