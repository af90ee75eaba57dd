"""Sources of weights: a checkpoint, a state dict or random values. All give Hugging Face's names and layouts."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from paddlegen.backends.dtypes import DTYPES, convert
from paddlegen.backends.parts import Quantized
from paddlegen.errors import CheckpointError

# A weight's role. "linear" and "head" (the LM head) are [out_features, in_features], which Paddle may transpose.
# A "table" is an embedding matrix, whose layout is the same in every library.
Kind = Literal["linear", "head", "table", "norm", "bias"]

# Tensors that may go unused without an error: buffers that older libraries saved, and a T5 weight that nothing reads.
_LEFTOVERS = re.compile(
    r"(\.attn\.(masked_)?bias|rotary_emb\.inv_freq|coder\.version|EncDecAttention\.relative_attention_bias\.weight)$"
)


class Entry(NamedTuple):
    """One stored tensor, read lazily. `read` may memory-map a file, so callers should drop the array after use."""

    file: str
    name: str  # the name in the file, before any renaming
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    # Gives a quantized matrix as it is stored, always as [outputs, inputs]. `read` then dequantizes it to float32, and
    # `dtype` is that of the model which was quantized.
    quantized: Callable[[], Quantized] | None = None

    @classmethod
    def of(cls, file: str, name: str, array: np.ndarray) -> "Entry":
        dtype = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
        return cls(file, name, array.shape, dtype, lambda: array)

    @classmethod
    def of_quantized(
        cls, file: str, name: str, shape: tuple[int, ...], dtype: str, quantized: Callable[[], Quantized]
    ) -> "Entry":
        return cls(file, name, shape, dtype, lambda: quantized().dequantized(), quantized)

    def transposed(self) -> "Entry":
        return self._replace(shape=self.shape[::-1], read=lambda: self.read().T)


class Source(ABC):
    @abstractmethod
    def entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        """The tensor called `name`, checked to have this shape and a floating-point dtype."""

    def has(self, name: str) -> bool:
        return True

    def tie(self, name: str, owner: str) -> str:
        """The name to load for a weight that the config ties to `owner`: `owner`, unless `name` has its own values."""
        return owner

    def check_all_used(self) -> None:  # noqa: B027
        """Raises if a stored tensor was never requested. Call it once the model is built."""


class RandomSource(Source):
    """Randomly initialized weights, for a model that is built from a config."""

    def __init__(self, seed: int, deviation: float) -> None:
        self._seed, self._deviation = seed, deviation

    def entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        def read() -> np.ndarray:
            if kind in ("norm", "bias"):
                return np.full(shape, kind == "norm", np.float32)
            generator = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
            return generator.standard_normal(shape, np.float32) * np.float32(self._deviation)

        return Entry("random weights", name, shape, "float32", read)


class StoredSource(Source):
    """A checkpoint's tensors, or a state dict's.

    `transposed` lists the kinds of weight that are stored as [in_features, out_features]. Stored names may lack
    `prefix`, the model's base_model_prefix.
    """

    def __init__(self, name: str, entries: dict[str, Entry], prefix: str = "", transposed: Iterable[Kind] = ()) -> None:
        self.name, self._entries, self._prefix, self._transposed = name, dict(entries), prefix, set(transposed)
        self._used: set[str] = set()
        self._ties: dict[str, str] = {}

    def _key(self, name: str) -> str:
        return name if name in self._entries else name.removeprefix(self._prefix)

    def has(self, name: str) -> bool:
        return self._key(name) in self._entries

    def any_entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        """A tensor of any dtype, as it is stored."""
        self._used.add(self._key(name))
        entry = self._entries[self._key(name)]
        _check_shape(entry, shape)
        return entry

    def entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        if not self.has(name):
            raise CheckpointError(f"{self.name} has no tensor {name}, which the model's config calls for.")
        self._used.add(self._key(name))
        entry = self._entries[self._key(name)]
        if entry.dtype not in (*DTYPES, "float64"):
            raise CheckpointError(
                f"{entry.name} in {entry.file} has the dtype {entry.dtype}, but no quantization_config says how to "
                "read it. Other weights must be bfloat16, float16 or float32."
            )
        stored = shape[::-1] if kind in self._transposed else shape
        if kind == "head" and entry.shape == stored[::-1] and self._transposed:
            # Whether Paddle's libraries transpose the LM head depends on their version and on tying, so go by shape.
            stored = entry.shape
        _check_shape(entry, stored)
        needs_transpose = stored != shape or (kind in self._transposed and len(set(shape)) == 1)
        if entry.dtype == "float64":
            wide = entry.read
            entry = entry._replace(dtype="float32", read=lambda: wide().astype(np.float32))
        return entry.transposed() if needs_transpose else entry

    def tie(self, name: str, owner: str) -> str:
        if name not in self._ties:
            self._ties[name] = owner
            if self.has(name) and not self.has(owner):
                self._entries[owner] = self._entries.pop(self._key(name))
            elif self.has(name) and self._same(self._entries[self._key(name)], self._entries[self._key(owner)]):
                self._used.add(self._key(name))
            elif self.has(name):
                self._ties[name] = name
        return self._ties[name]

    def _same(self, copy: Entry, owner: Entry) -> bool:
        if copy.shape != owner.shape and self._transposed:
            copy = copy.transposed()
        if (
            copy.shape != owner.shape
            or not copy.shape
            or 0 in copy.shape
            or not {copy.dtype, owner.dtype} <= set(DTYPES)
        ):
            return False
        # Compare in chunks, each mapped anew, to limit peak memory: the two tensors can be most of a small model.
        pieces = (slice(start, start + 4096) for start in range(0, copy.shape[0], 4096))
        return all(
            np.array_equal(convert(copy.read()[piece], "float32"), convert(owner.read()[piece], "float32"))
            for piece in pieces
        )

    def _is_spare(self, key: str) -> bool:
        # Old GPTQ folders give every quantized layer a bias, of zeros where the model has none.
        weight = self._entries.get(key.removesuffix("bias") + "weight") if key.endswith(".bias") else None
        entry = self._entries[key]
        if weight and weight.quantized and entry.dtype in DTYPES and entry.shape == weight.shape[:1]:
            return not entry.read().any()
        return bool(_LEFTOVERS.search(key))

    def check_all_used(self) -> None:
        unused = [entry for key, entry in self._entries.items() if key not in self._used and not self._is_spare(key)]
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise CheckpointError(
                f"{unused[0].file} holds an unexpected tensor {unused[0].name!r}{more}, "
                "for which the model's config has no place."
            )


def _check_shape(entry: Entry, shape: tuple[int, ...]) -> None:
    if entry.shape != shape:
        raise CheckpointError(
            f"{entry.name} in {entry.file} has the shape {list(entry.shape)}, "
            f"but the model's config calls for {list(shape)}."
        )
