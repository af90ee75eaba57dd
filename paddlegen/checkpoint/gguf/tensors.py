"""A GGUF file's tensors as entries, and the cutting of those that hold several matrices."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.dtypes import DTYPES
from paddlegen.checkpoint.gguf.blocks import BLOCK_TYPES, repack
from paddlegen.checkpoint.gguf.header import GGUFTensor, package
from paddlegen.checkpoint.source import Entry
from paddlegen.errors import CheckpointError

# Divisors of the rope's frequencies: for every length, for a short text, and for a long one.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def cut(tensor: GGUFTensor, shares: Mapping[str, int]) -> Iterator[GGUFTensor]:
    """Runs of the first axis with these names, in this ratio. A block of weights never spans two rows."""
    start, total = tensor.start, sum(shares.values())
    if (
        min(shares.values()) < 1
        or tensor.shape[0] % total
        or (len(tensor.shape) == 1 and tensor.type.name in BLOCK_TYPES)
    ):
        raise misfit(tensor, "its heads" if "attn" in tensor.name else "its parts")
    for name, count in shares.items():
        rows, size = (whole * count // total for whole in (tensor.shape[0], tensor.size))
        yield tensor._replace(name=name, shape=(rows, *tensor.shape[1:]), start=start, size=size)
        start += size


def misfit(tensor: GGUFTensor, what: str) -> CheckpointError:
    return CheckpointError(f"{tensor.name} in {tensor.path} has {tensor.shape[0]} rows, which {what} do not fit.")


def entry_of(tensor: GGUFTensor, rows: np.ndarray | None = None) -> Entry:
    """The tensor as an entry. `rows` reorders its rows."""
    kind, shape, known = tensor.type.name, tensor.shape, (str(tensor.path), tensor.name, tensor.shape)

    def ordered(array: np.ndarray) -> np.ndarray:
        return array if rows is None else array[rows]

    if kind in _FLOATS:
        return Entry(*known, _FLOATS[kind], lambda: ordered(tensor.data().view(DTYPES[_FLOATS[kind]])))
    if kind in BLOCK_TYPES and len(shape) == 2:
        return Entry.of_quantized(*known, "float16", lambda: repack(ordered(tensor.data()), kind, shape[1]))
    gguf = package()
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        raise CheckpointError(f"{tensor.name} in {tensor.path} has the type {kind}, which is not supported.") from None
    return Entry(*known, "float32", lambda: ordered(gguf.dequantize(tensor.data(), tensor.type)))


def warn_of_dequantizing(tensors: Iterable[GGUFTensor], where: str) -> None:
    if not (slow := [tensor for tensor in tensors if tensor.type.name not in (*_FLOATS, *BLOCK_TYPES)]):
        return
    stored, grown = sum(each.size for each in slow), sum(4 * math.prod(each.shape) for each in slow)
    warn(
        f"{where} has tensors of types that no kernel takes ({', '.join(sorted({each.type.name for each in slow}))})"
        f", so they are dequantized to float32. They then need {grown / 1e6:,.1f} MB in place of {stored / 1e6:,.1f} "
        f'MB, and decoding is slower. dtype="float16" halves that, and {", ".join(BLOCK_TYPES)} run as they are.'
    )
