"""Integer weights in groups, with a scale and an offset: the one form that every quantized file is read into."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WORD = 32  # this many inputs of a row take `bits` words
BITS = (4, 5, 6, 8)
_FOUR_WORDS = np.dtype("V16")  # NumPy is slow along a short last axis, so four words move as one element


@dataclass(frozen=True, eq=False)
class GroupedWeight:
    """A matrix [outputs, inputs] whose row is `integer * scale + offset`, at `depth` places.

    Each `span` places share a number of `scales` and of `offsets`. With `scale_factors`, each `group` places within a
    span multiply those two by small integers of their own, as in GGUF's K-quants. Otherwise `group` equals `span`.
    docs/quantization.md has the order of the bits in `words`.
    """

    inputs: int
    group: int  # 16, or a multiple of 32
    span: int  # a multiple of `group`
    words: np.ndarray  # uint32 [outputs, depth / 32, bits]
    scales: np.ndarray  # float16 or float32 [outputs, spans]
    offsets: np.ndarray | None = None  # like `scales`. None is symmetric: the integer 2 ** (bits - 1) means zero
    scale_factors: np.ndarray | None = None  # int8 [outputs, groups]
    offset_factors: np.ndarray | None = None  # the same; present if both `offsets` and `scale_factors` are
    order: np.ndarray | None = None  # int32 [depth]: the input at each place, or -1. None: the inputs in turn
    input_scales: np.ndarray | None = None  # float32 [inputs], by which each row is multiplied last

    ROW_FIELDS = ("words", "scales", "offsets", "scale_factors", "offset_factors")

    @classmethod
    def of(
        cls, integers: np.ndarray, bits: int, groups: int | np.ndarray, scales: np.ndarray, offsets: np.ndarray | None
    ) -> "GroupedWeight":
        """From uint8 `integers` [outputs, inputs] below `2 ** bits`, and `scales` and `offsets` [outputs, groups].

        `groups` is the size of a group, or each input's group. No number is rounded.
        """
        inputs, order, stored_bits = integers.shape[1], None, next(each for each in BITS if each >= bits)
        members = np.arange(inputs) // groups if np.ndim(groups) == 0 else np.asarray(groups, np.int64)
        scales = scales.astype(np.float32)
        offsets = scales * -(2 ** (bits - 1)) if offsets is None else offsets.astype(np.float32)
        group = _even_group(members)
        if group is None:
            group, order = _gathered(members)
            integers, owners = integers.take(order, axis=1), members[order[::group]]
            scales, offsets = scales[:, owners], offsets[:, owners]
        count = -(-_depth(integers.shape[1]) // group)
        scales, offsets = (_resized(each, count) for each in (scales, offsets))
        numbers = [scales] if np.array_equal(offsets, scales * -(2 ** (stored_bits - 1))) else [scales, offsets]
        with np.errstate(over="ignore"):
            if all(np.array_equal(each.astype(np.float16), each) for each in numbers):
                numbers = [each.astype(np.float16) for each in numbers]
        kept = numbers[1] if len(numbers) > 1 else None
        return cls(inputs, group, group, pack(integers, stored_bits), numbers[0], kept, order=order)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.inputs

    def __len__(self) -> int:
        return len(self.words)

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    @property
    def depth(self) -> int:
        return self.words.shape[1] * WORD

    def row_arrays(self) -> dict[str, np.ndarray]:
        """The arrays that have a row for each output."""
        return {name: array for name in self.ROW_FIELDS if (array := getattr(self, name)) is not None}

    def fits(self, other: "GroupedWeight") -> bool:
        """Whether the two have one layout, so that their rows can lie in one matrix."""

        def layout(weight: GroupedWeight) -> tuple[object, ...]:
            arrays = [(name, array.dtype, array.shape[1:]) for name, array in weight.row_arrays().items()]
            return weight.inputs, weight.group, weight.span, arrays

        return layout(self) == layout(other) and self._reads_like(other)

    def dequantized(self) -> np.ndarray:
        """The matrix in float32."""
        scales, offsets = (each.repeat(self.group, axis=1)[:, : self.depth] for each in self._of_each_group())
        values = np.multiply(unpack(self.words), scales, out=np.empty(scales.shape, np.float32))
        values += offsets
        values = values[:, : self.inputs] if self.order is None else values.take(self._places(), axis=1)
        return values if self.input_scales is None else values * self.input_scales

    def rows(self, rows: slice | np.ndarray) -> "GroupedWeight":
        return dataclasses.replace(self, **{name: array[rows] for name, array in self.row_arrays().items()})  # type: ignore[arg-type]

    def columns(self, columns: range) -> "GroupedWeight":
        """Some of the inputs, with the very same weights: a group that is cut keeps its scale on both sides."""
        start, stop = columns.start, columns.stop
        if len(columns) == self.inputs:
            return self
        input_scales = None if self.input_scales is None else self.input_scales[start:stop]
        if self.order is not None or start % WORD:
            places = self._places()[start:stop]
            integers = unpack(self.words).take(places, axis=1)
            taken = self.of(integers, self.bits, places // self.group, *self._of_each_group())
            return dataclasses.replace(taken, input_scales=input_scales)
        end = start + _depth(len(columns))
        group, span = math.gcd(self.group, start), math.gcd(self.span, start)
        sizes = dict.fromkeys(("scales", "offsets"), (self.span, span))
        arrays = {}
        for name, array in self.row_arrays().items():
            old, new = (WORD, WORD) if name == "words" else sizes.get(name, (self.group, group))
            arrays[name] = array[:, np.arange(start, end, new) // old]
        return GroupedWeight(len(columns), group, span, **arrays, input_scales=input_scales)

    def _of_each_group(self) -> tuple[np.ndarray, np.ndarray]:
        """Each group's scale and offset, in float32."""
        spans = np.arange(0, self.depth, self.group) // self.span

        def widened(numbers: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
            return numbers.astype(np.float32)[:, spans] * (1 if factors is None else factors)

        scales = widened(self.scales, self.scale_factors)
        if self.offsets is None:
            return scales, scales * -(2 ** (self.bits - 1))
        return scales, widened(self.offsets, self.offset_factors)

    def _places(self) -> np.ndarray:
        """The place of each input."""
        return np.arange(self.inputs) if self.order is None else np.argsort(self.order)[-self.inputs :]

    def _reads_like(self, other: "GroupedWeight") -> bool:
        pairs = (self.order, other.order), (self.input_scales, other.input_scales)
        return all(np.array_equal(own, theirs) for own, theirs in pairs)  # type: ignore[arg-type]


def in_one_layout(weights: Sequence[GroupedWeight]) -> list[GroupedWeight] | None:
    """The same weights in the widest of their layouts, or None if they order or scale their inputs differently."""
    first = weights[0]
    if all(first.fits(each) for each in weights):
        return list(weights)
    if not all(first._reads_like(each) for each in weights):
        return None
    bits, group = max(each.bits for each in weights), math.gcd(*(each.group for each in weights))

    def widened(weight: GroupedWeight) -> GroupedWeight:
        owners = np.arange(0, weight.depth, group) // weight.group
        scales, offsets = (each[:, owners] for each in weight._of_each_group())
        words = pack(unpack(weight.words), bits)
        return GroupedWeight(
            first.inputs, group, group, words, scales, offsets, order=first.order, input_scales=first.input_scales
        )

    return [widened(each) for each in weights]


def pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """uint8 [outputs, inputs] as words. The inputs are padded to a multiple of 32."""
    padded = _resized(integers, _depth(integers.shape[1]))
    # Four integers to a word, so that each operation below handles four at once.
    quads = np.ascontiguousarray(padded).view(np.uint32).reshape(len(padded), padded.shape[1] // WORD, 8)
    if bits == 8:
        return quads
    low, high = _four_words(quads, 0), _four_words(quads, 4)
    low &= 0x0F0F0F0F
    high &= 0x0F0F0F0F
    high <<= 4
    low |= high
    if bits == 4:
        return low
    words = np.empty((*quads.shape[:2], bits), np.uint32)
    words[..., :4].view(_FOUR_WORDS)[...] = low.view(_FOUR_WORDS)
    for bit in range(4, bits):
        plane = (quads >> bit & 0x01010101) << np.arange(8, dtype=np.uint32)
        words[..., bit] = np.bitwise_or.reduce(plane, axis=2)
    return words


def unpack(words: np.ndarray) -> np.ndarray:
    """The inverse of `pack`: uint8 [outputs, depth]."""
    quads = words
    if words.shape[2] < 8:
        low = _four_words(np.ascontiguousarray(words), 0)
        quads = np.empty((*words.shape[:2], 8), np.uint32)
        quads.view(_FOUR_WORDS)[..., :1] = low.view(_FOUR_WORDS)
        low >>= 4
        quads.view(_FOUR_WORDS)[..., 1:] = low.view(_FOUR_WORDS)
        quads &= 0x0F0F0F0F
        for bit in range(4, words.shape[2]):
            quads |= (words[..., bit, None] >> np.arange(8, dtype=np.uint32) & 0x01010101) << bit
    return np.ascontiguousarray(quads).view(np.uint8).reshape(len(words), words.shape[1] * WORD)


def _four_words(words: np.ndarray, start: int) -> np.ndarray:
    """A contiguous copy of `words[..., start : start + 4]`."""
    return words[..., start : start + 4].view(_FOUR_WORDS).copy().view(np.uint32)


def _depth(inputs: int) -> int:
    return inputs + -inputs % WORD


def _resized(array: np.ndarray, width: int) -> np.ndarray:
    return array[:, :width] if array.shape[1] >= width else np.pad(array, ((0, 0), (0, width - array.shape[1])))


def _even_group(members: np.ndarray) -> int | None:
    """The size of the groups, if they follow each other and the kernels can take that size."""
    size = int(np.count_nonzero(members == 0))
    if size == len(members):
        return _depth(size)
    in_turn = size > 0 and np.array_equal(members, np.arange(len(members)) // size)
    return size if in_turn and (size == 16 or size % WORD == 0) else None


def _gathered(members: np.ndarray) -> tuple[int, np.ndarray]:
    """A size of group and an `order`, which bring each group's inputs together and pad them to that size."""
    inputs = np.argsort(members, kind="stable")
    counts = np.unique(members, return_counts=True)[1]
    common = math.gcd(*counts.tolist())
    size = common if common % WORD == 0 else 16
    padded = counts + -counts % size
    order = np.full(_depth(int(padded.sum())), -1, np.int32)
    order[np.arange(len(inputs)) + (np.cumsum(padded - counts) - (padded - counts)).repeat(counts)] = inputs
    return size, order
