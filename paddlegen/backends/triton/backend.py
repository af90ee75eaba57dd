"""The Triton backend."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen._warnings import warn
from paddlegen.backends.attention import CacheShape, CacheStorage, DistanceBias, Rope
from paddlegen.backends.base import Backend, CompilingBackend, Executable, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.operations import Experts
from paddlegen.backends.parts import Weight
from paddlegen.backends.program import AllReduce, Operation, Program
from paddlegen.backends.recurrent import StateShape, StateStorage
from paddlegen.backends.sampling import Sampled, SamplerRow
from paddlegen.backends.triton.cache import TritonStorage
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.executor import TritonExecutable
from paddlegen.backends.triton.launch import Pointer
from paddlegen.backends.triton.matrix import TritonExperts, TritonMatrix
from paddlegen.backends.triton.sampler import TritonSampler
from paddlegen.errors import InputError, OptionError


class TritonBackend(CompilingBackend):
    name = "triton"
    chunk, pipeline_chunk, step_tokens = 8192, 2048, 2048

    def __init__(self, device: Device, dtype: str, quantize: str | None = None, cache_dtype: str | None = None) -> None:
        super().__init__()
        self.device, self.dtype, self.quantize = device, dtype, quantize
        self._sampler = TritonSampler(device)
        # All caches count their blocks from one address, so a captured graph serves any of them.
        self._anchor = device.empty([16], cache_dtype or dtype)
        self.cache_base = device.pointer(self._anchor)
        self._tables: weakref.WeakKeyDictionary[Rope | DistanceBias, Any] = weakref.WeakKeyDictionary()
        self._columns: dict[tuple[range, ...], Any] = {}
        self._warned_of_operators = False

    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        return TritonMatrix(self, self.device, parts, gated, exact)

    def experts(
        self, up: Sequence[Matrix], down: Sequence[Matrix], activation: str, top_k: int, first_id: int = 0
    ) -> Experts:
        return TritonExperts(super().experts(up, down, activation, top_k, first_id), self.device)

    def for_own_caches(self, layers: str) -> Backend:
        if not self._warned_of_operators:
            self._warned_of_operators = True
            warn(
                f"{layers} has no Triton kernel, so these layers run on Paddle's operators. The model then runs "
                "outside CUDA graphs, which makes decoding slower."
            )
        return self._operators

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        if not shape.latent:
            return TritonStorage(self.device, self.cache_base, shape, block_size)
        if self.cache_base.dtype != self.dtype:
            raise OptionError(
                f"cache_dtype={self.cache_base.dtype!r} is not available for latent attention on the Triton backend: "
                f"it runs on Paddle's operators, whose cache has the activations' dtype, {self.dtype}."
            )
        return self._operators.cache_storage(shape, block_size)

    def state_storage(self, shape: StateShape) -> StateStorage:
        return self._operators.state_storage(shape)

    def sample(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> list[Sampled]:
        return self._sampler.sample(logits, rows, first_id)

    def edit(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> Any:
        return self._sampler.edit(logits, rows, first_id)

    def table(self, owner: Rope | DistanceBias | None) -> Pointer | None:
        """The rotary frequencies or the position bias, which go to the device once."""
        if owner is None:
            return None
        if owner not in self._tables:
            arrays = (owner.frequencies, owner.long_frequencies) if isinstance(owner, Rope) else (owner.table,)
            self._tables[owner] = self._hold_floats(np.concatenate([each for each in arrays if each is not None]))
        return self.device.pointer(self._tables[owner])

    def columns(self, runs: Sequence[range]) -> Pointer:
        """The columns of these runs, which go to the device once."""
        if (key := tuple(runs)) not in self._columns:
            self._columns.setdefault(key, self.device.upload(np.concatenate(key, dtype=np.int32)))
        return self.device.pointer(self._columns[key])

    @functools.cached_property
    def _operators(self) -> Backend:
        """Paddle's operators, which use the same stream as the kernels."""
        from paddlegen.backends.paddle.backend import PaddleBackend

        return PaddleBackend(self.dtype)

    def _runs_apart(self, operation: Operation) -> bool:
        return not isinstance(operation, AllReduce) and super()._runs_apart(operation)

    def _free_memory(self) -> int | None:
        return self.device.free_memory()

    def _width(self, x: Any) -> int:
        shape = list(self.device.dense(x).shape)
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"The Triton kernels need a tensor of shape [rows, columns], but got {shape}.")
        return shape[1]

    def _hold_floats(self, array: np.ndarray) -> Any:
        return self.device.upload(convert(array, "float32"))

    def _fuse(self, program: Program) -> Executable:
        return TritonExecutable(self, program)
