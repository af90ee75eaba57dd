"""Packs a network's encoded passes and weights into one tensor, in the layout of csrc/export/model.h."""

import ctypes
import enum
import struct
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.attention import CacheSpec, Rope
from paddlegen.backends.native import runtime
from paddlegen.backends.native.exchange import REGION_BYTES
from paddlegen.backends.native.executor import NativeExecutable
from paddlegen.backends.native.kernels import FrameSlot, address, round_up
from paddlegen.backends.native.relocation import DataPointer, Relocator
from paddlegen.backends.program import OUTPUTS, TOKENS, AllGather, Buffer, Program, PythonLayer
from paddlegen.backends.recurrent import StateSpec
from paddlegen.engine.kv_cache import BLOCK_SIZE
from paddlegen.errors import OptionError
from paddlegen.export.native import library
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.layers.stack import ProgramForm

# Any change to what is stored takes a new number, here and in model.h. That includes the kernels' calls.
LAYOUT = 1
_MAGIC = int.from_bytes(b"PADDLGEN", "little")
_HEADER_WORDS, _CHECKSUM = 30, 2
_ROLES = ("decoder", "cross", "encoder")
# In the order of the enum in model.h.
_Fill = enum.IntEnum(
    "_Fill",
    "VALUE TOKENS OUTPUTS IDS POSITIONS OUTPUT_ROWS LOGITS SCRATCH SEQUENCES STARTS LENGTHS TABLE_STARTS TABLE "
    "ROTATION STATE_SOURCES SAVE_STARTS SAVES REGIONS SPIN",
    start=0,
)
# What fills each named frame slot. Other slots get 0: they serve features that exports lack, such as attention weights.
_FILLS = {
    **{name.lower(): _Fill[name] for name in ("SEQUENCES", "STARTS", "LENGTHS", "TABLE_STARTS", "POSITIONS")},
    **{"sources": _Fill.STATE_SOURCES, "save_starts": _Fill.SAVE_STARTS, "saves": _Fill.SAVES},
}
# The encoded calls hold these two as constants, but an export must take them from the job that runs it.
_OF_THE_JOB = {("exchange", "regions"): _Fill.REGIONS, ("exchange", "spin_microseconds"): _Fill.SPIN}


class PackedWeights(NamedTuple):
    tensor: Tensor  # int64
    checksum: int


def pack(network: LoadedNetwork, context: int | None) -> PackedWeights:
    programs = [_decoder_program(network), *([_encoder_program(network)] if network.encoder else [])]
    operations = [each.operation for program in programs for each in program.instructions]
    for operation in operations:
        if isinstance(operation, PythonLayer):
            raise OptionError(f"{operation.reason}, so it can be exported only with kernels='paddle'.")
    axis, executables = network.mesh.tensor, [NativeExecutable(program) for program in programs]
    packer = _Packer(network, Relocator([operations, axis.channel, [each.encoding for each in executables]]))
    passes = [word for pair in zip(programs, executables, strict=True) for word in packer.add_program(*pair)]

    fields = np.frombuffer(runtime.kernels.fields().encode(), np.uint8)
    limits = [limit or 0 for limit in (context, network.long_after, network.dynamic_after)]
    header = [_MAGIC, LAYOUT, 0, 0, 0, 0, library.checksum(address(fields), fields.size), network.vocab_size, *limits]
    header += [BLOCK_SIZE, network.backend.chunk, axis.size, axis.rank, REGION_BYTES]
    header += [*(packer.block_bytes[role] // 8 for role in _ROLES), packer.state_bytes // 8, *passes]
    packer.relocator.head[: len(header)] = header
    block = packer.relocator.finish()
    block.head[_CHECKSUM + 1 : _CHECKSUM + 4] = block.words, len(block.head), len(block.pointers)

    tensor = paddle.zeros([block.words], "int64")
    block.write(tensor.data_ptr())
    checksum = library.checksum(tensor.data_ptr() + 8 * (_CHECKSUM + 1), 8 * (block.words - _CHECKSUM - 1))
    ctypes.c_int64.from_address(tensor.data_ptr() + 8 * _CHECKSUM).value = checksum
    return PackedWeights(tensor, checksum)


def _decoder_program(network: LoadedNetwork) -> Program:
    """One form serves every pass, since a row's bits do not depend on the others. It ends with all logits."""
    program, axis = network.decoder.program(ProgramForm(network.mesh.sharding(), selects=True)), network.mesh.tensor
    logits = program.outputs[-1]
    if axis.size > 1:
        logits = AllGather(axis, axis.shares(network.vocab_size))(logits)
    return Program(program.inputs, (*program.instructions, *logits.tracer.finish().instructions), (logits,))


def _encoder_program(network: LoadedNetwork) -> Program:
    """The encoder, and then the writes to the cross-attention cache."""
    assert network.encoder is not None
    program = network.encoder.program(ProgramForm(network.mesh.sharding()))
    encoded: Any = program.outputs[-1]
    for layer in network.cross_attentions:
        layer.store_encoder_output(encoded, None)
    return Program(program.inputs, (*program.instructions, *encoded.tracer.finish().instructions), ())


class _Packer:
    def __init__(self, network: LoadedNetwork, relocator: Relocator) -> None:
        self.relocator, self._of_the_job = relocator, _OF_THE_JOB if network.mesh.tensor.size > 1 else {}
        relocator.add([0] * _HEADER_WORDS)
        backend: Any = network.backend
        # A block of an export holds all pools of one role.
        self.block_bytes = dict.fromkeys(_ROLES, 0)
        self._pools: dict[CacheSpec, dict[str, tuple[int, int]]] = {}
        for spec, shape in network.caches.items():
            storage = backend.cache_storage(shape, BLOCK_SIZE)
            self._pools[spec] = {
                "format": (_Fill.VALUE, storage.format),
                "block_size": (_Fill.VALUE, BLOCK_SIZE),
                "table": (_Fill.TABLE, self.block_bytes[spec.role]),
            }
            self.block_bytes[spec.role] += round_up(storage.block_bytes, 64)
        if len(network.states) > 1:
            raise OptionError("A model with linear attention of several sizes exports only with kernels='paddle'.")
        self.state_bytes = sum(backend.state_storage(shape).slot_bytes for shape in network.states.values())

    def add_program(self, program: Program, executable: NativeExecutable) -> list[int]:
        """Returns the fields of its `Program`."""
        slots = [self._slot(program, name) for name in executable.frame_names]
        from_frame = {field: FrameSlot(len(slots) + index) for index, field in enumerate(self._of_the_job)}
        slots += [(fill, 0, 0) for fill in self._of_the_job.values()]
        code = executable.encoding.code
        places = self.relocator.add_code(code, from_frame), self.relocator.add([x for slot in slots for x in slot])
        return [places[0], len(code), places[1], len(slots), executable.scratch_width]

    def _slot(self, program: Program, name: Hashable) -> tuple[int, int, int]:
        """What fills this place of the frame, for which role, and with which value."""
        match name:
            case str():
                return {TOKENS: _Fill.TOKENS, OUTPUTS: _Fill.OUTPUTS}[name], 0, 0
            case int():
                return _Fill.SCRATCH, 0, name
            case Buffer():
                kinds = "IDS", "POSITIONS", "OUTPUT_ROWS", "LOGITS"
                return _Fill[kinds[(*program.inputs, *program.outputs).index(name)]], 0, 0
            case (CacheSpec(), Rope() as rope):
                return _Fill.ROTATION, 0, self._add_rope(rope)
            case (CacheSpec() as spec, str(field)):
                fill, value = self._pools[spec].get(field, (_FILLS.get(field, _Fill.VALUE), 0))
                return fill, _ROLES.index(spec.role), value
            case (StateSpec(), str(field)):
                return _FILLS[field], 0, 0
        return _Fill.VALUE, 0, 0

    def _add_rope(self, rope: Rope) -> int:
        numbers = struct.unpack("2q", struct.pack("2d", rope.scale, rope.growth))
        tables = [
            0 if each is None else DataPointer(address(each)) for each in (rope.frequencies, rope.long_frequencies)
        ]
        return self.relocator.add([len(rope.frequencies), *numbers, *tables])
