"""Loads this rank's shard of each layer's weights, and records how to read it back for `state_dict`."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends import int4
from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec
from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert, dtype_name
from paddlegen.backends.operations import Attention, FusedLinear, LinearAttention, Norm
from paddlegen.backends.parts import Weight, as_floats
from paddlegen.backends.recurrent import StateShape, StateSpec
from paddlegen.checkpoint.source import Entry, Kind, Source
from paddlegen.checkpoint.stacked import Stacked
from paddlegen.errors import OptionError
from paddlegen.parallel.mesh import SINGLE, Mesh
from paddlegen.parallel.sharding import GatheredLinear


class Part(NamedTuple):
    """A stored weight with `outputs` rows, of which this rank loads the ranges in `runs`."""

    name: str
    outputs: int
    runs: Sequence[range]


class _Unbuilt:
    """Stands for the backend in a dry run, and for all that it would make."""

    def linear(self, *arguments: Any, **keywords: Any) -> "_Unbuilt":
        return self

    embedding = matrix = norm = route = experts = for_own_caches = linear_attention = linear


class _Unread(_Unbuilt):
    """A dry run's matrix, whose parts are read when they are asked for. `last` keeps those of one matrix."""

    def __init__(self, read: Callable[[], Sequence[Weight]], quantized: Sequence[bool], last: dict[Any, Any]) -> None:
        self._read, self.is_quantized, self._last = read, quantized.__getitem__, last

    def held_part(self, index: int) -> Weight:
        if self not in self._last:
            self._last.clear()
            self._last[self] = self._read()
        return self._last[self][index]

    def part(self, index: int) -> np.ndarray:
        return as_floats(self.held_part(index))


class Weights:
    """The tensors of a checkpoint whose names share a prefix. `weights / "mlp"` extends the prefix.

    Without a backend nothing is read: such a dry run checks all names and shapes before any memory is spent. What it
    holds is read on demand, which is how a sharded model is saved.
    """

    def __init__(
        self, source: Source, backend: Backend | None = None, dtype: str | None = None, mesh: Mesh = SINGLE
    ) -> None:
        self._source, self.backend, self._dtype, self._prefix = source, backend, dtype, ""
        self.maker: Any = backend or _Unbuilt()  # of operations
        self.mesh = mesh
        self.head_share = 0.0  # the size of the LM head divided by that of all blocks
        self.gathers = False  # whether ranks split no sum; see GatheredLinear
        self._int4 = False
        self._rounder: Backend | None = None  # to quantize whole matrices with, where it will not get them whole
        self._last: dict[Any, Any] = {}
        self._bits = int4.USUAL_BITS
        self.held: dict[str, Entry] = {}  # this rank's slices, by name
        self.whole: dict[str, Entry] = {}  # the source's tensors, unsharded
        self.matrices: dict[tuple[str, ...], Matrix] = {}
        self._transposed: set[str] = set()  # the matrices that the family stores as [inputs, outputs]
        self._members: dict[str, Entry] = {}  # of the source's stacked tensors
        self._saved_stacks: list[Stacked] = []
        self.caches: dict[CacheSpec, CacheShape] = {}
        self.states: dict[StateSpec, StateShape] = {}
        self.cross_attentions: list[Any] = []

    def __truediv__(self, name: str | int) -> "Weights":
        below = copy.copy(self)
        below._prefix = f"{self._prefix}{name}."
        return below

    def _for_mlp(self) -> "Weights":
        own = copy.copy(self)
        own._bits = int4.MLP_BITS
        return own

    def _with_own_caches(self) -> "Weights":
        """For layers whose cache is not the engine's."""
        own = copy.copy(self)
        own.caches = {}
        return own

    def has(self, name: str) -> bool:
        return self._source.has(self._prefix + name)

    def optional(self, name: str, shape: tuple[int, ...], kind: Kind) -> np.ndarray | None:
        """`array`, for a tensor that a checkpoint may lack."""
        return self.array(name, shape, kind) if self.has(name) else None

    def tie(self, name: str, owner: str, tied: bool | None = True) -> str:
        """The layer to load for `name`: `owner` if the two are tied, unless the checkpoint holds another weight.

        None, from a config that is silent, means whatever the checkpoint holds.
        """
        weight = f"{self._prefix}{name}.weight"
        if tied is False or (tied is None and self._source.has(weight)):
            return name
        return name if self._source.tie(weight, f"{self._prefix}{owner}.weight") == weight else owner

    def unstack(
        self, name: str, layers: Mapping[str, int], inputs: int, *, stack: int | None = None, saved: bool = False
    ) -> None:
        """Lets the weights of these layers, each with so many outputs, come from the one tensor `name`.

        That is [stack, outputs, inputs] or, without `stack`, [outputs, inputs]. With `saved`, they are saved as it.
        """
        members, rows = (
            {f"{self._prefix}{layer}.weight": count for layer, count in layers.items()},
            sum(layers.values()),
        )
        shape = (rows, inputs) if stack is None else (stack, rows // stack, inputs)
        stacked = Stacked(self._prefix + name, shape, members)
        if saved:
            self._saved_stacks.append(stacked)
        if not self._source.has(next(iter(members))) and (saved or self._source.has(stacked.name)):
            self._members.update(stacked.split(self._source.entry(stacked.name, shape, "linear")))

    def norm(
        self, name: str, width: int, epsilon: float, *, centered: bool = False, bias: bool = False, offset: float = 0.0
    ) -> Norm:
        """An RMS norm, or with `centered` a layer norm. `offset` is added to the stored weights."""
        weight = self.array(f"{name}.weight", (width,), "norm") + np.float32(offset)
        return self.make_norm(weight, self.array(f"{name}.bias", (width,), "bias") if bias else None, centered, epsilon)

    def make_norm(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> Norm:
        return self.maker.norm(weight, bias, centered, epsilon)

    def array(self, name: str, shape: tuple[int, ...], kind: Kind, *, exact: bool = False) -> np.ndarray:
        """A small tensor, whole, in float32. An `exact` one is not rounded to the dtype that the user asked for."""
        entry = self._entry(self._prefix + name, shape, kind)
        dtype = entry.dtype if exact else self._dtype or entry.dtype
        if self.backend is None:
            self._hold(name, shape, dtype, entry.read)
            return np.zeros(shape, np.float32)
        values = np.array(_narrowed(entry.read(), dtype))
        self._hold(name, shape, dtype, lambda: values)
        return convert(values, "float32")

    def held_dtype(self, name: str) -> str:
        return self.held[self._prefix + name].dtype

    def matrix(
        self,
        parts: Sequence[Part],
        inputs: int,
        *,
        columns: range | None = None,
        gated: bool = False,
        kind: Kind = "linear",
        transposed: bool = False,
        exact: bool = False,
    ) -> Matrix:
        """The parts' weights as one matrix. Asking twice gives the same one, which is how a head is tied.

        `transposed` is for a family that stores [inputs, outputs]. An `exact` matrix is never quantized or rounded.
        """
        names = tuple(f"{self._prefix}{part.name}.weight" for part in parts)
        if names in self.matrices:
            return self.matrices[names]
        columns = range(inputs) if columns is None else columns
        if not columns or not all(run for part in parts for run in part.runs):
            raise OptionError(f"{names[0]} is too small to be shared among {self.mesh.tensor.size} ranks.")
        if transposed:
            entries = [
                self._entry(n, (inputs, p.outputs), "table").transposed() for n, p in zip(names, parts, strict=True)
            ]
        else:
            entries = [self._entry(n, (p.outputs, inputs), kind) for n, p in zip(names, parts, strict=True)]
        dtypes = [entry.dtype if exact else self._dtype or entry.dtype for entry in entries]
        bits = self._bits if kind == "linear" else int4.TABLE_BITS
        read_wholes = functools.partial(self._wholes, entries, dtypes, None if exact else bits, gated)
        matrix: Any
        if self.backend is None:
            rounds = self._int4 or bool(self._rounder and self._rounder.quantize)
            matrix = _Unread(
                read_wholes, [not exact and (rounds or bool(each.quantized)) for each in entries], self._last
            )
        else:
            wholes = read_wholes()
            for index, (whole, entry) in enumerate(zip(wholes, entries, strict=True)):
                # Rounding dequantized weights to the checkpoint's dtype is of use only where it saves memory.
                if not _is_in(whole, entry.dtype) and not self.backend.keeps_weight_dtypes:
                    dtypes[index] = self._dtype or self.backend.dtype
            pieces = [_shard(whole, part.runs, columns) for whole, part in zip(wholes, parts, strict=True)]
            matrix = self.backend.matrix(list(map(_narrowed, pieces, dtypes)), gated, exact)
        for index, (dtype, part) in enumerate(zip(dtypes, parts, strict=True)):
            shape = (sum(map(len, part.runs)), len(columns))
            read = functools.partial(_read_back, matrix, index, transposed)
            quantized = functools.partial(matrix.held_part, index) if matrix.is_quantized(index) else None
            self._hold(f"{part.name}.weight", shape[::-1] if transposed else shape, dtype, read, quantized)
        self.matrices[names] = matrix
        self._transposed.update(names if transposed else ())
        return matrix

    def _wholes(
        self, entries: Sequence[Entry], dtypes: Sequence[str], bits: int | None, gated: bool
    ) -> Sequence[Weight]:
        """A matrix's parts, rounded whole so that shards hold one process's numbers. Without `bits`, in floats."""
        if bits is None:
            return [entry.read() for entry in entries]
        wholes: Sequence[Weight] = [(entry.quantized or entry.read)() for entry in entries]
        if self._int4:
            return int4.quantize(wholes, bits)
        if self._rounder is not None and self._rounder.quantize:
            return self._rounder.quantized(list(map(_narrowed, wholes, dtypes)), gated)
        return wholes

    def bias(self, parts: Sequence[Part]) -> np.ndarray:
        return np.concatenate([_rows(self.array(f"{p.name}.bias", (p.outputs,), "bias"), p.runs) for p in parts])

    def column_parallel(
        self,
        parts: Sequence[Part],
        inputs: int,
        *,
        bias: bool,
        norm: Norm | None = None,
        activation: str = "identity",
        gated: bool = False,
        transposed: bool = False,
    ) -> FusedLinear:
        """Column-parallel linear: this rank computes a slice of the outputs."""
        matrix = self.matrix(parts, inputs, gated=gated, transposed=transposed)
        return matrix.linear(self.bias(parts) if bias else None, norm, activation)

    def _whole_linear(self, name: str, outputs: int, inputs: int, **options: Any) -> FusedLinear:
        """A linear layer that every rank computes in full, since it is too small to repay an exchange."""
        return self.column_parallel([Part(name, outputs, [range(outputs)])], inputs, **options)

    def row_parallel(
        self, name: str, outputs: int, inputs: Sequence[int], *, bias: bool, transposed: bool = False
    ) -> FusedLinear | GatheredLinear:
        """Row-parallel linear, of whose inputs rank i has `inputs[i]`. Only rank 0 has the bias, so it counts once."""
        axis, start = self.mesh.tensor, sum(inputs[: self.mesh.tensor.rank])
        if self.gathers:
            parts = [Part(name, outputs, [axis.share(outputs)])]
            linear = self.column_parallel(parts, sum(inputs), bias=bias, transposed=transposed)
            return GatheredLinear(linear, axis, inputs, axis.shares(outputs))
        parts, columns = [Part(name, outputs, [range(outputs)])], range(start, start + inputs[axis.rank])
        offset = self.bias(parts) if bias else None
        matrix = self.matrix(parts, sum(inputs), columns=columns, transposed=transposed)
        return matrix.linear(offset if axis.rank == 0 else None)

    def attention(self, cache: CacheSpec, spec: AttentionSpec, maker: Backend | None = None) -> Attention:
        """An attention operation, registered as the next layer of `cache`."""
        # An encoder never reads a layer's keys again, so all its layers reuse one layer of cache.
        layer = self.caches[cache].layers if cache in self.caches and cache.role != "encoder" else 0
        self.caches[cache] = CacheShape(layer + 1, spec.kv_heads, spec.head_dim, cache.latent)
        return Attention(maker or self.maker, cache, layer, spec)

    def linear_attention(self, cache: StateSpec, spec: StateSpec, *weights: np.ndarray) -> LinearAttention:
        """A linear-attention operation, registered as the next layer of `cache`."""
        layer = self.states[cache].layers if cache in self.states else 0
        self.states[cache] = StateShape(layer + 1, spec)
        return self.maker.for_own_caches("Linear attention").linear_attention(cache, layer, spec, *weights)

    def _entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        self.whole[name] = self._members.get(name) or self._source.entry(name, shape, kind)
        return self.whole[name]

    def _hold(
        self, name: str, shape: tuple[int, ...], dtype: str, read: Callable[[], np.ndarray], quantized: Any = None
    ) -> None:
        name = self._prefix + name
        self.held[name] = Entry("the model", name, shape, dtype, lambda: convert(read(), dtype), quantized)


def _rows(array: np.ndarray, runs: Sequence[range]) -> np.ndarray:
    pieces = [array[run.start : run.stop] for run in runs]
    if len(pieces) == 1:
        return pieces[0]
    return array if sum(map(len, runs)) == len(array) else np.concatenate(pieces)


def _shard(weight: Weight, runs: Sequence[range], columns: range) -> Weight:
    if isinstance(weight, np.ndarray):
        return _rows(weight[:, columns.start : columns.stop], runs)
    rows = slice(runs[0].start, runs[0].stop) if len(runs) == 1 else np.r_[tuple(runs)]
    return weight.rows(rows).columns(columns)


def _is_in(weight: Weight, dtype: str) -> bool:
    return isinstance(weight, np.ndarray) and dtype_name(weight) == dtype


def _narrowed(weight: Any, dtype: str) -> Any:
    # Widening is left to the backend, which may not need it.
    return convert(weight, dtype) if isinstance(weight, np.ndarray) and dtype != "float32" else weight


def _read_back(matrix: Matrix, index: int, transposed: bool) -> np.ndarray:
    return matrix.part(index).T if transposed else matrix.part(index)
