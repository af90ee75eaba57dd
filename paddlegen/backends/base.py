"""What a backend provides: weights, cache memory, the execution of programs, and the sampler."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.attention import CacheShape, CacheStorage, ForwardBatch
from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.operations import Embed, Experts, FusedLinear, HeadLinear, LinearAttention, Norm, Route, Routing
from paddlegen.backends.parts import Weight, as_floats
from paddlegen.backends.program import (
    INDICES,
    TOKENS,
    Buffer,
    HostOperation,
    Instruction,
    Operation,
    Program,
    PythonLayer,
    Tracer,
)
from paddlegen.backends.recurrent import StateShape, StateSpec, StateStorage
from paddlegen.backends.sampling import Sampled, SamplerRow
from paddlegen.errors import InputError

# A compiled program: takes a ForwardBatch and the program's inputs, and returns its outputs.
Executable = Callable[[Any, Sequence[Any]], Sequence[Any]]

_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.75  # the rest is for activations, logits, CUDA graphs and a draft model's cache


class Matrix(ABC):
    """A weight matrix [outputs, inputs], fused from parts along the output axis, such as query, key and value.

    A gated matrix has two parts, and its linear layer gives `activation(first) * second`.
    """

    nbytes: int

    def __init__(self, backend: "Backend", parts: Sequence[Weight], gated: bool) -> None:
        if any(isinstance(part, np.ndarray) and part.dtype not in DTYPES.values() for part in parts):
            raise InputError(f"Weights must be one of {', '.join(DTYPES)}.")
        shapes = [part.shape for part in parts]
        fit = all(len(shape) == 2 and 0 not in shape and shape[1] == shapes[0][1] for shape in shapes)
        if not shapes or not fit or (gated and shapes != [shapes[0]] * 2):
            raise InputError(f"Weights of the shapes {shapes} do not make one matrix.")
        self.backend, self.gated = backend, gated
        self.starts = [0, *itertools.accumulate(len(part) for part in parts)]
        self.inputs, self.outputs = shapes[0][1], len(parts[0]) if gated else self.starts[-1]

    def linear(
        self,
        bias: np.ndarray | None = None,
        norm: Norm | None = None,
        activation: str = "identity",
        gives_logits: bool = False,
    ) -> FusedLinear:
        if norm is not None and not (isinstance(norm, Norm) and norm.shape == (self.inputs,)):
            raise InputError(f"A linear layer with {self.inputs} inputs needs one of our norms, of that width.")
        if bias is not None and bias.size != self.starts[-1]:
            raise InputError(f"A matrix of {self.starts[-1]} rows cannot have a bias of shape {bias.shape}.")
        if gives_logits:
            self._prepare_for_logits()
        held = None if bias is None else self._hold_bias(bias)
        return FusedLinear(self.backend, self, held, norm, activation, gives_logits)

    def embedding(self, id_count: int | None = None, first_id: int = 0) -> Embed:
        """An embedding lookup. This matrix may be the shard, from `first_id` on, of a table of `id_count` rows."""
        return Embed(self.backend, self, id_count or self.outputs, first_id)

    def part(self, index: int) -> np.ndarray:
        """A copy of one part, as it was given or in a wider dtype. A quantized part is dequantized."""
        return as_floats(self.held_part(index))

    def held_part(self, index: int) -> Weight:
        """A copy of one part, which is quantized if `is_quantized`."""
        if not 0 <= index < len(self.starts) - 1:
            raise InputError(f"A matrix of {len(self.starts) - 1} parts has no part {index}.")
        return self._part(index)

    def is_quantized(self, index: int) -> bool:
        """Whether the part is held as integers that another matrix can take."""
        return False

    @abstractmethod
    def _part(self, index: int) -> Weight: ...

    @abstractmethod
    def _hold_bias(self, bias: np.ndarray) -> Any: ...

    def _prepare_for_logits(self) -> None:  # noqa: B027
        """Makes sure that the matrix's products are not rounded to half precision."""


class Backend(ABC):
    """Holds one model's weights and caches on one device, and runs its programs and the sampler."""

    name: str
    dtype = "float32"  # of activations
    keeps_weight_dtypes = True  # otherwise it holds all float weights in `dtype`
    quantize: str | None = None  # "int8" rounds the parts that come in floats
    # The most tokens in one forward pass, which bounds the memory for activations.
    chunk = 512
    # The same limit under pipeline parallelism, where a stage idles until the stage before it finishes a chunk.
    pipeline_chunk = 512
    # The tokens in a step of a long-lived engine: enough to keep the processor busy, and few enough that streams flow
    # while a prompt is read.
    step_tokens = 256

    @abstractmethod
    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        """One matrix of these parts. Quantized ones keep their integers, where the backend has kernels for them.

        The parts of an `exact` matrix, such as a router's, are floats, which `quantize` does not apply to.
        """

    def rounds_activations(self, quantized: bool) -> bool:
        """Whether the kernels round float32 activations. `quantized` says that the weights come as integers."""
        return False

    def quantized(self, parts: Sequence[Weight], gated: bool) -> Sequence[Weight]:
        """The whole parts of a matrix as `quantize` rounds them, so that each rank can take a slice of the same."""
        return parts

    def route(self, routing: Routing, bias: np.ndarray | None) -> Route:
        return Route(self, routing, None if bias is None else self._hold_float32(bias))

    def experts(
        self, up: Sequence[Matrix], down: Sequence[Matrix], activation: str, top_k: int, first_id: int = 0
    ) -> Experts:
        """A mixture's experts. The matrices must be this backend's, and serve no other layer."""
        shapes = {(a.gated, a.inputs, a.outputs, b.gated, b.inputs, b.outputs) for a, b in zip(up, down, strict=True)}
        if not up or shapes != {(True, up[0].inputs, up[0].outputs, False, up[0].outputs, down[0].outputs)}:
            raise InputError("Each expert needs a gated matrix and a plain one that fit, of the same sizes for all.")
        return Experts(self, up, down, activation, top_k, first_id)

    def for_own_caches(self, layers: str) -> "Backend":
        """The backend that runs latent and linear attention, and makes their caches. A warning names `layers`."""
        return self

    def head_linear(self, weight: np.ndarray) -> HeadLinear:
        """A matrix for each head. `weight` is [heads, outputs, inputs]."""
        return HeadLinear(self, weight.shape, self._hold_floats(weight))

    def linear_attention(self, cache: StateSpec, layer: int, spec: StateSpec, *weights: np.ndarray) -> LinearAttention:
        """One linear-attention layer. `weights` are the convolution, the rates and the step biases."""
        shapes = [(spec.taps, spec.channels), (spec.value_heads,), (spec.value_heads,)]
        if [each.shape for each in weights] != shapes or spec.value_heads % spec.key_heads:
            raise InputError(f"Weights of the shapes {[each.shape for each in weights]} do not fit {spec}.")
        return LinearAttention(self, cache, layer, spec, *map(self._hold_float32, weights))

    def norm(self, weight: np.ndarray, bias: np.ndarray | None, centered: bool, epsilon: float) -> Norm:
        if weight.ndim not in (1, 2) or not weight.size or (bias is not None and bias.shape != weight.shape):
            raise InputError(f"A norm cannot have a weight of shape {weight.shape} with this bias.")
        held = [None if array is None else self._hold_floats(array) for array in (weight, bias)]
        return Norm(self, weight.shape, held[0], held[1], centered, epsilon)

    @abstractmethod
    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage: ...

    @abstractmethod
    def state_storage(self, shape: StateShape) -> StateStorage: ...

    def cache_budget(self) -> int:
        """The bytes that a long-lived engine's cache may take, unless the user says."""
        free = self._free_memory()
        return _CPU_CACHE_BYTES if free is None else int(free * _GPU_CACHE_SHARE)

    def _free_memory(self) -> int | None:
        """The bytes that the GPU has free, or None on any other device."""
        return None

    @abstractmethod
    def run(self, operation: Operation, batch: ForwardBatch | None, inputs: Sequence[Any]) -> Any:
        """Runs one operation at once, outside any program."""

    def compile(self, program: Program) -> Executable:
        """The program as one function, which runs its compiled parts and the operations between them."""
        parts = _split(program, self._fuse, self._runs_apart)

        def execute(batch: Any, inputs: Sequence[Any]) -> list[Any]:
            values = dict(zip(program.inputs, inputs, strict=True))
            for run, reads, writes, dead in parts:
                values.update(zip(writes, run(batch, [values[buffer] for buffer in reads]), strict=True))
                for buffer in dead:
                    del values[buffer]
            return [values[buffer] for buffer in program.outputs]

        return execute

    def _runs_apart(self, operation: Operation) -> bool:
        """Whether Python must run an operation between the compiled parts, since `_fuse` cannot take it."""
        return isinstance(operation, HostOperation) or getattr(operation, "backend", self) is not self

    @abstractmethod
    def sample(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> list[Sampled]:
        """Edits and draws from float32 logits [rows, vocabulary], whose column 0 is the token `first_id`."""

    @abstractmethod
    def edit(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> Any:
        """Applies the rows' edits as `sample` does, but draws nothing. Returns the edited logits as a new tensor."""

    @abstractmethod
    def _hold_floats(self, array: np.ndarray) -> Any:
        """Stores a small weight, such as a norm's, in the backend's own form."""

    def _hold_float32(self, array: np.ndarray) -> Any:
        """As `_hold_floats`, for a weight that must not be rounded to the activations' dtype."""
        return self._hold_floats(array)

    @abstractmethod
    def _fuse(self, program: Program) -> Executable:
        """Compiles one part of a program."""


class CompilingBackend(Backend):
    """A backend with kernels of its own, which run only as programs."""

    def __init__(self) -> None:
        self._alone: weakref.WeakKeyDictionary[Operation, dict[Any, Executable]] = weakref.WeakKeyDictionary()
        self._warned = False

    def run(self, operation: Operation, batch: Any, inputs: Sequence[Any]) -> Any:
        widths = (INDICES,) if isinstance(operation, Embed) else tuple(map(self._width, inputs))
        compiled = self._alone.setdefault(operation, {})
        if widths not in compiled:
            tracer = Tracer()
            # A proxy, since the value of a weak dict must not keep its key alive.
            proxy: Any = weakref.proxy(operation)
            output = tracer.append(proxy, [tracer.input(TOKENS, each) for each in widths])
            compiled[widths] = self._fuse(tracer.finish(output))
        return compiled[widths](batch, inputs)[0]

    def compile(self, program: Program) -> Executable:
        reasons = [each.operation.reason for each in program.instructions if isinstance(each.operation, PythonLayer)]
        if reasons and not self._warned:
            self._warned = True
            warn(f"{reasons[0]}. It runs in Python between the kernels, which makes decoding slower.")
        return super().compile(program)

    @abstractmethod
    def _width(self, x: Any) -> int:
        """The columns of a layer's input. Raises unless it is a matrix that the kernels can read."""


class _ProgramPart(NamedTuple):
    run: Executable
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    dead: Sequence[Buffer]  # buffers that no later part reads, and that are freed after this one


def _split(
    program: Program, fuse: Callable[[Program], Executable], runs_apart: Callable[[Operation], bool]
) -> list[_ProgramPart]:
    """Splits a program into parts: one for each operation that runs apart, and one for each run between them."""
    runs: list[tuple[Instruction, ...]] = []
    for apart, run in itertools.groupby(program.instructions, lambda each: runs_apart(each.operation)):
        group = tuple(run)
        runs += zip(group) if apart else [group]
    parts, needed = [], set(program.outputs)
    for instructions in reversed(runs):
        made, first = [each.output for each in instructions], instructions[0].operation
        if runs_apart(first):
            reads, writes, execute = instructions[0].inputs, tuple(made), _calling(first)
        else:
            reads = tuple(dict.fromkeys(x for each in instructions for x in each.inputs if x not in made))
            writes = tuple(x for x in made if x in needed)
            execute = fuse(Program(reads, instructions, writes))
        parts.append(_ProgramPart(execute, reads, writes, list(set(reads) - needed)))
        needed.update(reads)
    return parts[::-1]


def _calling(operation: Operation) -> Executable:
    return lambda batch, inputs: [operation._run(batch, inputs)]
