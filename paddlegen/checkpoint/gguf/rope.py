"""The rope fields of a config, from a GGUF file's keys and its tensors of frequency divisors."""

import math
from typing import Any

from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint.gguf.keys import Keys
from paddlegen.checkpoint.gguf.tensors import ROPE_FACTORS, entry_of
from paddlegen.errors import CheckpointError

_YARN = {"beta_fast": float, "beta_slow": float, "truncate": bool}


def rope_scaling(key: Keys, latent: bool = False) -> dict[str, Any] | None:
    """`latent` is for DeepSeek, whose YaRN scales the attention scores and not the rotated columns."""
    kind = key("rope.scaling.type", str, "linear")
    factor = key("rope.scaling.factor", float, key("rope.scale_linear", float, 0)) or 1.0
    trained = {
        "original_max_position_embeddings": key("rope.scaling.original_context_length", int, 0) or key("context_length")
    }
    fixed, short, long = (_divisors(key, name) for name in ROPE_FACTORS)
    if kind == "yarn" and not (fixed or short or long):
        return {"rope_type": kind, "factor": factor} | trained | _yarn(key, factor, latent)
    if kind not in ("none", "linear") and not (kind == "longrope" and long):
        raise key.refusal("rope.scaling.type")
    factor = factor if kind == "linear" else 1.0
    if fixed:
        # Llama 3's scaling. LongRoPE is the form in which transformers takes a divisor for each frequency.
        short = long = fixed
    if short or long:
        lists = {"short_factor": [factor * x for x in short], "long_factor": [factor * x for x in long]}
        scale = key("rope.scaling.attn_factor", float, 1.0)
        return {"rope_type": "longrope", **lists, "factor": 1.0, "attention_factor": scale} | trained
    key.require("rope.scaling.attn_factor", 1.0)
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def partial_rotary(key: Keys, head_dim: int) -> dict[str, float]:
    rotated = key("rope.dimension_count", int, head_dim)
    share = rotated / max(head_dim, 1)
    # The product is cut to a whole number, so it must not come out a hair too low.
    return {"partial_rotary_factor": share if int(head_dim * share) == rotated else math.nextafter(share, 2)}


def _yarn(key: Keys, factor: float, latent: bool) -> dict[str, Any]:
    key.require("rope.scaling.yarn_ext_factor", 1.0)
    stated = {name: key(f"rope.scaling.yarn_{name}", of_type, None) for name, of_type in _YARN.items()}
    scale = 1 + 0.1 * math.log(max(factor, 1))
    if latent and (tenth := key("rope.scaling.yarn_log_multiplier", float, 0)):
        scale, stated["mscale_all_dim"] = 1.0, 10 * tenth
    scale = key("rope.scaling.yarn_attn_factor", float, scale) * key("rope.scaling.attn_factor", float, 1)
    return {name: value for name, value in stated.items() if value is not None} | {"attention_factor": scale}


def _divisors(key: Keys, name: str) -> list[float]:
    if name not in key.tensors:
        return []
    entry = entry_of(key.tensors[name])
    divisors = convert(entry.read(), "float32").ravel().tolist()
    head_dim = key("attention.key_length", int, key("embedding_length") // max(key("attention.head_count"), 1))
    count = key("rope.dimension_count", int, head_dim) // 2
    if len(divisors) != count:
        raise CheckpointError(f"{name} in {entry.file} must give rope a factor for each of its {count} frequencies.")
    if not all(0 < each < math.inf for each in divisors):
        raise CheckpointError(f"{name} in {entry.file} must have a positive number for each factor.")
    return divisors
