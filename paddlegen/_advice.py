"""Advice for an unsupported option, which most often comes from another library."""

from collections.abc import Iterable

from paddlegen.errors import suggestion

# Options of transformers that change the text and that paddlegen lacks, with the values at which they do nothing.
LACKING = {
    "typical_p": 1,
    "top_h": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "token_healing": False,
    "dola_layers": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "watermarking_config": None,
}
_INSTEAD = {
    "paddlegen has nothing of that kind.": tuple(LACKING),
    "Pass the prompt as the first argument, which for a model is input_ids.": ("inputs", "prompt", "prompts"),
    "Leave it out: the checkpoint's form is recognised.": ("convert_from_torch", "use_safetensors"),
    "Leave it out: a name is looked up on the Hugging Face hub, and anything else has to be a folder.": (
        "from_hf_hub",
        "from_aistudio",
    ),
    "Leave it out: the fastest way is taken by itself.": (
        "use_fast",
        "use_faster",
        "use_fp16_decoding",
        "use_flash_attention",
        "attn_implementation",
        "cache_implementation",
        "low_cpu_mem_usage",
    ),
    "Leave it out: a checkpoint's own code is never run.": ("trust_remote_code",),
    "Leave it out: LLM keeps the cache of a repeated prefix by itself.": ("past_key_values",),
    "To shard a model, pass parallel=paddlegen.init_parallel(tensor=N) to from_pretrained.": (
        "tensor_parallel_degree",
        "tensor_parallel_rank",
        "tensor_parallel_output",
        "tensor_parallel_size",
        "tp_plan",
    ),
    "Choose the device with paddle.set_device, or pass parallel= to use several.": ("device", "device_map"),
    "To stream text, call LLM.stream, or pass streamer= to a model's generate.": ("stream",),
    "To bound the memory of an LLM, pass cache_bytes.": ("max_model_len", "gpu_memory_utilization"),
    "Pass quantize='int8' or 'int4'.": ("quantization_config", "load_in_8bit", "load_in_4bit"),
}


def advice(name: str, known: Iterable[str]) -> str:
    """A sentence to append to the error about this option, or "" if there is no advice."""
    return next((f" {text}" for text, names in _INSTEAD.items() if name in names), "") or suggestion(name, known)
