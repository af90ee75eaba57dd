"""A base model's tensors with an adapter merged in, each one when it is read."""

import re

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.dtypes import convert
from paddlegen.checkpoint.adapters.adapter import Adapter, floats
from paddlegen.checkpoint.adapters.parts import unfused, unstacked
from paddlegen.checkpoint.source import Entry, Kind, StoredSource
from paddlegen.errors import CheckpointError

# The modules that have a row for each token.
TOKEN_TABLES = ("embed_tokens", "word_embeddings", "wte", "shared", "lm_head")
_IN_MIXTURE = re.compile(r"\.(experts\.\d+|gate|router)\.")


class AdaptedSource(StoredSource):
    """Merges where a tensor is asked for, since only the family knows its layout and what is tied to it.

    `base_vocabulary` is the base model's vocab_size, if the adapter brings its own. `quantizing` says that the backend
    will quantize all float matrices.
    """

    def __init__(self, base: StoredSource, adapter: Adapter, base_vocabulary: int | None, quantizing: bool) -> None:
        super().__init__(base.name, unstacked(base._entries, adapter.deltas), base._prefix, base._transposed)
        self._adapter, self._base_vocabulary, self._warns = adapter, base_vocabulary, not quantizing
        axis = int("linear" in self._transposed)
        outputs = {self._short(name): x.shape[axis] for name, x in self._entries.items() if len(x.shape) == 2}
        self._deltas, self._magnitudes, self._overwrites, self._copies = (
            dict(unfused({self._short(name): entry for name, entry in tensors.items()}, outputs))
            for tensors in (adapter.deltas, adapter.magnitudes, adapter.overwrites, adapter.copies)
        )
        self._placed: set[str] = set()

    def _short(self, name: str) -> str:
        return name.removeprefix(self._prefix)

    def _replacement(self, name: str) -> Entry | None:
        return self._copies.get(self._short(name)) or self._overwrites.get(self._short(self._ties.get(name, name)))

    def tie(self, name: str, owner: str) -> str:
        """An adapter that changes only one of two tied weights unties them, as in peft's forward pass."""
        if super().tie(name, owner) == name:
            return name
        keys = self._short(name), self._short(owner)
        self._placed.update(keys)
        if overwrite := self._overwrites.pop(keys[0], None):
            self._overwrites.setdefault(keys[1], overwrite)
        first, second = self._replacement(name), self._replacement(owner)
        alike = first is second or (first and second and self._same(first, second))
        return owner if alike and self._deltas.keys().isdisjoint(keys) else name

    def entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        key, owner = self._short(name), self._ties.get(name, name)
        self._placed.add(key)
        base_shape = self._base_shape(name, shape)
        entry = base = super().entry(owner, base_shape, kind if owner == name else "table")
        replacement, delta = self._replacement(name), self._deltas.get(key)
        if replacement:
            entry = self._checked(replacement, name, shape, kind)
        elif base_shape != shape:
            entry = self._resized(base, shape, kind)
        if delta:
            # An embedding, and GPT-2's linear weights, are stored as [inputs, outputs].
            flipped = kind == "table"
            entry = self._merged(name, entry.transposed() if flipped else entry, delta, self._magnitudes.get(key))
            entry = entry.transposed() if flipped else entry
        elif not replacement and self._is_promised(name):
            raise self._misfit(f"it has nothing for {name}, though its config selects that module")
        if entry is base:
            return base
        if base.quantized and self._warns:
            self._warns = False
            warn(
                f"{self.name} is quantized, but the matrices that {self._adapter.file} changes are held as floats, "
                'which takes several times their memory and decodes more slowly. Pass quantize="int4" or "int8" to '
                "quantize them again."
            )
        # Values are rounded to the base's dtype only later, and not at all under dtype="float32".
        return base._replace(shape=shape, read=entry.read, quantized=None)

    def _is_promised(self, name: str) -> bool:
        # In transformers 5, experts and routers are no linear modules, so target_modules does not select them.
        is_module = name.endswith(".weight") and not _IN_MIXTURE.search(name)
        return is_module and self._adapter.targets(name.removesuffix(".weight"))

    def _base_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._base_vocabulary and name == "final_logits_bias":
            return 1, self._base_vocabulary
        if self._base_vocabulary and name.rpartition(".")[0].rpartition(".")[2] in TOKEN_TABLES:
            return self._base_vocabulary, *shape[1:]
        return shape

    def _checked(self, replacement: Entry, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        try:
            return StoredSource(self.name, {name: replacement}, "", self._adapter.transposed).entry(name, shape, kind)
        except CheckpointError:
            raise self._misshapen(replacement, name, shape) from None

    def _resized(self, base: Entry, shape: tuple[int, ...], kind: Kind) -> Entry:
        """As transformers resizes a vocabulary, except that it would draw a matrix's new rows at random."""
        added = [(0, max(new - old, 0)) for new, old in zip(shape, base.shape, strict=True)]
        if kind != "bias" and shape > base.shape:
            raise self._misfit(f"it grows the vocabulary to {shape[0]} tokens, but has no new rows for {base.name}")
        return base._replace(shape=shape, read=lambda: np.pad(base.read()[tuple(map(slice, shape))], added))

    def _merged(self, name: str, entry: Entry, delta: Entry, magnitude: Entry | None) -> Entry:
        if delta.shape != entry.shape:
            raise self._misshapen(delta, name, entry.shape)
        if magnitude and magnitude.shape != entry.shape[:1]:
            raise self._misshapen(magnitude, name, entry.shape[:1])

        def read() -> np.ndarray:
            merged = delta.read()  # a new array each time
            merged += convert(entry.read(), "float32")
            if magnitude:
                merged *= (floats(magnitude) / np.linalg.norm(merged, axis=1))[:, None]
            return merged

        return entry._replace(read=read)

    def check_all_used(self) -> None:
        super().check_all_used()
        for key, entry in (self._overwrites | self._copies | self._deltas).items():
            if key not in self._placed:
                raise self._misfit(f"its {entry.name!r} is for {key!r}, which the model does not have")

    def _misshapen(self, entry: Entry, name: str, shape: tuple[int, ...]) -> CheckpointError:
        return self._misfit(f"its {entry.name} gives the shape {list(entry.shape)}, but {name} needs {list(shape)}")

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._adapter.file} does not fit {self.name}: {cause}. Is it for another model?")
