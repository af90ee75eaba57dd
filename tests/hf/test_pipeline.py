"""`pipeline`, against the `generate` that it wraps."""

import functools
from pathlib import Path

import pytest

import paddlegen
from paddlegen import hf
from paddlegen.errors import InputError, OptionError

FOLDER = Path(__file__).parents[1] / "releases/d471085/stored/llama"
ASK = [{"role": "user", "content": "ab"}]


@pytest.fixture
def pipe():
    pipe = hf.pipeline("text-generation", FOLDER, max_new_tokens=6, seed=3)
    pipe.model.generation_config = hf.GenerationConfig()
    return pipe


def continued(pipe, ids, **options):
    rows = pipe.model.generate([ids], attention_mask=[[1] * len(ids)], max_new_tokens=6, seed=3, **options)
    return pipe.tokenizer.batch_decode(rows[:, len(ids) :], skip_special_tokens=True)


def texts(results):
    return [result["generated_text"] for result in results]


def test_it_samples_at_its_own_temperature_unless_the_call_or_the_checkpoint_chooses(pipe):
    plain = functools.partial(continued, pipe, pipe.tokenizer.encode("ab"))
    samples, greedy = plain(do_sample=True, temperature=0.7, num_return_sequences=8), plain()
    assert samples != plain(do_sample=True, num_return_sequences=8)
    assert texts(pipe("ab", num_return_sequences=8)) == ["ab" + text for text in samples]
    assert texts(pipe("ab", return_full_text=False, do_sample=False)) == greedy != samples[:1]
    assert texts(pipe("ab", return_full_text=False, num_beams=2)) == plain(num_beams=2)
    pipe.model.generation_config.do_sample = False
    assert texts(pipe("ab", return_full_text=False)) == greedy


def test_a_chat_gets_a_new_message_or_a_longer_last_one(pipe):
    render, started = pipe.tokenizer.apply_chat_template, [*ASK, {"role": "assistant", "content": "c"}]
    [answer] = continued(pipe, render(ASK, add_generation_prompt=True))
    assert texts(pipe(ASK, do_sample=False)) == [[*ASK, {"role": "assistant", "content": answer}]]
    [rest] = continued(pipe, render(started, continue_final_message=True))
    assert texts(pipe(started, do_sample=False)) == [[*ASK, {"role": "assistant", "content": "c" + rest}]]


def test_a_batch_gives_what_its_prompts_give_alone(pipe):
    prompts = ["a", ASK, "abc abc"]
    alone = [pipe(prompt, num_return_sequences=2) for prompt in prompts]
    assert pipe(iter(prompts), batch_size=2, num_return_sequences=2) == alone


def test_refusals(pipe):
    with pytest.raises(OptionError, match="only pipeline is 'text-generation'"):
        hf.pipeline("summarization", FOLDER)
    with pytest.raises(OptionError, match=r"model from paddlegen\.hf"):
        hf.pipeline("text-generation", paddlegen.AutoModelForCausalLM.from_pretrained(FOLDER), tokenizer=FOLDER)
    with pytest.raises(OptionError, match="so quantize cannot take effect"):
        hf.pipeline("text-generation", pipe.model, tokenizer=FOLDER, model_kwargs={"quantize": "int8"})
    with pytest.raises(InputError, match="not 5"):
        pipe(5)
