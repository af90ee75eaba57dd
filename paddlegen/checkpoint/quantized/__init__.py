"""Reads the folders whose config.json has a `quantization_config`."""

from collections.abc import Callable
from typing import Any

from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

# Takes the stored tensors, the fields of config.json, and that file's path for error messages. Returns the tensors
# that the unquantized model would have.
Reader = Callable[[dict[str, Entry], dict[str, Any], str], dict[str, Entry]]
_READERS: dict[str, Reader] = {}


def read_quantized(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = fields.get("quantization_config")
    if not settings:
        return entries
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _READERS:
        raise CheckpointError(
            f"{where} has a quantization_config whose quant_method is {method!r:.60}, which is not supported. "
            f"The known methods are {', '.join(_READERS)}."
        )
    return _READERS[method](entries, fields, where)
