"""What `generate` returns."""

import numpy as np
import paddle
import pytest

from tests.support import slow
from tests.support.calls import COMMON_ENDS, PROMPTS, slow_texts
from tests.support.references import new_tokens, padded


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_pair_with_and_without_the_prompts(one_llama, slow_llama, strategy, side):
    batch, options = padded(PROMPTS, side), strategy | {"eos_token_id": COMMON_ENDS, "max_new_tokens": 12}
    rows = [text.tokens for text in slow_texts(slow_llama, PROMPTS, **options)]
    rows = [row + [99] * (max(map(len, rows)) - len(row)) for row in rows]
    ids, scores = one_llama.generate(**batch, **options, pad_token_id=99)
    assert (ids.tolist(), ids.dtype, scores.shape, scores.dtype) == (rows, paddle.int64, [len(rows), 1], paddle.float32)
    whole, _ = one_llama.generate(**batch, **options, pad_token_id=99, trunc_input=False)
    assert whole.tolist() == np.hstack([batch["input_ids"].numpy().repeat(len(rows) // 3, 0), rows]).tolist()


def test_the_prompts_of_ragged_lists_embeddings_and_a_decoder(one_llama, load_tiny):
    options = {"trunc_input": False, "max_new_tokens": 1, "forced_bos_token_id": 9}
    assert one_llama.generate([[5, 6], [7]], **options, pad_token_id=2)[0].tolist() == [[5, 6, 9], [2, 7, 9]]
    assert one_llama.generate(inputs_embeds=np.ones((1, 3, 60)), **options)[0].tolist() == [[9]]
    assert load_tiny("bart").generate([[5, 6]], **options, forced_eos_token_id=None)[0].tolist() == [[2, 9]]


def test_log_probabilities_alternatives_and_scores_of_each_step(llama, slow_llama, strategy):
    options = strategy | {"eos_token_id": COMMON_ENDS, "repetition_penalty": 1.4}
    out = llama.generate(PROMPTS, **options, return_dict_in_generate=True, output_scores=True, top_logprobs=3)
    count, beams = options.get("num_return_sequences", 1), "num_beams" in options
    for index, new in enumerate(new_tokens(out)):
        prompt = PROMPTS[index // count]
        for step, token in enumerate(new):
            scores = out.scores[step].numpy()[out.beam_indices.numpy()[index, step] if beams else index]
            if "num_beam_groups" not in options:
                logits = slow_llama(prompt + new[:step])
                close(
                    scores, slow.processed(slow.log_softmax(logits) if beams else logits, prompt, new[:step], options)
                )
            logprobs = scores if beams else slow.log_softmax(scores)
            close(out.token_logprobs.numpy()[index, step], logprobs[token])
            assert out.top_token_ids.numpy()[index, step].tolist() == np.argsort(-logprobs)[:3].tolist()
            close(out.top_logprobs.numpy()[index, step], -np.sort(-logprobs)[:3])
        assert not out.token_logprobs.numpy()[index, len(new) :].any()


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}], ids=str)
def test_hidden_states_and_attentions_are_those_of_forward(llama, search):
    traces = {"output_hidden_states": True, "output_attentions": True}
    out = llama.generate(PROMPTS, **search, **traces, max_new_tokens=3, return_dict_in_generate=True)
    for index, (prompt, new) in enumerate(zip(PROMPTS, new_tokens(out), strict=True)):
        whole = llama([prompt + new], **traces)
        for step in range(3):
            row = int(out.beam_indices[index, step]) if search else index
            end, count = len(prompt) + step, 1 if step else len(prompt)
            for actual, expected in zip(out.hidden_states[step], whole.hidden_states, strict=True):
                close(actual.numpy()[row, -count:], expected.numpy()[0, end - count : end])
            for actual, expected in zip(out.attentions[step], whole.attentions, strict=True):
                close(actual.numpy()[row, :, -count:, -end:], expected.numpy()[0, :, end - count : end, :end])


def test_fields_by_name_and_position(one_llama):
    out = one_llama.generate([[5]], max_new_tokens=2, return_dict_in_generate=True)
    assert out["sequences"] is out[0] is out.sequences
    assert list(dict(out)) == ["sequences", "sequence_scores", "finish_reasons", "lengths", "token_logprobs"]
    assert "scores" not in out


def test_everything_asked_of_no_steps(one_llama, strategy):
    asked = {"output_scores": True, "output_attentions": True, "top_logprobs": 2, "return_dict_in_generate": True}
    out = one_llama.generate([[5]], **strategy | {"max_new_tokens": 0}, **asked)
    assert (out.scores, out.attentions, out.top_logprobs.shape[1:], set(out.lengths)) == ((), (), [0, 2], {0})
