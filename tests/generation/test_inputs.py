"""Prompts in every form, and those that are refused."""

import numpy as np
import paddle
import pytest

from paddlegen.errors import InputError
from tests.support.calls import PROMPTS, assert_same, slow_texts, texts, tokens
from tests.support.references import padded

PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3, "no_repeat_ngram_size": 1}


@pytest.mark.parametrize(("side", "pad"), [("left", 2), ("right", 0), ("left", None)])
def test_padding_is_neither_read_nor_penalised(llama, slow_llama, strategy, side, pad):
    prompts, options = [[2, 40, 2, 6, 0, 13], [64], [35, 9, 2]], strategy | PENALTIES
    expected = slow_texts(slow_llama, prompts, **options)
    # None: the very token that the shortest row wants first.
    pad = expected[len(expected) // 3].tokens[0] if pad is None else pad
    assert_same(texts(llama, **padded(prompts, side, pad), pad_token_id=pad, **options), expected)


def test_embeddings_give_what_their_ids_give(llama, slow_llama, strategy):
    batch = padded(PROMPTS, "right")
    embeds = llama.get_input_embeddings()(batch["input_ids"])
    actual = texts(llama, inputs_embeds=embeds, attention_mask=batch["attention_mask"], **strategy)
    assert_same(actual, slow_texts(slow_llama, PROMPTS, **strategy))


def test_ids_beside_embeddings_serve_only_the_processors(one_llama):
    embeds = one_llama.get_input_embeddings()([PROMPTS[0]]).numpy()
    [plain] = tokens(one_llama, [PROMPTS[0]])
    other = [[plain[0]] * len(PROMPTS[0])]
    assert tokens(one_llama, other, inputs_embeds=embeds) == [plain]
    assert plain[0] not in tokens(one_llama, other, inputs_embeds=embeds, no_repeat_ngram_size=1)[0]


@pytest.mark.parametrize(
    "form",
    [
        lambda row: [row],
        lambda row: row,
        lambda row: (tuple(row),),
        lambda row: np.array([row], np.uint8),
        lambda row: paddle.to_tensor([row], "int32"),
        lambda row: [paddle.to_tensor(row)],
        lambda row: paddle.to_tensor([[token, 0] for token in row]).T[:1],
    ],
    ids=["lists", "flat", "tuples", "uint8", "int32", "list-of-tensors", "view"],
)
def test_forms_of_ids(one_llama, slow_llama, form):
    expected = slow_texts(slow_llama, PROMPTS[:1], max_new_tokens=4)
    assert_same(texts(one_llama, form(PROMPTS[0]), max_new_tokens=4), expected)


@pytest.mark.parametrize(
    "form",
    [
        lambda mask: mask.tolist(),
        lambda mask: mask.astype(bool),
        lambda mask: paddle.to_tensor(mask).astype("bfloat16"),
        lambda mask: (mask[:, None, None] - 1) * 1e4,
        lambda mask: np.tril(mask[:, None, None].repeat(mask.shape[1], 2)),
    ],
    ids=["lists", "bool", "bfloat16", "additive", "causal"],
)
def test_forms_of_masks(one_llama, slow_llama, form):
    batch = padded(PROMPTS, "left")
    actual = texts(one_llama, batch["input_ids"], attention_mask=form(batch["attention_mask"].numpy()), max_length=4)
    assert_same(actual, slow_texts(slow_llama, PROMPTS, max_new_tokens=4))


def test_ragged_lists_with_ragged_masks(one_llama):
    actual = tokens(one_llama, [[5, 0, 6], [8, 9]], attention_mask=[[1, 1, 1], [0, 1]])
    assert actual == tokens(one_llama, **padded([[5, 0, 6], [9]]))


@pytest.mark.parametrize(("end", "read"), [(2, [5, 6]), (9, [9, 5, 6]), ([2, 9], [9, 5, 6]), ([[3, 9]], [9, 5, 6])])
@pytest.mark.parametrize("others", [[], [[4]]], ids=["alone", "ragged"])
def test_without_a_mask_the_pad_id_is_padding_unless_it_is_an_end_token(one_llama, slow_llama, end, read, others):
    options = {"eos_token_id": end, "max_new_tokens": 5}
    actual = texts(one_llama, [[9, 5, 6], *others], pad_token_id=9, **options)
    assert_same(actual[:1], slow_texts(slow_llama, [read], **options))


def test_no_input_starts_from_bos(one_llama, slow_llama, strategy):
    assert_same(texts(one_llama, **strategy), slow_texts(slow_llama, [[1]], **strategy))


def test_the_end_of_the_context_stops_each_row(load_tiny, backend, slow_llama, strategy):
    model, options = load_tiny("llama", backend, max_position_embeddings=9), strategy | {"eos_token_id": None}
    expected = [slow_texts(slow_llama, [row], **options | {"max_new_tokens": min(9 - len(row), 6)}) for row in PROMPTS]
    assert_same(texts(model, PROMPTS, **options), [text for row in expected for text in row])


def test_a_prompt_that_fills_the_context_and_one_beyond_it(load_tiny):
    model = load_tiny("gpt2", n_positions=7)
    full, short = texts(model, PROMPTS[:2], eos_token_id=None)
    assert (full.tokens, full.reason, len(short.tokens)) == ([], "length", 6)
    with pytest.raises(InputError, match=r"8 tokens.* 7"):
        model.generate([[5] * 8])


def test_the_callers_tensors_stay_as_they_were(llama):
    batch = padded(PROMPTS)
    before = {name: tensor.tolist() for name, tensor in batch.items()}
    llama.generate(**batch, **PENALTIES, max_new_tokens=3)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == before


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": []}, "empty"),
        ({"input_ids": [[]]}, "empty"),
        ({"input_ids": [[5], []]}, "Row 1"),
        ({"input_ids": [[5, 6], [0, 0]]}, "Row 1.*padding"),
        ({"input_ids": [[5], [6]], "attention_mask": [[0], [1]]}, "Row 0.*padding"),
        ({"input_ids": [[5, 101]]}, "101.*vocabulary"),
        ({"input_ids": [[5], [-1, 5]]}, "-1.*vocabulary"),
        ({"input_ids": [[5, 2**70]]}, "input_ids must be integers"),
        ({"input_ids": [[5.0]]}, "integers"),
        ({"input_ids": [[[5]]]}, "shape"),
        ({"input_ids": "Hello"}, "tokenizer"),
        ({"input_ids": ["Hello", "you"]}, "tokenizer"),
        ({"input_ids": {"input_ids": [[5]]}}, r"\*\*batch"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 1, 1]]}, r"\[1, 3\].*\[1, 2\]"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1, 2]]}, "1 for a token"),
        ({"input_ids": [[5, 6], [7]], "attention_mask": [[1, 1], [0, 1]]}, "as long as"),
        ({"input_ids": [[5, 6]], "position_ids": [[0]]}, "position_ids"),
        ({"inputs_embeds": np.ones((1, 2, 59))}, "60.*59"),
        ({"inputs_embeds": np.ones((2, 60))}, "shape"),
        ({"inputs_embeds": "Hello"}, "inputs_embeds must be floats"),
        ({"inputs_embeds": np.ones((1, 2, 60)), "input_ids": [[5]]}, "shape"),
        ({"bos_token_id": None}, "bos_token_id"),
    ],
)
def test_refused_inputs(one_llama, inputs, cause):
    with pytest.raises(InputError, match=cause):
        one_llama.generate(**inputs, logits_processors=lambda ids, logits: pytest.fail("A step was taken."))


def test_an_encoder_decoders_context_bounds_both_sides(load_tiny):
    model = load_tiny("bart", max_position_embeddings=9)
    output = model.generate([[5] * 9], eos_token_id=None, forced_eos_token_id=None, return_dict_in_generate=True)
    assert (output.lengths, output.finish_reasons) == ([8], ["length"])
    for inputs in {"input_ids": [[5] * 10]}, {"input_ids": [[5]], "decoder_input_ids": [[5] * 10]}:
        with pytest.raises(InputError, match=r"1[01] tokens.* 9"):
            model.generate(**inputs)


@pytest.mark.parametrize("name", ["bart", "flan-t5"])
def test_an_encoder_takes_embeddings_under_every_strategy(load_tiny, name, strategy):
    model, ids = load_tiny(name), [[5, 9, 7, 3], [64, 3, 11, 8]]
    assert tokens(model, inputs_embeds=model.get_input_embeddings()(ids), **strategy) == tokens(model, ids, **strategy)
