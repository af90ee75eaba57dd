"""Turns a program's instructions into kernel calls."""

import itertools
import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from paddlegen.backends import operations
from paddlegen.backends.base import Matrix
from paddlegen.backends.native.cache import NativeBatch
from paddlegen.backends.native.kernels import address, encode
from paddlegen.backends.native.matrix import NativeMatrix
from paddlegen.backends.native.panels import Panels
from paddlegen.backends.native.recurrent import NativeStateBatch, layer_floats
from paddlegen.backends.operations import ACTIVATIONS
from paddlegen.backends.program import Add, AllGather, AllReduce, Buffer, Instruction, Scale, SelectRows
from paddlegen.errors import InputError


class EncodedCalls:
    """The calls of some instructions, and the tables that they point to. `slots` names the places of the frame."""

    def __init__(self, instructions: Sequence[Instruction], slots: Mapping[Hashable, int]) -> None:
        self._slots = slots
        self._tables: list[array] = []
        self.code = array("q")
        self.stalls: dict[int, Callable[[], None]] = {}
        for instruction in instructions:
            if isinstance(instruction.operation, AllReduce | AllGather):
                self.stalls[len(self.code)] = instruction.operation.axis.channel.stalled
            self.code += self._encode(instruction)

    def _encode(self, instruction: Instruction) -> array:
        slots, (operation, inputs, output) = self._slots, instruction
        first = inputs[0]
        x, second, third, *_ = *(slots[each] for each in inputs), 0, 0
        result = {"rows": slots[output.rows], "out": slots[output]}
        match operation:
            case Add() | Scale():
                scale = getattr(operation, "factor", 1.0)
                return encode("scale_add", x=x, scale=scale, addend=second, width=first.width, **result)
            case SelectRows():
                source = {"x": x, "source_rows": slots[first.rows], "width": first.width}
                return encode("select_rows", **source, indices=second, **result)
            case operations.SelectColumns(runs=runs):
                if any(run.start < 0 or run.step != 1 for run in runs):
                    raise InputError(f"{runs} are not runs of columns.")
                table = self._table([field for run in runs for field in (run.start, len(run))])
                widths = {"first_width": first.width, "second_width": inputs[-1].width, "width": output.width}
                return encode(
                    "select_columns", first=x, second=second, runs=table, run_count=len(runs), **widths, **result
                )
            case operations.Gate(activation=activation):
                widths = {"width": first.width, "gate_width": inputs[1].width}
                return encode("gate", x=x, gates=second, silu=activation == "silu", **widths, **result)
            case operations.SoftCap(cap=cap):
                return encode("soft_cap", x=x, cap=cap, width=first.width, **result)
            case operations.Norm(shape=shape):
                groups = {"group": shape[-1], "groups": math.prod(shape[:-1])}
                return encode("norm", norm=_norm_arguments(operation), **groups, x=x, width=first.width, **result)
            case operations.Embed():
                return _encode_embed(operation, ids=x, **result)
            case operations.FusedLinear():
                return _encode_linear(operation, x=x, residual=second, **result)
            case operations.HeadLinear(shape=(heads, outputs, _), weight=weight):
                return encode(
                    "head_linear", matrices=self._matrices(weight), heads=heads, outputs=outputs, x=x, **result
                )
            case operations.Route():
                return _encode_route(operation, logits=x, **result)
            case operations.Experts() | operations.ExpertLinear() | operations.Combine() if len(inputs) < 2:
                raise InputError("Experts need each token's route.")
            case operations.Experts(up=up, down=down, activation=activation, top_k=top_k, first_id=first_id):
                both = {
                    "up": self._experts(up, activation, first_id),
                    "down": self._experts(down, "identity", first_id),
                }
                return encode("experts", **both, x=x, top_k=top_k, routes=second, residual=third, **result)
            case operations.ExpertLinear(matrices=matrices, activation=activation, top_k=top_k, first_id=first_id):
                experts = self._experts(matrices, activation, first_id)
                return encode("expert_linear", experts=experts, x=x, top_k=top_k, routes=second, **result)
            case operations.Combine(top_k=top_k):
                return encode(
                    "combine", terms=x, top_k=top_k, width=output.width, routes=second, residual=third, **result
                )
            case AllReduce(axis=axis):
                return axis.channel.encode_sum(first.width, x=x, **result)
            case AllGather(axis=axis):
                return axis.channel.encode_gather(first.width, operation.widths, operation.runs, x=x, **result)
            case operations.Attention():
                return self._encode_attention(operation, first, output)
            case operations.LinearAttention():
                return self._encode_linear_attention(operation, x=x, out=slots[output])
        raise InputError(f"The CPU kernels have no {type(operation).__name__}.")

    def _table(self, content: bytes | list[int]) -> int:
        self._tables.append(array("q", content))
        return self._tables[-1].buffer_info()[0]

    def _matrices(self, panels: Sequence[Panels]) -> int:
        return self._table(b"".join(each.record for each in panels))

    def _experts(self, matrices: Sequence[Matrix], activation: str, first_id: int) -> dict[str, Any]:
        panels = [panels for each in matrices if isinstance(each, NativeMatrix) for panels in each.sections]
        if len(panels) != len(matrices) or len({(each.gated, each.inputs, each.outputs) for each in matrices}) != 1:
            raise InputError("Experts need the native backend's matrices, all of one size and each in one format.")
        # Which experts a token needs is not known ahead, so nothing may prefetch them.
        for each in panels:
            if each.predecessor is not None:
                each.predecessor[:] = 0
        sizes = {"count": len(panels), "first_id": first_id, "outputs": panels[0].outputs, "gated": matrices[0].gated}
        tables = {"matrices": self._matrices(panels), "next": address(panels[-1].successor)}
        return {**sizes, **tables, "activation": ACTIVATIONS.index(activation)}

    def _encode_attention(self, operation: operations.Attention, x: Buffer, output: Buffer) -> array:
        slots, spec, rope, bias = self._slots, operation.spec, operation.spec.rope, operation.spec.bias
        plain = ("heads", "kv_heads", "head_dim", "causal", "window", "scale", "softcap")
        return encode(
            "attend",
            **{name: getattr(spec, name) for name in plain},
            bias=address(bias.table) if bias else 0,
            reach=bias.reach if bias else 0,
            latent=operation.cache.latent,
            **{name: slots[operation.cache, name] for name in NativeBatch.FIELDS},
            frequencies=address(rope.frequencies) if rope else 0,
            pairs=len(rope.frequencies) if rope else 0,
            rope_scale=rope.scale if rope else 0,
            interleaved=bool(rope and rope.interleaved),
            rotation=slots[operation.cache, rope] if rope else 0,
            layer=operation.layer,
            x=slots[x],
            width=x.width,
            key_column=operation.reads * spec.heads * spec.head_dim if operation.stores else -1,
            out=slots[output] if operation.reads else 0,
            weights=slots.get((output, "weights"), 0),
        )

    def _encode_linear_attention(self, operation: operations.LinearAttention, **buffers: int) -> array:
        return encode(
            "recur",
            **operation.spec._asdict(),
            **{name: address(getattr(operation, name)) for name in ("convolution", "rates", "step_biases")},
            **{name: self._slots[operation.cache, name] for name in NativeStateBatch.FIELDS},
            layer_offset=operation.layer * layer_floats(operation.spec),
            **buffers,
        )


def _encode_embed(operation: Any, **buffers: int) -> array:
    ids = {"columns": operation.matrix.outputs, "first_id": operation.first_id, "id_count": operation.id_count}
    return encode("embed", matrix=operation.matrix.sections[0].arguments, **ids, **buffers)


def _encode_linear(operation: Any, **buffers: int) -> array:
    matrix, code, first_output = operation.matrix, array("q"), 0
    shared = {"gated": matrix.gated, "pitch": matrix.outputs, **buffers}
    shared |= {"activation": ACTIVATIONS.index(operation.activation), "norm": _norm_arguments(operation.norm)}
    for panels, bias in itertools.zip_longest(matrix.sections, operation.bias or ()):
        own = {"outputs": panels.outputs, "first_output": first_output, "next": address(panels.successor)}
        code += encode("linear", matrix=panels.arguments, bias=address(bias), **own, **shared)
        first_output += panels.outputs
    return code


def _encode_route(operation: operations.Route, **buffers: int) -> array:
    routing, bias = operation.routing, operation.bias
    if not (
        1 <= routing.top_k <= routing.experts
        and 1 <= routing.top_groups <= routing.groups
        and routing.experts % routing.groups == 0
        and (bias is None or np.size(bias) == routing.experts)
    ):
        raise InputError(f"Experts cannot be chosen by {routing}, or its bias has another size.")
    return encode("route", **routing._asdict(), bias=address(bias), **buffers)


def _norm_arguments(norm: operations.Norm | None) -> dict[str, Any]:
    if norm is None:
        return {"weight": 0, "bias": 0, "centered": 0, "epsilon": 0}
    weights = {"weight": address(norm.weight), "bias": address(norm.bias)}
    return weights | {"centered": bool(norm.centered), "epsilon": norm.epsilon}
