"""`echo`, as evaluation harnesses use it."""

import pytest


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_the_prompts_tokens_come_first_with_their_log_probabilities(client, llm, max_tokens):
    prompts = [[300, 301, 302, 303] * 80, [310], [320, 321]]
    answer = client.completions.create(model="", prompt=prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        made = llm.generate(ids, max_new_tokens=max_tokens)
        scored = llm.score(ids[:1], ids[1:]).token_logprobs if ids[1:] else []
        logprobs = choice.logprobs
        assert logprobs.token_logprobs == [None, *scored, *made.token_logprobs]
        assert choice.text == llm.tokenizer.decode(ids) + made.text
        assert [top and len(top) in (2, 3) for top in logprobs.top_logprobs] == [None] + [True] * (
            len(scored) + max_tokens
        )
        assert len(logprobs.tokens) == len(logprobs.text_offset) == len(ids) + max_tokens
    assert answer.usage.completion_tokens == 3 * max_tokens


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_text_comes_back_as_it_was_sent_streamed_or_not(client, llm, logprobs):
    prompt = " It is  北京\r\nnot the end"
    fields = {"model": "", "prompt": prompt, "echo": True, "logprobs": logprobs, "max_tokens": 3, "n": 2, "seed": 1}
    texts = [
        prompt + each.text
        for each in llm.generate(prompt, max_new_tokens=3, num_return_sequences=2, seed=1, do_sample=True)
    ]
    choices, streamed = client.completions.create(**fields).choices, ["", ""]
    for chunk in client.completions.create(**fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in choices] == streamed == texts
    if logprobs is not None:
        found = choices[0].logprobs
        assert found.text_offset[found.tokens.index(" the")] == prompt.index(" the")
        assert found.text_offset[len(llm.tokenizer.encode(prompt))] == len(prompt)
