"""The Triton backend."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.attention import CacheShape, CacheStorage, DistanceBias, Rope
from paddlegen.backends.base import CompilingBackend, Executable, Matrix
from paddlegen.backends.dtypes import convert
from paddlegen.backends.parts import Weight
from paddlegen.backends.program import AllReduce, Program
from paddlegen.backends.sampling import Sampled, SamplerRow
from paddlegen.backends.triton.cache import TritonStorage
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.executor import TritonExecutable
from paddlegen.backends.triton.launch import Pointer
from paddlegen.backends.triton.matrix import TritonMatrix
from paddlegen.backends.triton.sampler import TritonSampler
from paddlegen.errors import InputError


class TritonBackend(CompilingBackend):
    name = "triton"
    chunk, pipeline_chunk, step_tokens = 8192, 2048, 2048
    _fused_host_operations = (AllReduce,)

    def __init__(self, device: Device, dtype: str, quantize: str | None = None, cache_dtype: str | None = None) -> None:
        super().__init__()
        self.device, self.dtype, self.quantize = device, dtype, quantize
        self._sampler = TritonSampler(device)
        # All caches count their blocks from one address, so a captured graph serves any of them.
        self._anchor = device.empty([16], cache_dtype or dtype)
        self.cache_base = device.pointer(self._anchor)
        self._tables: weakref.WeakKeyDictionary[Rope | DistanceBias, Any] = weakref.WeakKeyDictionary()

    def matrix(self, parts: Sequence[Weight], gated: bool = False, exact: bool = False) -> Matrix:
        return TritonMatrix(self, self.device, parts, gated, exact)

    def cache_storage(self, shape: CacheShape, block_size: int) -> CacheStorage:
        return TritonStorage(self.device, self.cache_base, shape, block_size)

    def sample(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> list[Sampled]:
        return self._sampler.sample(logits, rows, first_id)

    def edit(self, logits: Any, rows: Sequence[SamplerRow], first_id: int = 0) -> Any:
        return self._sampler.edit(logits, rows, first_id)

    def table(self, owner: Rope | DistanceBias | None) -> Pointer | None:
        """The rotary frequencies or the position bias, which go to the device once."""
        if owner is None:
            return None
        if owner not in self._tables:
            self._tables[owner] = self._hold_floats(owner.frequencies if isinstance(owner, Rope) else owner.table)
        return self.device.pointer(self._tables[owner])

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
