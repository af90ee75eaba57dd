"""Reads the folders whose config.json has a `quantization_config`."""

from collections.abc import Callable
from typing import Any

from paddlegen.checkpoint.quantized import own
from paddlegen.checkpoint.quantized.compressed_tensors import read_compressed_tensors
from paddlegen.checkpoint.quantized.fp8 import read_fp8
from paddlegen.checkpoint.quantized.gptq import read_awq, read_gptq
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

# Takes the stored tensors, the fields of config.json, and that file's path for error messages. Returns the tensors
# that the unquantized model would have.
Reader = Callable[[dict[str, Entry], dict[str, Any], str], dict[str, Entry]]
_READERS: dict[str, Reader] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fp8,
    "paddlegen": own.read,
}


def read_quantized(entries: dict[str, Entry], fields: dict[str, Any], where: str) -> dict[str, Entry]:
    settings = fields.get("quantization_config")
    if not settings:
        return entries
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _READERS:
        raise CheckpointError(
            f"{where} has a quantization_config whose quant_method is {method!r:.60}, which is not supported. "
            f"The known methods are {', '.join(_READERS)}. Otherwise load the unquantized model with quantize=."
        )
    return _READERS[method](entries, fields, where)
