"""Traces the loop, and saves it as two Paddle programs: one that runs whole, and one that can be resumed."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.static import InputSpec
from paddle.static.pir_io import normalize_pir_program

from paddlegen.decoding.plan import SearchPlan
from paddlegen.export import files
from paddlegen.export.beam import GraphBeamSearch
from paddlegen.export.hooked import HookedDecoder
from paddlegen.export.loop import GraphDecoder, GraphLoop
from paddlegen.export.sampling import GraphSamplingSearch
from paddlegen.export.state import GIVEN, run_whole

_INPUTS = {
    "input_ids": ([None, None], "int64"),
    "attention_mask": ([None, None], "int64"),
    "max_new_tokens": ([None], "int64"),
}
_SAMPLING_INPUTS = {
    "top_k": ([1], "int64"),
    "top_p": ([1], "float32"),
    "temperature": ([1], "float32"),
    "seed": ([None], "int64"),
}


class _TracedLayer(paddle.nn.Layer):
    def __init__(self, trace: Any) -> None:
        super().__init__()
        self.trace = trace

    def forward(self, inputs: Any) -> Any:
        return self.trace(*inputs)


@contextlib.contextmanager
def _weights_as_operands() -> Iterator[None]:
    """Lets traced arithmetic take an eager weight. In `x * weight`, Paddle would otherwise mistake it for a scalar."""
    value, load = paddle.pir.Value, paddle.jit.dy2static.Ld
    operators = {name: getattr(value, name) for name in ("__add__", "__sub__", "__mul__", "__truediv__")}
    try:
        for name, operator in operators.items():
            setattr(value, name, lambda x, y, operator=operator: operator(x, load(y)))
        yield
    finally:
        for name, operator in operators.items():
            setattr(value, name, operator)


@contextlib.contextmanager
def _short_stacks() -> Iterator[None]:
    """Shortens the Python stack that Paddle records for each operator, which takes half the tracing time."""
    before = getattr(sys, "tracebacklimit", None)
    try:
        sys.tracebacklimit = 2
        yield
    finally:
        if before is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = before


def _silence_one_time_warning() -> None:
    """Triggers, with stderr muted, the spurious warning that Paddle's C++ prints at the first operator with an `out`.

    No setting turns it off.
    """
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            paddle.sqrt(paddle.ones([1]), out=paddle.ones([1]))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def save_programs(
    prefix: Path, decoder: GraphDecoder, plan: SearchPlan, context: int | None, start: int | None, processed: bool
) -> None:
    """`start` is an encoder-decoder's first token. With `processed`, the state's logits have passed the processors."""
    failures: list[Exception] = []
    state_names: list[str] = []
    # A dummy weight, so that even a Layer without weights gets the weights file that the predictor needs.
    zero = paddle.zeros([1], "int64")

    def generate(ids: Tensor, mask: Tensor, limits: Tensor, *sampling: Tensor) -> list[Tensor]:
        search: GraphBeamSearch | GraphSamplingSearch
        if plan.beams:
            search, seeds = GraphBeamSearch(plan, decoder.sampler), paddle.zeros([1], "int64")
        else:
            top_k, top_p, temperature, seeds = sampling
            search = GraphSamplingSearch(plan, decoder.sampler, [temperature, top_k, top_p], processed)
        limits = limits + zero if isinstance(decoder, HookedDecoder) else limits
        ids, scores, state = GraphLoop(decoder, search, context, start, plan.pad_token_id)(ids, mask, limits, seeds)
        state_names[:] = state
        return [ids, scores, *state.values()]

    # Our own code needs no dy2static conversion.
    @paddle.jit.not_to_static
    def trace(*inputs: Tensor) -> list[Tensor]:
        _silence_one_time_warning()
        try:
            return generate(*inputs)
        except Exception as error:
            failures.append(error)
            raise

    inputs = _INPUTS if plan.beams else _INPUTS | _SAMPLING_INPUTS
    specs = [InputSpec(shape, dtype, name, stop_gradient=True) for name, (shape, dtype) in inputs.items()]
    with warnings.catch_warnings(), paddle.no_grad(), _weights_as_operands(), _short_stacks():
        warnings.filterwarnings("ignore", module=r"paddle\.")
        try:
            layer = paddle.jit.to_static(_TracedLayer(trace), input_spec=[specs], full_graph=True, backend=None)
            traced = layer.forward.concrete_program
        except Exception:
            # Paddle wraps the error in a long message and changes its type, so raise the original.
            if failures:
                raise failures[0] from failures[0].__cause__
            raise
        _save(prefix, traced, decoder, state_names)


def _save(prefix: Path, traced: Any, decoder: GraphDecoder, state_names: list[str]) -> None:
    """As `jit.save`, which knows only the inputs that were declared ahead, and would write the weights twice."""
    weights, (ids, *others) = list(zip(*traced.parameters, strict=True)), traced.outputs
    with paddle.base.framework._dygraph_guard(None):
        with paddle.static.program_guard(traced.main_program):
            ids = decoder.guarded(ids, weights)
        program = normalize_pir_program(traced.main_program, [], [ids, *others])
        operators = program.global_block().ops
        outputs = [op for op in operators if op.name() == "pd_op.fetch"]
        for op, name in zip(outputs[2:], state_names, strict=True):
            op.set_str_attr("name", GIVEN + name)
        used = sorted(op.result(0).name for op in operators if op.name() == "builtin.parameter")
        if state_names:
            _write_program(program, files.file_of(prefix, files.STEPS_PROGRAM))
            run_whole(program, outputs=2)
        _write_program(program, files.file_of(prefix, files.PROGRAM))
    tensors = {value.name: tensor.value().get_tensor() for tensor, value in weights}
    path = str(files.file_of(prefix, files.WEIGHTS))
    paddle.base.core.save_combine_func([tensors[name] for name in used], used, path, True, False, False)


def _write_program(program: Any, path: Path) -> None:
    paddle.base.core.serialize_pir_program(program, str(path), True, False, True)
