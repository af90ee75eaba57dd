"""The config.json that a GGUF file's metadata stands for."""

import math
from collections.abc import Mapping
from typing import Any

from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint.gguf.header import REQUIRED, Header, Tensor
from paddlegen.checkpoint.gguf.tensors import ROPE_FACTORS, entry_of
from paddlegen.errors import CheckpointError

_MODEL_TYPES = {name: name for name in ("ernie4_5", "gpt2", "llama", "qwen2", "qwen3")} | {"command-r": "cohere"}
# Keys that leave the arithmetic as it is.
_IDLE = ("tensor_data_layout", "rope.scaling.finetuned", "pooling_type")
_YARN = {"beta_fast": float, "beta_slow": float, "truncate": bool}


class _Keys:
    """The keys under the architecture's name. Each must be read, or be refused."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header, self._prefix, self._read = header, f"{architecture}.", set(_IDLE)

    def __call__(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        self._read.add(key)
        return self._header.get(self._prefix + key, kind, default)

    def require(self, key: str, value: Any) -> None:
        if self(key, type(value), value) != value:
            raise self.refusal(key)

    def check_all_read(self) -> None:
        for name, value in self._header.metadata.items():
            # Zero switches a feature off, as in `expert_count`.
            if value and name.startswith(self._prefix) and (key := name.removeprefix(self._prefix)) not in self._read:
                raise self.refusal(key)

    def refusal(self, key: str) -> CheckpointError:
        name = self._prefix + key
        value = self._header.metadata[name]
        return CheckpointError(f"{self._header.path} sets {name!r:.80} to {value!r:.60}, which is not supported.")


def model_config(header: Header, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    if (content := header.get("general.type", str, "model")) != "model":
        raise CheckpointError(f"{header.path} holds no model: its general.type is {content!r:.60}.")
    if (architecture := header.get("general.architecture", str)) not in _MODEL_TYPES:
        raise CheckpointError(
            f"{header.path} has the architecture {architecture!r:.60}, which is not supported. "
            f"The known ones are {', '.join(sorted(_MODEL_TYPES))}."
        )
    if "token_embd.weight" not in tensors:
        raise CheckpointError(f"{header.path} has no tensor token_embd.weight.")
    key = _Keys(header, architecture)
    key.require("attention.causal", True)
    fields = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": key("vocab_size", int, tensors["token_embd.weight"].shape[0]),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    fields |= _gpt2(key) if architecture == "gpt2" else _rotary(key, architecture, tensors)
    key.check_all_read()
    return fields


def _gpt2(key: _Keys) -> dict[str, Any]:
    key.require("attention.head_count_kv", key("attention.head_count"))
    return {
        "n_embd": key("embedding_length"),
        "n_inner": key("feed_forward_length"),
        "n_layer": key("block_count"),
        "n_head": key("attention.head_count"),
        "n_positions": key("context_length"),
        "layer_norm_epsilon": key("attention.layer_norm_epsilon", float),
    }


def _rotary(key: _Keys, architecture: str, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    width, heads = key("embedding_length"), key("attention.head_count")
    head_dim = key("attention.key_length", int, width // max(heads, 1))
    key.require("attention.value_length", head_dim)
    key.require("rope.dimension_count", head_dim)
    fields = {
        "hidden_size": width,
        "intermediate_size": key("feed_forward_length"),
        "num_hidden_layers": key("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": key("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "max_position_embeddings": key("context_length"),
        "rope_theta": key("rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(key, tensors.get(ROPE_FACTORS)),
    }
    # Converters write both epsilons if the model's config has both.
    epsilons = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"]
    used, unused = epsilons[::-1] if architecture == "command-r" else epsilons
    key(unused, float, None)
    if architecture == "command-r":
        fields |= {"layer_norm_eps": key(used, float), "logit_scale": key("logit_scale", float, 0) or 1.0}
        fields["use_qk_norm"] = "blk.0.attn_q_norm.weight" in tensors
    else:
        fields["rms_norm_eps"] = key(used, float)
    if architecture != "qwen2":
        fields["use_bias" if architecture == "ernie4_5" else "attention_bias"] = "blk.0.attn_output.bias" in tensors
    if architecture == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
        if window := key("attention.sliding_window", int, 0):
            fields |= {"model_type": "mistral", "sliding_window": window}
    return fields


def _rope_scaling(key: _Keys, divisors: Tensor | None) -> dict[str, Any] | None:
    kind = key("rope.scaling.type", str, "linear")
    factor = key("rope.scaling.factor", float, key("rope.scale_linear", float, 0)) or 1.0
    trained = {
        "original_max_position_embeddings": key("rope.scaling.original_context_length", int, 0) or key("context_length")
    }
    if kind == "yarn" and divisors is None:
        key.require("rope.scaling.yarn_ext_factor", 1.0)
        scale = key("rope.scaling.yarn_attn_factor", float, 1 + 0.1 * math.log(max(factor, 1)))
        stated = {name: key(f"rope.scaling.yarn_{name}", of_type, None) for name, of_type in _YARN.items()}
        stated["attention_factor"] = scale * key("rope.scaling.attn_factor", float, 1)
        return {"rope_type": kind, "factor": factor} | trained | {n: v for n, v in stated.items() if v is not None}
    if kind not in ("none", "linear"):
        raise key.refusal("rope.scaling.type")
    key.require("rope.scaling.attn_factor", 1.0)
    factor = factor if kind == "linear" else 1.0
    if divisors is None:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # Llama 3's scaling, as a divisor for each frequency. LongRoPE is the form in which transformers takes such a list.
    listed = [factor * each for each in convert(entry_of(divisors).read(), "float32").ravel().tolist()]
    scaling = {"rope_type": "longrope", "short_factor": listed, "long_factor": listed}
    return scaling | {"factor": 1.0, "attention_factor": 1.0} | trained
