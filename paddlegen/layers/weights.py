"""Loads this rank's shard of each layer's weights into the backend."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen.backends import int4
from paddlegen.backends.base import Backend, Matrix
from paddlegen.backends.dtypes import convert, dtype_name
from paddlegen.backends.operations import FusedLinear, Norm
from paddlegen.backends.parts import Weight
from paddlegen.checkpoint.source import Entry, Kind, Source
from paddlegen.checkpoint.stacked import Stacked
from paddlegen.errors import OptionError
from paddlegen.layers.dry_run import DryBackend, UnreadMatrix
from paddlegen.layers.inventory import Inventory
from paddlegen.layers.quantizing import NO_QUANTIZER, Quantizer, narrowed
from paddlegen.parallel.mesh import SINGLE, Mesh
from paddlegen.parallel.sharding import GatheredLinear


class Part(NamedTuple):
    """A stored weight with `outputs` rows, of which this rank loads the ranges in `runs`."""

    name: str
    outputs: int
    runs: Sequence[range]

    @classmethod
    def whole(cls, name: str, outputs: int) -> "Part":
        return cls(name, outputs, [range(outputs)])


class Weights:
    """The tensors of a checkpoint whose names share a prefix. `weights / "mlp"` extends the prefix.

    Without a backend it is a dry run, which checks all names and shapes and reads nothing. Its inventory can still
    read each weight on demand, which is how a sharded model is saved.
    """

    def __init__(
        self,
        source: Source,
        backend: Backend | None = None,
        dtype: str | None = None,
        mesh: Mesh = SINGLE,
        *,
        quantizer: Quantizer = NO_QUANTIZER,
        gathers: bool = False,
        head_share: float = 0.0,
    ) -> None:
        self._source, self._dtype, self._quantizer, self._prefix = source, dtype, quantizer, ""
        self.backend: Any = backend or DryBackend()
        self.is_dry_run, self.mesh, self.inventory = backend is None, mesh, Inventory()
        self.gathers = gathers  # whether a GatheredLinear takes the place of each row-parallel linear
        self.head_share = head_share  # the size of the LM head divided by that of all blocks
        self._bits = int4.USUAL_BITS
        self._matrices: dict[tuple[str, ...], Matrix] = {}
        self._members: dict[str, Entry] = {}  # of the source's stacked tensors

    def __truediv__(self, name: str | int) -> "Weights":
        below = copy.copy(self)
        below._prefix = f"{self._prefix}{name}."
        return below

    def for_mlp(self) -> "Weights":
        """For the matrices of an MLP, which `quantize="int4"` rounds to fewer bits than the others."""
        own = copy.copy(self)
        own._bits = int4.MLP_BITS
        return own

    def with_own_caches(self) -> "Weights":
        """For layers whose cache is not the engine's."""
        own = copy.copy(self)
        own.inventory = dataclasses.replace(self.inventory, caches={})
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
        self, name: str, layers: Mapping[str, int], inputs: int, *, experts: int | None = None, saved: bool = False
    ) -> None:
        """Lets the weights of `layers`, which gives each one's outputs, come from the one stacked tensor `name`.

        That tensor is [experts, outputs, inputs] or, without `experts`, [outputs, inputs]. With `saved`, the layers
        are also saved as that tensor.
        """
        members = {f"{self._prefix}{layer}.weight": outputs for layer, outputs in layers.items()}
        rows = sum(layers.values())
        shape = (rows, inputs) if experts is None else (experts, rows // experts, inputs)
        stacked = Stacked(self._prefix + name, shape, members)
        if saved:
            self.inventory.stacked.append(stacked)
        if not self._source.has(next(iter(members))) and (saved or self._source.has(stacked.name)):
            self._members.update(stacked.split(self._source.entry(stacked.name, shape, "linear")))

    def norm(
        self, name: str, width: int, epsilon: float, *, centered: bool = False, bias: bool = False, offset: float = 0.0
    ) -> Norm:
        """An RMS norm, or with `centered` a layer norm. `offset` is added to the stored weights."""
        weight = self.array(f"{name}.weight", (width,), "norm") + np.float32(offset)
        biases = self.array(f"{name}.bias", (width,), "bias") if bias else None
        return self.backend.norm(weight, biases, centered, epsilon)

    def array(self, name: str, shape: tuple[int, ...], kind: Kind, *, exact: bool = False) -> np.ndarray:
        """A small tensor, whole, in float32. An `exact` one is not rounded to the dtype that the user asked for."""
        entry = self._entry(self._prefix + name, shape, kind)
        dtype = entry.dtype if exact else self._dtype or entry.dtype
        if self.is_dry_run:
            self._hold(name, shape, dtype, entry.read)
            return np.zeros(shape, np.float32)
        values = np.array(narrowed(entry.read(), dtype))
        self._hold(name, shape, dtype, lambda: values)
        return convert(values, "float32")

    def held_dtype(self, name: str) -> str:
        return self.inventory.held[self._prefix + name].dtype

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
        if names in self._matrices:
            return self._matrices[names]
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
        read_wholes = functools.partial(self._whole_parts, entries, dtypes, bits, gated, exact)
        matrix: Any
        if self.is_dry_run:
            integers = [not exact and (self._quantizer.is_on or bool(each.quantized)) for each in entries]
            matrix = UnreadMatrix(self.backend, read_wholes, integers)
        else:
            wholes = read_wholes()
            for index, (whole, entry) in enumerate(zip(wholes, entries, strict=True)):
                # Rounding dequantized weights to the checkpoint's dtype is of use only where it saves memory.
                if not _is_in(whole, entry.dtype) and not self.backend.keeps_weight_dtypes:
                    dtypes[index] = self._dtype or self.backend.dtype
            pieces = [_shard(whole, part.runs, columns) for whole, part in zip(wholes, parts, strict=True)]
            matrix = self.backend.matrix(list(map(narrowed, pieces, dtypes)), gated, exact)
        for index, (dtype, part) in enumerate(zip(dtypes, parts, strict=True)):
            shape = (sum(map(len, part.runs)), len(columns))
            read = functools.partial(_read_back, matrix, index, transposed)
            quantized = functools.partial(matrix.held_part, index) if matrix.is_quantized(index) else None
            self._hold(f"{part.name}.weight", shape[::-1] if transposed else shape, dtype, read, quantized)
        self._matrices[names] = matrix
        self.inventory.transposed.update(names if transposed else ())
        return matrix

    def _whole_parts(
        self, entries: Sequence[Entry], dtypes: Sequence[str], bits: int, gated: bool, exact: bool
    ) -> Sequence[Weight]:
        if exact:
            return [entry.read() for entry in entries]
        return self._quantizer.apply([(entry.quantized or entry.read)() for entry in entries], dtypes, bits, gated)

    def _bias(self, parts: Sequence[Part]) -> np.ndarray:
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
        return matrix.linear(self._bias(parts) if bias else None, norm, activation)

    def whole_linear(self, name: str, outputs: int, inputs: int, **options: Any) -> FusedLinear:
        """A linear layer that every rank computes in full, since it is too small to repay an exchange."""
        return self.column_parallel([Part.whole(name, outputs)], inputs, **options)

    def row_parallel(
        self, name: str, outputs: int, inputs: Sequence[int], *, bias: bool, transposed: bool = False
    ) -> FusedLinear | GatheredLinear:
        """Row-parallel linear: rank i has `inputs[i]` of the inputs. Only rank 0 has the bias, so it counts once."""
        axis, start = self.mesh.tensor, sum(inputs[: self.mesh.tensor.rank])
        if self.gathers:
            parts = [Part(name, outputs, [axis.share(outputs)])]
            linear = self.column_parallel(parts, sum(inputs), bias=bias, transposed=transposed)
            return GatheredLinear(linear, axis, inputs, axis.shares(outputs))
        parts, columns = [Part.whole(name, outputs)], range(start, start + inputs[axis.rank])
        biases = self._bias(parts) if bias else None
        matrix = self.matrix(parts, sum(inputs), columns=columns, transposed=transposed)
        return matrix.linear(biases if axis.rank == 0 else None)

    def _entry(self, name: str, shape: tuple[int, ...], kind: Kind) -> Entry:
        entry = self.inventory.whole[name] = self._members.get(name) or self._source.entry(name, shape, kind)
        return entry

    def _hold(
        self, name: str, shape: tuple[int, ...], dtype: str, read: Callable[[], np.ndarray], quantized: Any = None
    ) -> None:
        name = self._prefix + name
        self.inventory.held[name] = Entry("the model", name, shape, dtype, lambda: convert(read(), dtype), quantized)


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


def _read_back(matrix: Matrix, index: int, transposed: bool) -> np.ndarray:
    return matrix.part(index).T if transposed else matrix.part(index)
