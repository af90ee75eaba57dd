"""Reads an adapter's files with the reader for the library that saved them."""

from typing import Any

from paddlegen._warnings import warn
from paddlegen.checkpoint import folder
from paddlegen.checkpoint.adapters import paddlenlp, peft
from paddlegen.checkpoint.adapters.adapter import Adapter, AdapterSettings, check_floats
from paddlegen.checkpoint.adapters.merging import TOKEN_TABLES
from paddlegen.checkpoint.paddle_forms import translate_config
from paddlegen.errors import CheckpointError
from paddlegen.hub import ModelFiles

_SIZES = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("n_embd", "n_layer", "n_head", "d_model", "num_layers", "num_decoder_layers", "num_heads"),
)


def read_adapter(files: ModelFiles, heads: int, kv_heads: int) -> Adapter:
    settings, stored = _read_files(files)
    if files.has(peft.CONFIG):
        return peft.read(settings, stored.name, stored.entries)
    return paddlenlp.read(settings, stored.name, stored.entries, heads, kv_heads)


def read_vocab_size(files: ModelFiles) -> int | None:
    """The vocab_size that the adapter was trained with, if it holds a whole embedding or LM head."""
    stored = _read_files(files)[1]
    for name, entry in stored.entries.items():
        path = name.split(".")
        # The layout of a Paddle LM head depends on the model, so its shape does not tell.
        is_table = set(path) & set(TOKEN_TABLES) and not (stored.paddle_layout and "lm_head" in path)
        if is_table and path[-1] == "weight" and len(entry.shape) == 2 and not path[-2].startswith("lora_"):
            return entry.shape[0]
    return None


def check_trained_on(files: ModelFiles, config: Any) -> None:
    """Compares the model's config with the one that PaddleNLP saves beside an adapter."""
    if not files.has("config.json"):
        return
    file = files.path("config.json")
    trained, fields = translate_config(files.read_json("config.json"), str(file)), config.to_dict()
    for name in _SIZES:
        if trained.get(name) and fields.get(name) and trained[name] != fields[name]:
            raise CheckpointError(
                f"The adapter is for another model: {name} is {trained[name]!r:.60} in {file}, not {fields[name]!r}."
            )
    rope = fields | (fields.get("rope_parameters") or {})
    for name, default in {"rope_theta": 10000, "rope_scaling": None}.items():
        if trained.get(name) and trained[name] != (rope.get(name) or default):
            warn(f"{file} has another {name} than the base model, whose value is used. To change it, pass config=.")


def _read_files(files: ModelFiles) -> tuple[AdapterSettings, folder.StoredWeights]:
    library: Any = peft if files.has(peft.CONFIG) else paddlenlp
    settings = library.read_settings(files.read_json(library.CONFIG), str(files.path(library.CONFIG)))
    form = next(filter(files.has, library.WEIGHTS), None)
    if form is None:
        raise _no_weights(files, library.WEIGHTS[-1])
    stored = folder.read_form(files, form)
    if not stored.entries:
        raise CheckpointError(f"{stored.name} holds no tensors.")
    for entry in stored.entries.values():
        check_floats(entry)
    return settings, stored


def _no_weights(files: ModelFiles, expected: str) -> CheckpointError:
    for name in files.names():
        if name == "adapter_model.bin":
            advice = "a PyTorch pickle. Load it once with peft and call save_pretrained, which writes safetensors"
        elif name.startswith("lora_model_state.") and name.endswith(".pdparams"):
            advice = "one rank's part. Save it again from one process, or with merge_tensor_parallel=True"
        else:
            continue
        return CheckpointError(f"{files.name} has no {expected}, and its {name} is {advice}.")
    return files.missing(f"{expected} beside its adapter's config")
