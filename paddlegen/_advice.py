"""Advice for an unsupported option, which most often comes from PaddleNLP or transformers."""

from collections.abc import Iterable

from paddlegen.errors import suggestion

_INSTEAD = {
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
        "low_cpu_mem_usage",
    ),
    "Leave it out: a checkpoint's own code is never run.": ("trust_remote_code",),
    "To shard a model, pass parallel=paddlegen.init_parallel(tensor=N) to from_pretrained.": (
        "tensor_parallel_degree",
        "tensor_parallel_rank",
        "tensor_parallel_output",
    ),
    "Choose the device with paddle.set_device, or pass parallel= to use several.": ("device", "device_map"),
    "Pass quantize='int8'.": ("quantization_config", "load_in_8bit"),
    "A model takes its config from the folder's config.json.": ("config",),
}


def advice(name: str, known: Iterable[str]) -> str:
    """A sentence to append to the error about this option, or "" if there is no advice."""
    return next((f" {text}" for text, names in _INSTEAD.items() if name in names), "") or suggestion(name, known)
