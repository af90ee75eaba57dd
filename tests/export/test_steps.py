"""An export that is run step by step: streams, stop strings and `LLM`."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from paddlegen import LLM, ExportedModel
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import InputError, OptionError
from paddlegen.export.manifest import Manifest
from paddlegen.export.predictor import program_inputs
from tests.engine.models import PORT, user, write_chat_model
from tests.export.comparing import PROMPTS, assert_same, calls, eager, run_bare
from tests.export.test_writer import FirstTokenBonus
from tests.parallel.cases import Collector


@pytest.fixture(scope="module", params=["paddle", "native"])
def pair(request):
    """An export and its model."""
    names = ("llama_export", "llama") if request.param == "paddle" else ("native_export", "int8_llama")
    prefix, model = map(request.getfixturevalue, names)
    return ExportedModel(prefix), model


def test_a_streamer_gets_what_the_models_does(pair):
    call = {"do_sample": True, "temperature": 9.0, "top_k": 0, "seed": list(range(12)), "max_new_tokens": 99}
    own, wanted = Collector(), Collector()
    assert_same(
        *(each.generate(PROMPTS * 3, streamer=to, **call) for each, to in zip(pair, (own, wanted), strict=True))
    )
    assert own.steps == wanted.steps
    assert len(own.steps) > 20


def test_a_refusal_ends_the_stream(pair):
    streamer = Collector()
    with pytest.raises(InputError, match="outside the vocabulary"):
        pair[0].generate([[101]], streamer=streamer)
    assert streamer.steps == ["end"]


def test_stop_strings_use_the_exports_tokenizer(pair):
    exported, model = pair
    call = {"stop_strings": f"w{int(model.generate(PROMPTS[1])[0][0, 3])}", "return_dict_in_generate": True}
    own, wanted = exported.generate(PROMPTS, **call), model.generate(PROMPTS, **call, tokenizer=exported.tokenizer)
    assert_same(own[:2], wanted[:2])
    assert own.finish_reasons == wanted.finish_reasons
    assert own.finish_reasons[1] == "stop"


def test_a_step_writes_into_the_cache_that_it_was_given(pair):
    predictor, inputs = pair[0]._predictor, program_inputs([Prompt(0, [5, 6, 7], limit=20)])
    state = predictor.advance(inputs, predictor.advance(inputs))
    before = state["cache.1"].numpy()
    assert predictor.advance(inputs, state)["cache.1"].data_ptr() == state["cache.1"].data_ptr()
    assert (state["cache.1"].numpy() != before).any()


def test_callers_of_an_llm_keep_their_own_caches(pair):
    exported, model = pair
    llm, plain = LLM(exported, batch_size=3), LLM(model, tokenizer=exported.tokenizer)
    options = [
        {},
        {"temperature": 2.0, "seed": 1, "num_return_sequences": 3},
        {"repetition_penalty": 2.0, "max_new_tokens": 7},
        {"temperature": 1.0, "seed": 2, "min_new_tokens": 9, "top_logprobs": 2},
    ]
    with ThreadPoolExecutor(4) as pool:
        for own, answers in zip(options, pool.map(lambda own: llm.generate(PROMPTS, **own), options), strict=True):
            wanted = plain.generate(PROMPTS, **own)
            assert [each.text for each in answers] == [each.text for each in wanted]
            assert [each.score for each in answers] == pytest.approx([each.score for each in wanted], abs=1e-4)
    assert "".join(llm.stream("w5 w6")) == plain.generate("w5 w6").text
    scores = [[score.logprob for score in each.score([5, 6], [[7, 8, 9], [10]])] for each in (llm, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_what_an_llm_on_an_export_refuses(llama_export, llama):
    for name, value in {"quantize": "int8", "cache_bytes": 1 << 20, "assistant_model": llama}.items():
        with pytest.raises(OptionError, match=f"{name} does not apply to an export"):
            LLM(llama_export, **{name: value})
    llm = LLM(llama_export)
    for name, value in {"num_beams": 2, "prompt_lookup_num_tokens": 3, "assistant_model": llama}.items():
        with pytest.raises(OptionError, match=name):
            llm.generate("w5", **{name: value})


def test_format_1_cannot_be_run_in_steps(copied):
    kept = json.loads(Path(__file__).with_name("format-1.manifest.json").read_text())
    checksums = {ending: Manifest.read(copied).crc32[ending] for ending in ("json", "pdiparams")}
    Path(f"{copied}.manifest.json").write_text(json.dumps({**kept, "crc32": checksums}))
    exported = ExportedModel(copied)
    with pytest.raises(OptionError, match=r"streamer needs .* export the model again"):
        exported.generate(PROMPTS, streamer=Collector())
    with pytest.raises(OptionError, match=r"LLM needs .* export the model again"):
        LLM(exported)


@pytest.mark.slow
def test_a_stock_program_is_resumed_without_paddlegen(llama, llama_export, tmp_path):
    asked = calls(False)
    answers = run_bare(tmp_path, {str(llama_export): [{**call, "steps": 3} for call in asked]})[str(llama_export)]
    for call, answer in zip(asked, answers, strict=True):
        assert_same(answer, eager(llama, {}, call))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kernels"), [("t5", "paddle"), ("qwen3_5", "native")])
def test_a_beam_export_takes_any_search_and_a_grammar(load, tmp_path, family, kernels):
    folder = write_chat_model(tmp_path / "model", family, with_bytes=True)
    load(folder, seq2seq=family == "t5").to_static(tmp_path / "out", {"num_beams": 2}, kernels)
    llm, plain, messages = LLM(tmp_path / "out"), LLM(folder), [[user("one")], [user("two and three")]]
    for options in (
        {"num_beams": 2, "stop_strings": "e"},
        {"num_beams": 5, "num_return_sequences": 2},
        {"num_beams": 1, "temperature": 1.0, "seed": 1, "json_schema": PORT},
    ):
        own, wanted = (each.chat(messages, max_new_tokens=20, **options) for each in (llm, plain))
        assert [each.token_ids for each in own] == [each.token_ids for each in wanted]


@pytest.mark.slow
def test_an_exports_own_processors_apply_in_a_stream(llama, tmp_path):
    config = {"logits_processors": [FirstTokenBonus()], "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    llama.to_static(tmp_path / "model", config)
    exported, call = ExportedModel(tmp_path / "model"), {"do_sample": True, "seed": 3}
    assert_same(exported.generate(PROMPTS, streamer=Collector(), **call), llama.generate(PROMPTS, **config, **call))
    llm = LLM(exported)
    assert llm.generate(PROMPTS[0], **call).token_ids == llama.generate(PROMPTS[0], **config, **call)[0][0].tolist()
    with pytest.raises(OptionError, match="repetition_penalty was fixed"):
        llm.generate("w5", repetition_penalty=1.1)
    with pytest.raises(OptionError, match="cannot score"):
        llm.score("w5", " w6")
