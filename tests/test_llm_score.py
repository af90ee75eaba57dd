"""`LLM.score`, against the logits of one plain forward pass."""

from dataclasses import make_dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from paddlegen import LLM, AutoTokenizer, GenerationConfig, LlamaForCausalLM
from paddlegen.engine.runner import ModelRunner
from paddlegen.errors import ContextLengthError, InputError
from tests.engine.models import user, write_chat_model

PROMPT = list(range(300, 340))
TARGETS = [[7], [9, 8, 7], list(range(400, 440))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("scored"), max_position_embeddings=700)


@pytest.fixture(scope="module")
def llm(folder, load):
    return LLM(folder, batch_size=4)


def check(score, model, prompt, target):
    if model.config.is_encoder_decoder:
        logits = model([prompt], labels=[target]).logits[0]
    else:
        logits = model([prompt + target[:-1]]).logits[0, len(prompt) - 1 :]
    wanted = log_softmax(logits.numpy(), -1)[range(len(target)), target]
    assert score.token_ids == target
    assert_allclose(score.token_logprobs, wanted, atol=1e-4)
    assert score.logprob == pytest.approx(wanted.sum(), abs=1e-3)
    assert score.is_greedy == (logits.argmax(-1).tolist() == target)


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
def test_each_continuation_gets_the_models_own_log_probabilities(tmp_path, load, backend, family):
    llm = LLM(write_chat_model(tmp_path, family), backend=backend)
    for score, target in zip(llm.score(PROMPT, TARGETS), TARGETS, strict=True):
        check(score, llm.model, PROMPT, target)


def test_a_long_continuation_has_the_same_bits_alone_and_among_many(llm):
    long = [300 + 7 * at % 290 for at in range(600)]
    alone = llm.score(PROMPT, long)
    check(alone, llm.model, PROMPT, long)
    assert llm.score(PROMPT, [*TARGETS, *TARGETS, long])[-1] == alone


def test_the_greedy_continuation_is_marked(llm):
    greedy = llm.generate(PROMPT, max_new_tokens=5, suppress_tokens=None, vocab_limit=800).token_ids
    scores = llm.score(PROMPT, [greedy, greedy[:2], [*greedy[:-1], greedy[-1] - 1]])
    assert [each.is_greedy for each in scores] == [True, True, False]


def test_the_prompt_is_computed_once(folder, load, monkeypatch):
    counts, forward = [], ModelRunner.forward

    def counting(runner, spans):
        counts.extend(span.stop - span.sequence.computed for span in spans)
        return forward(runner, spans)

    monkeypatch.setattr(ModelRunner, "forward", counting)
    LLM(folder).score(PROMPT, TARGETS)
    assert sum(counts) == len(PROMPT) + sum(len(target) - 1 for target in TARGETS)


def test_a_text_is_tokenized_with_its_continuation(llm):
    tokenizer = llm.tokenizer
    prompt, whole = tokenizer.encode("It is"), tokenizer.encode("It is the end")
    score = llm.score("It is", " the end")
    check(score, llm.model, prompt, whole[len(prompt) :])
    assert llm.score("It is ", ["the end", "x"])[0] == score
    asked = tokenizer.apply_chat_template([user("Which?")], add_generation_prompt=True)
    check(
        llm.score([user("Which?")], "the end"), llm.model, asked, tokenizer.encode("the end", add_special_tokens=False)
    )


def test_message_objects_and_the_templates_variables(llm):
    message, variables = make_dataclass("Message", ["role", "content"])("user", "Which?"), {"hurry": True}
    asked = llm.tokenizer.apply_chat_template([user("Which?")], add_generation_prompt=True, **variables)
    check(llm.score([message], [7, 8], chat_template_kwargs=variables), llm.model, asked, [7, 8])
    assert "".join(llm.stream([message], max_new_tokens=3)) == llm.chat([message], max_new_tokens=3).text


def test_a_model_with_its_own_forward(folder, load):
    class Doubled(LlamaForCausalLM):
        def forward(self, input_ids):
            return super().forward(input_ids).logits * 2

    llm, targets = LLM(Doubled.from_pretrained(folder), tokenizer=AutoTokenizer.from_pretrained(folder)), TARGETS[:2]
    for score, target in zip(llm.score(PROMPT, targets), targets, strict=True):
        logits = 2 * load(folder)([PROMPT + target[:-1]]).logits[0, len(PROMPT) - 1 :].numpy()
        assert_allclose(score.token_logprobs, log_softmax(logits, -1)[np.arange(len(target)), target], atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "continuations", "error", "message"),
    [
        ("", ["a"], InputError, "prompt is empty"),
        ("a", ["b", ""], InputError, "Continuation 1 is empty"),
        ("a", [None], InputError, "text or a list of ids"),
        ("a", [[5], [5, 800]], InputError, "800"),
        ([5], [5] * 701, ContextLengthError, "700"),
    ],
)
def test_refusals(llm, prompt, continuations, error, message):
    with pytest.raises(error, match=message):
        llm.score(prompt, continuations)
    assert llm.score("a", []) == []


def test_a_checkpoints_limit_on_generated_texts_does_not_bound_a_scored_one(llm, monkeypatch):
    wanted = llm.score(PROMPT, TARGETS)
    monkeypatch.setattr(llm.model, "generation_config", GenerationConfig(max_total_length=len(PROMPT) - 1))
    assert llm.score(PROMPT, TARGETS) == wanted
