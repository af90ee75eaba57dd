"""From a model's name to its files, and from those to its tensors under Hugging Face's names."""

import os
import re
from typing import Any

from paddlegen.checkpoint import folder, paddle_forms
from paddlegen.checkpoint.adapters.files import AdaptedFiles, with_adapter
from paddlegen.checkpoint.adapters.merging import AdaptedSource
from paddlegen.checkpoint.adapters.reading import check_trained_on, read_adapter
from paddlegen.checkpoint.quantized import read_quantized
from paddlegen.checkpoint.quantized.older import with_current_key, with_settings
from paddlegen.checkpoint.source import Entry, StoredSource
from paddlegen.hub import ModelFiles

CONFIG = "config.json"
# The keywords that say which files a name stands for.
FILE_OPTIONS = ("revision", "cache_dir", "local_files_only", "token", "subfolder", "gguf_file", "adapter")


def open_checkpoint(
    name_or_folder: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, **options: Any
) -> ModelFiles:
    return with_adapter(folder.open_folder(name_or_folder, **options), adapter, options)


def read_config(files: ModelFiles) -> dict[str, Any]:
    fields = with_current_key(paddle_forms.translate_config(files.read_json(CONFIG), str(files.path(CONFIG))))
    text = _text_part(fields)
    if text.get("quantization_config") and not fields.get("quantization_config"):
        fields["quantization_config"] = text["quantization_config"]
    if isinstance(files, AdaptedFiles) and files.vocab_size:
        text["vocab_size"] = files.vocab_size
    return fields


def _text_part(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of the text model, which a multimodal config nests."""
    return fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields


def read_source(files: ModelFiles, config: Any, prefix: str, quantizing: bool = False) -> StoredSource:
    """Stored names may lack `prefix`. `quantizing` says that the backend will quantize all float matrices."""
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if isinstance(files, AdaptedFiles):
        adapter = read_adapter(files.adapter, heads, kv_heads).renamed(lambda tensors: _renamed(tensors, config))
        if files.adapter is not files.base:
            check_trained_on(files.adapter, config)
        base_vocabulary = _text_part(read_config(files.base)).get("vocab_size") if files.vocab_size else None
        return AdaptedSource(read_source(files.base, config, prefix), adapter, base_vocabulary, quantizing)
    stored = folder.read_weights(files)
    entries = stored.entries
    if files.has(CONFIG):
        entries = read_quantized(entries, *with_settings(files, read_config(files), entries))
        paddle_forms.check_fused_order(entries, files.read_json(CONFIG))
    entries = _renamed(entries, config)
    # ERNIEKit's names show Paddle's layout, also where a file's metadata is silent.
    by_erniekit = paddle_forms.is_by_erniekit(entries)
    paddle_layout = stored.paddle_layout or by_erniekit
    if not config._has_own_qkv_proj:
        entries = paddle_forms.translate_entries(entries, heads, kv_heads, paddle_layout)
    transposed = paddle_forms.transposed_kinds(files.read_json(CONFIG), by_erniekit) if paddle_layout else ()
    return StoredSource(stored.name, entries, prefix, transposed)


def _renamed(entries: dict[str, Entry], config: Any) -> dict[str, Entry]:
    """Applies a family's other names for its tensors, and leaves out those that text generation does not use."""
    for pattern, replacement in config._renames(entries):
        if replacement is None:
            entries = {name: entry for name, entry in entries.items() if not re.search(pattern, name)}
        else:
            entries = {re.sub(pattern, replacement, name): entry for name, entry in entries.items()}
    return entries
