"""Once a sequence is longer than 16 tokens, all of them use the long frequencies. The reference is `forward` on all."""

import numpy as np
import pytest

from paddlegen import LLM, AutoTokenizer
from tests.engine.models import write_chat_model
from tests.engine.test_scheduler import exactly

FAMILY = "phi3-longrope"


def test_each_step_has_the_logits_of_its_own_length(load_tiny, backend):
    model, prompts = load_tiny(FAMILY, backend), [list(range(3, 16)), list(range(20, 39)), [7]]
    output = model.generate(prompts, **exactly(6), eos_token_id=[], output_scores=True, return_dict_in_generate=True)
    for row, (prompt, tokens) in enumerate(zip(prompts, output.sequences.tolist(), strict=True)):
        for step, scores in enumerate(output.scores):
            logits = model([prompt + tokens[:step]]).logits.numpy()[0, -1]
            np.testing.assert_allclose(np.diff(scores.numpy()[row]), np.diff(logits), atol=2e-4)
    # The reference itself depends on the length.
    short, long = (model([list(range(3, 3 + length))]).logits.numpy()[0, 10] for length in (16, 17))
    assert np.abs(short - long).max() > 0.01


@pytest.mark.parametrize("name", ["beams", "lookup", "draft"])
def test_requests_cross_the_boundary_with_the_tokens_of_decoding_without_a_cache(bench, name):
    bench = bench(60, FAMILY, overrides={"original_max_position_embeddings": 40})
    options = {"num_return_sequences": 3, "suppress_tokens": None, "vocab_limit": 800, "eos_token_id": []}
    options |= {
        "beams": {"num_beams": 3},
        "lookup": {"prompt_lookup_num_tokens": 6, "temperature": 0.3, "seed": 1},
        "draft": {"assistant_model": bench.model, "temperature": 1.0, "seed": 1, "repetition_penalty": 1.3},
    }[name]
    requests = [bench.add(([5, 6, 7] * 20)[:length], max_new_tokens=24, **options) for length in (20, 33, 40, 41)]
    bench.finish()
    for request in requests:
        bench.check_alone(*request, use_cache=False)
    bench.check_no_block_is_lost()


def test_prefixes_of_short_and_long_sequences_are_kept_apart(bench):
    bench, ids = bench(60, FAMILY, overrides={"original_max_position_embeddings": 40}), list(range(3, 53))
    assert [bench.run(ids[:n], max_new_tokens=1).cached_tokens for n in (40, 41, 35, 50)] == [0, 0, 32, 32]


@pytest.mark.parametrize("given", ["ids", "embeds", "positions"])
def test_a_past_is_recomputed_when_it_crosses_the_boundary(load_tiny, given):
    model, ids = load_tiny(FAMILY), np.arange(3, 21)[None]
    inputs = {
        "ids": {"input_ids": ids},
        "embeds": {"inputs_embeds": np.random.default_rng(0).normal(size=(1, 18, 60)).astype(np.float32)},
        "positions": {"input_ids": ids, "position_ids": 2 * np.arange(18)[None]},
    }[given]
    past = None
    for start, stop in (0, 5), (5, 8), (8, 16), (16, 17), (17, 18):
        new = {name: value[:, start:stop] for name, value in inputs.items()}
        output = model(**new, past_key_values=past, use_cache=True, output_hidden_states=True)
        whole = model(**{name: value[:, :stop] for name, value in inputs.items()})
        np.testing.assert_allclose(output.logits.numpy(), whole.logits.numpy()[:, start:], atol=1e-4)
        past = output.past_key_values


def test_each_continuation_is_scored_for_its_whole_length(load, tmp_path):
    folder = write_chat_model(tmp_path, FAMILY)
    llm, ids = LLM(load(folder), tokenizer=AutoTokenizer.from_pretrained(folder)), list(range(3, 13))
    targets = [list(range(30, 30 + count)) for count in (7, 6, 20, 1)]
    losses = [llm.model([ids + each], labels=[[-100] * 10 + each]).loss.item() * len(each) for each in targets]
    assert [-score.logprob for score in llm.score(ids, targets)] == pytest.approx(losses, rel=1e-4)
