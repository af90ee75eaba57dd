"""The compiled program, against the same blocks run by Python one layer at a time."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddlegen import PaddlegenWarning
from paddlegen.backends.native import runtime
from paddlegen.backends.operations import FusedLinear
from paddlegen.backends.program import OUTPUTS, PythonLayer
from paddlegen.layers import stack
from paddlegen.models.llama import LlamaBlock
from tests.support.tiny import TINY

OPTIONS = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
PROMPTS = [[5, 9, 7, 3, 8, 6, 4], [4], [7, 7, 9]]


@pytest.fixture
def native(load_tiny, pytestconfig):
    if pytestconfig.getoption("device") != "cpu":
        pytest.skip("the native kernels run on a CPU")
    return lambda name="llama", **changes: load_tiny(name, "native", **changes)


def scores_of(model):
    return np.stack([step.numpy() for step in model.generate(PROMPTS, eos_token_id=[], **OPTIONS).scores])


def scores_in_python(load, monkeypatch):
    """Of a model whose blocks get real tensors, so that Paddle's operators add and scale them."""
    call = stack._call_block

    def refuse_tracing(block, sharding, batch, x):
        assert batch is not None
        return call(block, sharding, batch, x)

    with monkeypatch.context() as patch, pytest.warns(PaddlegenWarning, match="runs in Python"):  # noqa: PT031
        patch.setattr(stack, "_call_block", refuse_tracing)
        return scores_of(load())


def calls_for_each_step(generate, monkeypatch):
    """How often one more token enters the C++ extension."""
    calls, run = [], runtime.kernels.run
    with monkeypatch.context() as patch:
        patch.setattr(runtime.kernels, "run", lambda *given: calls.append(1) or run(*given))
        generate(4)
        few = len(calls)
        generate(14)
    return (len(calls) - 2 * few) / 10


def prompt_program(model):
    decoder = model._network.decoder
    return decoder.program(stack.ProgramForm(model._network.mesh.sharding(), selects=True))


@pytest.mark.parametrize("name", TINY)
def test_every_family_is_compiled_to_the_same_bits(native, name, monkeypatch):
    model = native(name)
    assert not any(isinstance(each.operation, PythonLayer) for each in prompt_program(model).instructions)
    assert_array_equal(scores_of(model), scores_in_python(lambda: native(name), monkeypatch))


@pytest.mark.parametrize("name", ["llama", "cohere"])
@pytest.mark.parametrize("layers", [1, 2])
def test_rows_that_nobody_wants_are_dropped_without_a_trace(native, name, layers):
    model = native(name, num_hidden_layers=layers)
    linears = [each for each in prompt_program(model).instructions if isinstance(each.operation, FusedLinear)]
    # The last attention's output projection, the MLP's last linear, and the head.
    assert sum(each.output.rows == OUTPUTS for each in linears) >= 3
    for prompt, scores in zip(PROMPTS, scores_of(model)[0], strict=True):
        assert_array_equal(scores, model([prompt]).logits[0, -1].numpy())


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "top_logprobs": 3, "bad_words_ids": [[7, 8]]}],
    ids=["greedy", "sampled"],
)
def test_a_step_is_one_call_for_the_forward_pass_and_one_for_the_sampler(native, name, options, monkeypatch):
    model = native(name)

    def generate(count):
        model.generate(PROMPTS, max_new_tokens=count, eos_token_id=[], return_dict_in_generate=True, **options)

    assert calls_for_each_step(generate, monkeypatch) == 2


def test_a_block_with_a_norm_a_scale_and_an_add_after_its_attention_stays_in_the_one_call(native, monkeypatch):
    plain, build = scores_of(native()), LlamaBlock.__init__

    def init(block, attention, mlp):
        build(block, attention, mlp)
        block.after_attention = attention._qkv.norm

    def call(block, x, context):
        x = x + 0.3 * block.after_attention(block.attention(x, context, None))
        return block.mlp(x, context, x)

    monkeypatch.setattr(LlamaBlock, "__init__", init)
    monkeypatch.setattr(LlamaBlock, "__call__", call)
    model = native()
    assert calls_for_each_step(lambda n: model.generate(PROMPTS, max_new_tokens=n, eos_token_id=[]), monkeypatch) == 2
    assert_allclose(scores_of(model), scores_in_python(native, monkeypatch), atol=1e-5)
    assert not np.allclose(scores_of(model), plain)


@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: -x, lambda x: x - np.float32(0.5) * x, lambda x: x / 4])
def test_arithmetic_in_a_block_is_compiled(native, monkeypatch, change):
    plain, call = scores_of(native()), LlamaBlock.__call__
    monkeypatch.setattr(LlamaBlock, "__call__", lambda block, x, context: change(call(block, x, context)))
    changed = scores_of(native())
    assert_array_equal(changed, scores_in_python(native, monkeypatch))
    assert not np.allclose(changed, plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, context: paddle.tanh(x),
        lambda x, context: x if x.shape[0] > 3 else -x,
        lambda x, context: x if context.batch.tokens > 3 else -x,
        lambda x, context: x if x.sum() > 0 else -x,
    ],
)
def test_a_block_with_operators_of_its_own_runs_as_written_and_warns_once(native, monkeypatch, change):
    plain, call = scores_of(native()), LlamaBlock.__call__
    monkeypatch.setattr(LlamaBlock, "__call__", lambda block, x, context: change(call(block, x, context), context))
    with pytest.warns(PaddlegenWarning, match="LlamaBlock does more .* slower") as warnings:
        changed = scores_of(native())
    assert len(warnings) == 1
    assert_array_equal(changed, scores_in_python(native, monkeypatch))
    assert not np.allclose(changed, plain)
