"""Records PaddleNLP in float32: `python -m tools.references.from_paddlenlp [PATTERN ...]`."""

import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import paddle
import paddlenlp
import tokenizers
from paddlenlp import transformers as nlp
from paddlenlp.utils.log import logger

from tests.support.references import Reference
from tests.support.tensor_files import as_float32, read_safetensors
from tests.support.tiny import tiny_config, tiny_weights
from tools.references import recipes, texts
from tools.references.cases import random_prompts
from tools.references.paddle_peer import PaddlePeer
from tools.references.recording import Recording, run

Arrays = dict[str, np.ndarray]

_CLASSES = {
    "llama": nlp.LlamaForCausalLM,
    "qwen2": nlp.Qwen2ForCausalLM,
    "mistral": nlp.MistralForCausalLM,
    "gpt2": nlp.GPTForCausalLM,
    "t5": nlp.T5ForConditionalGeneration,
}
_GPT_FIELDS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
}
_GPT_NAMES = {
    "transformer.wte": "gpt.embeddings.word_embeddings",
    "transformer.wpe": "gpt.embeddings.position_embeddings",
    "transformer.ln_f": "gpt.decoder.norm",
    "transformer.h.": "gpt.decoder.layers.",
    "ln_": "norm",
    "attn.c_proj": "self_attn.out_proj",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
}


def _gpt_tensors(weights: Arrays) -> Arrays:
    tensors = {}
    for name, array in weights.items():
        for theirs, ours in _GPT_NAMES.items():
            name = name.replace(theirs, ours)
        if "attn.c_attn" in name:
            for letter, part in zip("qkv", np.split(array, 3, axis=-1), strict=True):
                tensors[name.replace("attn.c_attn", f"self_attn.{letter}_proj")] = part
        else:
            tensors[name] = array
    return tensors


def _tensors(family: str, weights: Arrays) -> Arrays:
    """Hugging Face's tensors under PaddleNLP's names, and with linear weights as [in, out]."""
    if family == "gpt2":
        return _gpt_tensors(weights)
    tensors = {}
    for name, array in weights.items():
        is_table = any(word in name for word in ("embed_tokens", "shared", "relative_attention_bias"))
        prefix = "" if name == "lm_head.weight" else f"{family}."
        tensors[prefix + name.removeprefix("model.")] = array if is_table else array.T
    return tensors


def _build(config: dict[str, Any], weights: Arrays) -> Any:
    family = config["model_type"]
    foreign = ("model_type", "architectures", "torch_dtype", "transformers_version", "activation_function")
    fields = {_GPT_FIELDS.get(key, key) if family == "gpt2" else key: config[key] for key in config.keys() - foreign}
    model = _CLASSES[family](_CLASSES[family].config_class(**fields))
    parameters = model.state_dict()
    tensors = _tensors(family, weights)
    # Tied parameters are one object under several names.
    unset = {id(parameter) for parameter in parameters.values()} - {id(parameters[name]) for name in tensors}
    if unset:
        raise ValueError(f"{len(unset)} parameters of {family} would keep their random values.")
    for name, array in tensors.items():
        parameters[name].set_value(np.ascontiguousarray(as_float32(array)))
    return model


def _tiny_model(name: str, overrides: dict[str, Any]) -> Any:
    return _build(tiny_config(name, **overrides), tiny_weights(name, **overrides))


def _fused(model: Any, scratch: Path, flags: list[str]) -> Any:
    """Lets PaddleNLP fuse the projections itself, as it does when it loads them under such a config."""
    model.save_pretrained(str(scratch / "separate"))
    for flag in flags:
        setattr(model.config, flag, True)
    return type(model).from_pretrained(str(scratch / "separate"), config=model.config)


def record_saved(name: str, overrides: dict[str, Any], how: dict[str, Any], scratch: Path) -> Recording:
    """`how` holds the keywords of `save_pretrained`, and under "fuse" the config's flags to set."""
    model = _tiny_model(name, overrides)
    if "fuse" in how:
        model = _fused(model, scratch, how["fuse"])
    recording = Recording(PaddlePeer(model), tiny=name, overrides=overrides)
    recording.add_tiny_logits((9, 30))
    recording.add_cases(recipes.family("gnmt"))
    model.to(dtype=overrides.get("dtype", "float32"))
    model.save_pretrained(str(scratch / "saved"), **{key: value for key, value in how.items() if key != "fuse"})
    recording.add_saved(scratch / "saved")
    return recording


def _confirmed(model: Any, reference_name: str) -> PaddlePeer:
    """Searches are comparable only if the model under them is the one that transformers ran."""
    peer, reference = PaddlePeer(model), Reference(reference_name)
    reference.assert_logits(peer.logits(reference.prompts[0], None), 0)
    return peer


def record_tiny_decoding(_scratch: Path) -> Recording:
    recording = Recording(_confirmed(_tiny_model("llama", {}), "transformers/tiny/llama"), tiny="llama", overrides={})
    recording.add_cases(recipes.for_paddlenlp(14))
    return recording


def record_few_tokens(_scratch: Path) -> Recording:
    overrides = {"vocab_size": recipes.FEW_TOKENS}
    recording = Recording(PaddlePeer(_tiny_model("llama", overrides)), tiny="llama", overrides=overrides)
    recording.add_cases(recipes.for_few_tokens("gnmt"), random_prompts([5] * 8, recipes.FEW_TOKENS))
    return recording


def record_smollm_decoding(_scratch: Path) -> Recording:
    fetch = partial(huggingface_hub.hf_hub_download, texts.SMOLLM)
    model = _build(json.loads(Path(fetch("config.json")).read_text()), read_safetensors(fetch("model.safetensors"))[1])
    recording = Recording(_confirmed(model, "transformers/real/SmolLM2-135M-Instruct"), hub_name=texts.SMOLLM)
    tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json"))
    prompt_sets = [[tokenizer.encode(text).ids for text in batch] for batch in texts.SHORT_OPENINGS]
    kept = ["beams-plain", "beams-common-end", "beams-length-penalty-2.0", "siblings", "groups-of-two"]
    recording.add_cases({name: recipes.for_paddlenlp(10)[name] for name in kept}, prompt_sets)
    return recording


def jobs() -> dict[str, Callable[[Path], Recording]]:
    bfloat16 = {"dtype": "bfloat16"}
    both = {"fuse": ["fuse_attention_qkv", "fuse_attention_ffn"]}
    shards = {"max_shard_size": "100KB"}
    safetensors = {"safe_serialization": True}
    # PaddleNLP's Mistral ignores the window, and embeds the pad id as zeros.
    mistral = {"sliding_window": 4096, "pad_token_id": None}
    # It fixes GPT's epsilon and T5's distance, whatever the config says.
    gpt = {"layer_norm_epsilon": 1e-5}
    t5 = {"relative_attention_max_distance": 128}
    saved = {
        "llama": ("llama", {}, {}),
        "llama-tied": ("llama-tied", {}, {}),
        "llama-square-head": ("llama", {"vocab_size": 108, "hidden_size": 108}, {}),
        "llama-fused": ("llama", {}, both),
        "llama-rope-linear": ("llama", {"rope_scaling_type": "linear", "rope_scaling_factor": 3.0}, {}),
        "llama-rope-llama3": ("llama-rope-llama3", {}, {}),
        "llama-bfloat16-shards": ("llama", bfloat16, shards),
        "llama-float16-safetensors": ("llama", {"dtype": "float16"}, safetensors),
        "llama-bfloat16-safetensors-shards": ("llama-tied", bfloat16, safetensors | shards),
        "qwen2": ("qwen2", {}, {}),
        "qwen2-tied-fused": ("qwen2", {"tie_word_embeddings": True}, both | safetensors),
        "mistral": ("mistral", mistral, {}),
        "gpt": ("gpt2", gpt, {}),
        "gpt-fused": ("gpt2", gpt, {"fuse": ["fuse_attention_qkv"], **safetensors}),
        "gpt-ignored-epsilon": ("gpt2", {}, {}),
        "t5": ("t5", t5, {}),
        "t5-ignored-distance": ("t5", {}, {}),
        "flan-t5": ("flan-t5", t5, safetensors),
    }
    return {
        **{f"saved/{name}": partial(record_saved, *job) for name, job in saved.items()},
        "decoding/llama": record_tiny_decoding,
        "decoding/llama-few-tokens": record_few_tokens,
        "decoding/smollm": record_smollm_decoding,
    }


if __name__ == "__main__":
    paddle.set_device("cpu")
    logger.set_level("ERROR")
    warnings.simplefilter("ignore")
    run(paddlenlp, jobs())
