"""The optional inputs and outputs of a decoder's `forward`, against transformers."""

import numpy as np
import paddle
import pytest

from tests.support.references import Reference, padded, unpadded
from tests.support.tiny import tiny_weights

NAMES = ["llama", "llama-rope-yarn", "cohere-qk-norm", "qwen2", "qwen3", "ernie4_5", "mistral", "gpt2"]
NAMES += ["granitemoe", "deepseek_v3", "qwen3_5", "gemma2"]

pytestmark = pytest.mark.parametrize("reference", [Reference(f"transformers/tiny/{name}") for name in NAMES], ids=str)


@pytest.fixture
def model(recorded_model, reference, backend):
    return recorded_model(reference, backend)


@pytest.mark.parametrize("side", ["left", "right"])
def test_hidden_states_and_attentions(model, reference, side):
    batch = padded(reference.prompts, side)
    out = model(**batch, output_hidden_states=True, output_attentions=True)
    real = batch["attention_mask"].numpy()[0] == 1
    reference.assert_close([states.numpy()[0, real] for states in out.hidden_states], reference.arrays["hidden_states"])
    attentions = np.stack([weights.numpy()[0][:, real] for weights in out.attentions])
    reference.assert_close(attentions[..., real], reference.arrays["attentions"])
    assert not attentions[..., ~real].any()
    reference.assert_logits(out.logits.numpy()[0, real], 0)


def test_only_logits_come_unasked(model, reference):
    out = model(paddle.to_tensor(reference.prompts[:1]))
    reference.assert_logits(out.logits.numpy()[0], 0)
    assert (out.loss, out.hidden_states, out.attentions) == (None, None, None)


def test_position_ids(model, reference):
    positions = paddle.to_tensor([reference.record["position_ids"]])
    logits = model(**padded(reference.prompts[:1]), position_ids=positions).logits
    reference.assert_close(logits.numpy()[0], reference.arrays["logits_at_positions"])


def test_inputs_embeds(model, reference):
    weights = tiny_weights(reference.record["tiny"])
    table = weights.get("model.embed_tokens.weight", weights.get("transformer.wte.weight"))
    if reference.record["tiny"] == "gemma2":
        table = table * np.float32(60**0.5)  # Gemma's scale is part of the lookup, unlike Granite's multiplier
    batch = padded(reference.prompts, "left")
    embeddings = paddle.to_tensor(table[batch["input_ids"].numpy()])
    out = model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"])
    for index, logits in enumerate(unpadded(out.logits, batch["attention_mask"])):
        reference.assert_logits(logits, index)


@pytest.mark.parametrize("cuts", [[1, 2, 3], [16, 17, 36]], ids=str)
def test_a_cache_continues_a_prompt(model, reference, cuts):
    pieces, cache = [], None
    for piece in np.split(np.array(reference.prompts[2:]), cuts, axis=1):
        out = model(paddle.to_tensor(piece), past_key_values=cache, use_cache=True)
        pieces.append(out.logits.numpy()[0])
        cache = out.past_key_values
    reference.assert_logits(np.concatenate(pieces), 2)


def test_a_cache_continues_a_padded_batch(model, reference):
    batch = padded([reference.prompts[0], reference.prompts[2]], "left")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    first = model(ids[:, :-3], attention_mask=mask[:, :-3], use_cache=True)
    # As in transformers, the mask covers the cached tokens too.
    rest = model(ids[:, -3:], attention_mask=mask, past_key_values=first.past_key_values)
    rows = unpadded(paddle.concat([first.logits, rest.logits], axis=1), mask)
    reference.assert_logits(rows[0], 0)
    reference.assert_logits(rows[1], 2)


def test_later_calls_leave_earlier_outputs_alone(model, reference):
    out = model(**padded(reference.prompts[:1]), output_hidden_states=True)
    model(**padded([reference.prompts[0][::-1]]), output_hidden_states=True)
    reference.assert_logits(out.logits.numpy()[0], 0)
    reference.assert_close([states.numpy()[0] for states in out.hidden_states], reference.arrays["hidden_states"])
