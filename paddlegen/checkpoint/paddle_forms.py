"""Translate the config fields and tensor names of PaddleNLP, PaddleFormers and ERNIEKit to Hugging Face's.

ERNIEKit's form is that of Baidu's repositories whose names end in "-Paddle".
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from paddlegen.checkpoint.source import Entry, Kind
from paddlegen.errors import CheckpointError

_GPT_FIELDS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "hidden_activation": "activation_function",
    "hidden_act": "activation_function",
}
# Config fields that describe Paddle's weight layout. They are dropped, since models are saved in Hugging Face's.
_LAYOUT_FIELDS = ("paddlenlp_version", "paddleformers_version", "fuse_attention_qkv", "fuse_attention_ffn")

_ERNIEKIT_PREFIX = "ernie."
_RENAMES = [
    (r"^(llama|qwen2|qwen3|mistral|ernie)\.", "model."),
    (r"^t5\.", ""),
    (r"^gpt\.embeddings\.word_embeddings", "transformer.wte"),
    (r"^gpt\.embeddings\.position_embeddings", "transformer.wpe"),
    (r"^gpt\.decoder\.norm", "transformer.ln_f"),
    (r"^gpt\.decoder\.layers\.(\d+)\.norm([12])", r"transformer.h.\1.ln_\2"),
    (r"^gpt\.decoder\.layers\.(\d+)\.linear1", r"transformer.h.\1.mlp.c_fc"),
    (r"^gpt\.decoder\.layers\.(\d+)\.linear2", r"transformer.h.\1.mlp.c_proj"),
    (r"^gpt\.decoder\.layers\.(\d+)\.self_attn\.out_proj", r"transformer.h.\1.attn.c_proj"),
    (r"^gpt\.decoder\.layers\.(\d+)\.self_attn", r"transformer.h.\1.attn"),
    (r"^lm_head\.decoder_weight", "lm_head.weight"),
]


def translate_config(fields: dict[str, Any], file: str) -> dict[str, Any]:
    by_paddlenlp = "paddlenlp_version" in fields
    from_paddle = by_paddlenlp or "paddleformers_version" in fields
    fields = {name: value for name, value in fields.items() if name not in _LAYOUT_FIELDS}
    for name in ("alibi", "use_long_sequence_strategies"):
        if fields.get(name):
            raise CheckpointError(f"{file} sets {name}, which is not supported.")
    if fields.get("rope_scaling_type") and not fields.get("rope_scaling"):
        factor = fields.pop("rope_scaling_factor", 1.0)
        fields["rope_scaling"] = {"rope_type": fields.pop("rope_scaling_type"), "factor": factor}
    # PaddleNLP writes quantization_config into every config, quantized or not.
    quantization = fields.get("quantization_config")
    if from_paddle and isinstance(quantization, dict) and not quantization.get("weight_quantize_algo"):
        del fields["quantization_config"]
    if fields.get("model_type") == "gpt":
        if fields.pop("normalize_before", True) is not True:
            raise CheckpointError(f"{file} sets normalize_before to false, which is not supported.")
        fields = {_GPT_FIELDS.get(name, name): value for name, value in fields.items()}
        # Whatever the config says, PaddleNLP ties the LM head, uses this epsilon, and approximates "gelu" with tanh.
        fields.update(model_type="gpt2", tie_word_embeddings=True, layer_norm_epsilon=1e-5)
        if fields.get("activation_function") == "gelu":
            fields["activation_function"] = "gelu_new"
    if fields.get("model_type") == "ernie4_5_moe" and "moe_gate" in fields:
        # Only Baidu's own configs have moe_gate, and their default differs from transformers' 2.
        fields.setdefault("moe_num_shared_experts", 0)
    if fields.get("model_type") == "t5" and by_paddlenlp:
        # PaddleNLP saves this field but ignores it, and always uses 128.
        fields["relative_attention_max_distance"] = 128
    return fields


def is_by_erniekit(names: Collection[str]) -> bool:
    return any(name.startswith(_ERNIEKIT_PREFIX) for name in names)


def check_fused_order(entries: dict[str, Entry], fields: dict[str, Any]) -> None:
    """ERNIEKit and PaddleFormers order the columns of ERNIE's qkv_proj differently, so the writer must be known."""
    if str(fields.get("model_type")).startswith("ernie4_5") and "paddleformers_version" not in fields:
        for name, entry in entries.items():
            if ".qkv_proj." in name and not name.startswith(_ERNIEKIT_PREFIX):
                raise CheckpointError(
                    f"{entry.name} in {entry.file} is fused in an unknown order: its name does not start with "
                    f"{_ERNIEKIT_PREFIX!r}, as ERNIEKit's do, and config.json has no paddleformers_version."
                )


def transposed_kinds(fields: dict[str, Any], by_erniekit: bool) -> tuple[Kind, ...]:
    """The kinds of weight that a Paddle checkpoint stores transposed, as [in_features, out_features].

    "head" matters only for a square LM head. Otherwise the head's shape shows whether it is transposed.
    """
    return ("linear",) if "paddleformers_version" in fields and not by_erniekit else ("linear", "head")


def translate_entries(entries: dict[str, Entry], heads: int, kv_heads: int, paddle_layout: bool) -> dict[str, Entry]:
    """Renames tensors, and splits fused QKV and gate/up weights into parts laid out like the other linear weights."""
    renamed = {}
    for name, entry in entries.items():
        # With grouped queries, ERNIEKit stores [q | k | v]. Otherwise each key-value head's parts lie together.
        groups = 1 if name.startswith(_ERNIEKIT_PREFIX) and heads != kv_heads else kv_heads
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if fused := re.search(r"\b(gate_up_fused_proj|up_gate_proj)\b", name):
            parts = dict(zip(("gate_proj", "up_proj"), _split(entry, 1, (1, 1)), strict=True))
        elif fused := re.search(r"\bqkv_proj\b", name):
            shares = (heads // groups, kv_heads // groups, kv_heads // groups)
            parts = dict(zip(("q_proj", "k_proj", "v_proj"), _split(entry, groups, shares), strict=True))
        else:
            renamed[name] = entry
            continue
        # Fused weights are [in_features, out_features] even when PaddleFormers saves the rest in Hugging Face's layout.
        for part, piece in parts.items():
            renamed[name.replace(fused[0], part)] = piece if paddle_layout else piece.transposed()
    # Hugging Face's GPT-2 keeps Q, K and V in one tensor, c_attn.
    for name in [name for name in renamed if re.match(r"transformer\.h\.\d+\.attn\.q_proj", name)]:
        names = [name.replace("q_proj", part) for part in ("q_proj", "k_proj", "v_proj")]
        if all(part in renamed for part in names):
            renamed[name.replace("q_proj", "c_attn")] = _join([renamed.pop(part) for part in names])
    return renamed


def _split(entry: Entry, groups: int, shares: Sequence[int]) -> list[Entry]:
    """Splits a fused tensor whose last axis has `groups` blocks, each holding every part in the ratio `shares`."""
    if not entry.shape or 0 in entry.shape or entry.shape[-1] % (groups * sum(shares)):
        raise CheckpointError(
            f"{entry.name} in {entry.file} has the shape {list(entry.shape)}, which its parts do not fit."
        )
    runs = np.split(np.arange(entry.shape[-1]).reshape(groups, sum(shares), -1), np.cumsum(shares)[:-1], axis=1)

    def part(columns: np.ndarray) -> Entry:
        return entry._replace(shape=(*entry.shape[:-1], len(columns)), read=lambda: entry.read().take(columns, -1))

    return [part(run.ravel()) for run in runs]


def _join(parts: Sequence[Entry]) -> Entry:
    first = parts[0]
    for part in parts:
        if (part.shape, part.dtype) != (first.shape, first.dtype) or not part.shape:
            raise CheckpointError(f"{part.name} in {part.file} differs in shape or dtype from {first.name}.")
    shape = (*first.shape[:-1], len(parts) * first.shape[-1])
    return first._replace(shape=shape, read=lambda: np.concatenate([part.read() for part in parts], axis=-1))
