"""From a model's name to its files, and from those to its tensors under Hugging Face's names."""

import os
from typing import Any

from paddlegen.checkpoint import folder
from paddlegen.checkpoint.paddle_forms import translate_config, translate_entries, transposed_kinds
from paddlegen.checkpoint.quantized import read_quantized
from paddlegen.checkpoint.source import StoredSource
from paddlegen.hub import ModelFiles

CONFIG = "config.json"
# The keywords that say which files a name stands for.
FILE_OPTIONS = ("revision", "cache_dir", "local_files_only", "token", "subfolder", "gguf_file", "adapter")


def open_checkpoint(
    name_or_folder: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, **options: Any
) -> ModelFiles:
    return folder.open_folder(name_or_folder, **options)


def read_config(files: ModelFiles) -> dict[str, Any]:
    return translate_config(files.read_json(CONFIG), str(files.path(CONFIG)))


def read_source(files: ModelFiles, config: Any, prefix: str) -> StoredSource:
    """Stored names may lack `prefix`."""
    stored = folder.read_weights(files)
    entries = stored.entries
    if files.has(CONFIG):
        entries = read_quantized(entries, read_config(files), str(files.path(CONFIG)))
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    entries = translate_entries(entries, heads, kv_heads, stored.paddle_layout)
    transposed = transposed_kinds(files.read_json(CONFIG)) if stored.paddle_layout else ()
    return StoredSource(stored.name, entries, prefix, transposed)
