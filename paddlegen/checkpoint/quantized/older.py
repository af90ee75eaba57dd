"""Where the quantizing tools kept their settings before config.json had a `quantization_config`."""

from collections.abc import Collection
from typing import Any

from paddlegen.hub import ModelFiles

# AutoGPTQ's and AutoAWQ's own files, and the method of each unless it names another.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_KEY, _OLD_KEY = "quantization_config", "compression_config"
_OLD_FIELDS = {"w_bit": "bits", "q_group_size": "group_size"}


def with_current_key(fields: dict[str, Any]) -> dict[str, Any]:
    """A config's fields, with compressed-tensors' settings under the usual key."""
    fields = dict(fields)
    settings = fields.pop(_OLD_KEY, None)
    if not settings or fields.get(_KEY):
        return fields
    if isinstance(settings, dict):
        # The earliest form has the settings one level down, beside those for sparsity.
        nested = settings.get(_KEY)
        settings = settings | (nested if isinstance(nested, dict) else {}) | {"quant_method": "compressed-tensors"}
    return fields | {_KEY: settings}


def with_settings(files: ModelFiles, fields: dict[str, Any], tensors: Collection[str]) -> tuple[dict[str, Any], str]:
    """A config's fields, with the settings from a file of their own if need be, and the file that has the settings."""
    name = next(filter(files.has, SETTINGS_FILES), None)
    # Such a file may also be left over beside weights that are not quantized.
    if name is None or fields.get(_KEY) or not any(tensor.endswith(".qweight") for tensor in tensors):
        return fields, str(files.path("config.json"))
    stated = {_OLD_FIELDS.get(key, key): value for key, value in files.read_json(name).items() if value is not None}
    return fields | {_KEY: {"quant_method": SETTINGS_FILES[name]} | stated}, str(files.path(name))
