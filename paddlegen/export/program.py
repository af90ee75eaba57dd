"""Traces the loop, and saves it as a Paddle program."""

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

from paddlegen.decoding.plan import SearchPlan
from paddlegen.export.beam import GraphBeamSearch
from paddlegen.export.loop import GraphDecoder, GraphLoop
from paddlegen.export.sampling import GraphSampling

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
    """Shortens the Python stack that Paddle records for each operator. It takes half the tracing time, unused."""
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


def save_program(prefix: Path, decoder: GraphDecoder, plan: SearchPlan, context: int | None, start: int | None) -> None:
    """Writes the program and its weights. `start` is an encoder-decoder's first token."""
    failures: list[Exception] = []
    # A dummy weight, so that even a Layer without weights gets the weights file that the predictor needs.
    zero = paddle.zeros([1], "int64")

    def generate(ids: Tensor, mask: Tensor, limits: Tensor, *sampling: Tensor) -> tuple[Tensor, Tensor]:
        search: Any = GraphBeamSearch(plan)
        seeds = paddle.zeros([1], "int64")
        if sampling:
            top_k, top_p, temperature, seeds = sampling
            search = GraphSampling(plan, temperature, top_k, top_p)
        return GraphLoop(decoder, search, context, start, plan.pad_token_id)(ids, mask, limits + zero, seeds)

    # Our own code needs no dy2static conversion.
    @paddle.jit.not_to_static
    def trace(*inputs: Tensor) -> tuple[Tensor, Tensor]:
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
            program = paddle.jit.to_static(_TracedLayer(trace), input_spec=[specs], full_graph=True, backend=None)
            # `jit.save` looks in the state dict for each tensor that the graph uses.
            for number, tensor in enumerate(program.forward.concrete_program.parameters[0]):
                add = program.register_buffer if type(tensor) is Tensor else program.add_parameter
                add(f"weight_{number}", tensor)
            paddle.jit.save(program, str(prefix))
        except Exception:
            # Paddle wraps the error in a long message and changes its type, so raise the original.
            if failures:
                raise failures[0] from failures[0].__cause__
            raise
