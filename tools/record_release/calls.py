"""Seeded calls, with tokens that every processor must give."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tests.releases import probes
from tools.record_release.models import QUANTIZED, TEXT_MODELS, VISION_FAMILIES, VOCABULARY

SAMPLING = {"do_sample": True, "seed": 7}
FILTERS = {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "no_repeat_ngram_size": 2}
BEAMS = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.7}
GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.8, "num_return_sequences": 3}
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cádiz"]}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Tells the tide.", "parameters": PORT}}
TOOLS = {"tools": [TIDE], "tool_choice": "required", "parallel_tool_calls": False}
# from_pretrained takes these through **keywords, so no signature shows them.
LOADING = {
    **dict.fromkeys(["parallel", "revision", "cache_dir", "token", "subfolder", "gguf_file", "adapter", "config"]),
    **dict.fromkeys(["local_files_only", "low_cpu_mem_usage", "use_safetensors"], True),
    **dict.fromkeys(["dtype", "torch_dtype"], "float32"),
    **{"trust_remote_code": False, "attn_implementation": "sdpa", "device_map": "auto"},
}
# With these the native backend rounds activations. Another processor's last bits then decide some roundings the other
# way, which moves a score by more than the usual bound.
ROUNDINGS = {
    **{name: {"quantize": name} for name in QUANTIZED},
    "bfloat16 products": {"compute_dtype": "bfloat16", "cache_dtype": "bfloat16"},
    **{f"{name} cache": {"cache_dtype": name} for name in ("float16", "int8")},
}
ROUNDED_SCORE_BOUND = 0.05
CALLS: dict[str, dict[str, Any]] = {
    "greedy": {"load": LOADING},
    "sampling": {"options": SAMPLING},
    "filters": {"options": SAMPLING | FILTERS},
    "penalties": {"options": SAMPLING | FILTERS | PENALTIES},
    "samples": {"options": SAMPLING | {"num_return_sequences": 3, "seed": [7, 8]}},
    "beams": {"options": BEAMS},
    "power beams": {"options": BEAMS | {"length_normalization": "power"}},
    "beam groups": {"options": GROUPS},
    "prompt lookup": {"options": {"prompt_lookup_num_tokens": 3}},
    "draft model": {"options": SAMPLING | {"assistant_model": "draft"}},
    "thoughts": {"model": "thinker", "options": {"thoughts": {"n_ahead": 5}, "seed": 7}},
    **{name: {"load": load | {"backend": "native"}, "bound": ROUNDED_SCORE_BOUND} for name, load in ROUNDINGS.items()},
    "llm generate": {"llm": "generate", "options": {"temperature": 0.9, "seed": 7, "num_return_sequences": 2}},
    "llm chat": {"llm": "chat"},
    "llm score": {"llm": "score", "continuations": ["ab", [70, 71, 72]]},
    "tool calls": {"llm": "chat", "options": SAMPLING | TOOLS | {"max_new_tokens": 120}, "parts": True},
    "reasoning": {"llm": "chat", "options": {"chat_template_kwargs": {"mark": "<think>"}}, "parts": True},
    "hf": {"hf": "generate", "options": BEAMS},
    "hf pipeline": {"hf": "pipeline", "options": {"seed": 7}},
    **{name: {"model": name, "options": SAMPLING} for name in TEXT_MODELS if name != "llama"},
    **{name: {"model": name, "llm": "chat", "picture": "picture.png", "options": SAMPLING} for name in VISION_FAMILIES},
    "smaller picture": {
        "model": "idefics3",
        "llm": "chat",
        "picture": "picture.png",
        "options": SAMPLING | {"mm_processor_kwargs": {"do_image_splitting": False}},
    },
}


def record_calls(stored: Path) -> dict[str, Any]:
    calls = {name: record_call(stored, recipe) for name, recipe in CALLS.items()}
    for name in QUANTIZED:
        calls[f"stored {name}"] = calls[name] | {"model": name, "load": {"backend": "native"}}
        dequantized = record_call(stored, {"model": f"{name}-dequantized"})
        calls[f"stored {name}, dequantized"] = dequantized | {"model": name, "load": {"backend": "paddle"}}
    return calls


@functools.cache
def nudged(folder: Path, size: float, seed: int, **options: Any) -> Any:
    """The model with noise on its norms and biases, which moves all activations as other rounding would."""
    model, random = probes.load(folder), np.random.default_rng(seed)
    vectors = {name: tensor.numpy() for name, tensor in model.state_dict().items() if tensor.ndim == 1}
    model.set_state_dict(
        {name: (x * random.normal(1, size, x.shape)).astype(np.float32) for name, x in vectors.items()}
    )
    # Noise comes before quantizing, since set_state_dict would round a quantized model's weights a second time.
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return probes.load(scratch, **options)


def record_call(stored: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    """Tries prompts until the call has no near-tie, which another processor might settle the other way."""
    call = {"model": "llama", "load": {}, "options": {}} | recipe
    folder, bound = stored / call["model"], call.get("bound", probes.SCORE_BOUND)
    options = {"hf": "hf" in call, **call["load"]}
    model = probes.load(folder, **options)
    shaken = [nudged(folder, 1e-3, seed, **options) for seed in range(8)]
    touched = [nudged(folder, 1e-6, seed, **options) for seed in range(4)]
    for attempt in range(200):
        random = np.random.default_rng(attempt)
        # Each prompt repeats itself, so that prompt lookup has something to find.
        rows = [2 * random.integers(3, VOCABULARY, length).tolist() for length in (3, 2)]
        texts = ["".join(chr(62 + token) for token in row) for row in rows]
        chats = [[{"role": "user", "content": text}] for text in texts]
        kind = call.get("llm") or call.get("hf")
        call["prompts"] = rows if kind is None else chats if kind == "chat" else texts
        tokens, scores = probes.generate(model, call, stored)
        made = tokens.get("sequences") or tokens.get("token_ids") or tokens["text"]
        if (
            (kind == "score" or all(len(set(row)) > 3 for row in made))
            and all(probes.generate(other, call, stored)[0] == tokens for other in shaken)
            and all(np.allclose(probes.generate(x, call, stored)[1], scores, rtol=0, atol=bound / 4) for x in touched)
        ):
            return call | {"tokens": tokens, "scores": [round(score, 6) for score in scores]}
    raise SystemExit(f"No prompt makes a sound test of {recipe}.")
