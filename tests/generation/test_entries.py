"""PaddleNLP's lower-level methods, called as its `generate` calls them."""

import paddle
import pytest

from paddlegen.errors import InputError
from paddlegen.generation import BeamSearchScorer, MinLengthLogitsProcessor
from tests.support.calls import COMMON_ENDS, STRATEGIES, slow_texts
from tests.support.references import through_end

PROMPTS = [[11, 50, 7], [35, 9, 81]]
OPTIONS = {"max_new_tokens": 7, "eos_token_id": COMMON_ENDS, "min_new_tokens": 2, "repetition_penalty": 1.5}


@pytest.fixture
def model(load_tiny):
    model = load_tiny()
    # None of this may reach the methods.
    model.generation_config.update(num_beams=5, no_repeat_ngram_size=1, forced_bos_token_id=9, top_k=2, max_length=2)
    return model


@pytest.fixture
def check(slow_llama):
    def check(result, **options):
        expected = slow_texts(slow_llama, PROMPTS, **OPTIONS | options)
        assert [through_end(row, COMMON_ENDS) for row in result[0].tolist()] == [text.tokens for text in expected]
        assert result[1].flatten().tolist() == pytest.approx([text.score for text in expected], abs=1e-4)

    return check


def processors(model, **options):
    return model.get_logits_processor(5, 10, COMMON_ENDS, repetition_penalty=1.5, **options)


def test_greedy_search(model, check):
    ids = paddle.to_tensor(PROMPTS)
    check(model.greedy_search(ids, processors(model, forced_eos_token_id=4), 10, 0, COMMON_ENDS), forced_eos_token_id=4)


def test_sample(model, check):
    result = model.sample(paddle.to_tensor(PROMPTS), processors(model), 10, 0, COMMON_ENDS, None, 0.9, 2.0, seed=4)
    check(result, do_sample=True, seed=4, top_k=0, top_p=0.9, temperature=2.0)


def test_sample_d2s_takes_tensors(model, check):
    ids, positions = paddle.to_tensor(PROMPTS), paddle.arange(3).expand([2, 3])
    limit, top_k = paddle.to_tensor([7]), paddle.to_tensor([1])
    check(model.sample_d2s(ids, paddle.ones_like(ids), positions, processors(model), limit, 0, COMMON_ENDS, top_k))


def test_beam_search(model, check):
    ids, keywords = model.expand_inputs_for_generation(paddle.to_tensor(PROMPTS), 3, paddle.ones([2, 3]))
    scorer = BeamSearchScorer(2, 10, 3, 0.5, num_beam_hyps_to_keep=2)
    result = model.beam_search(ids, scorer, processors(model), 10, 0.2, 0, COMMON_ENDS, **keywords)
    check(result, **STRATEGIES["beams"], length_penalty=0.5, diversity_rate=0.2)
    with pytest.raises(InputError, match="3 times"):
        model.beam_search(ids[:2], scorer, None, 10, 0.0, 0, 2)


def test_group_beam_search(model, check):
    ids, _ = model.expand_inputs_for_generation(paddle.to_tensor(PROMPTS), 4)
    scorer = BeamSearchScorer(2, 10, 4, num_beam_hyps_to_keep=3, num_beam_groups=2)
    chain = processors(model, num_beams=4, num_beam_groups=2, diversity_rate=0.7)
    check(model.group_beam_search(ids, scorer, chain, 10, 0, COMMON_ENDS), **STRATEGIES["groups"])


def test_an_encoders_output_with_the_decoders_ids(load_tiny):
    model = load_tiny("t5")
    encoded = model.get_encoder()(PROMPTS)
    ids, _ = model.greedy_search(paddle.zeros([2, 1], "int64"), None, 6, 0, 1, encoder_output=encoded)
    assert ids.tolist() == model.generate(PROMPTS, max_new_tokens=5)[0].tolist()


def test_a_given_processor_takes_the_place_of_its_twin(model):
    own = MinLengthLogitsProcessor(9, 2)
    assert [each is own for each in processors(model, logits_processors=[own])] == [False, True]
