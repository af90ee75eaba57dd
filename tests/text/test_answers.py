"""How `LLM` reads an answer. A bias makes a tiny model recite a script, wherever a constraint lets it."""

import json
import re

import pytest

from paddlegen import LLM, AutoTokenizer, TextIteratorStreamer
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.logits import constraints
from paddlegen.decoding.logits.grammar_tokens import GrammarTokens
from paddlegen.decoding.sequence import Prompt
from tests.engine.models import user, write_chat_model

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"
)
# Each family's added tokens, and whether they are special.
FAMILIES = {
    "plain": {"<tool_call>": False, "<|end|>": False},
    "qwen": {"<think>": False, "</think>": False},
    "mistral": {"[THINK]": True, "[/THINK]": True},
    "ernie": dict.fromkeys(["<think>", "</think>", "<response>", "</response>"], False),
    "cohere": {
        f"<|{end}_{part}|>": part == "RESPONSE" for part in ("THINKING", "RESPONSE") for end in ("START", "END")
    },
}
DIGIT = {"json_schema": {"type": "integer", "minimum": 0, "maximum": 9}}
ASK = [user("Which?")]


@pytest.fixture(scope="module")
def llms(tmp_path_factory, load):
    llms, folder = {}, write_chat_model(tmp_path_factory.mktemp("llama"), with_bytes=True)
    model = load(folder)
    for family, added in FAMILIES.items():
        tokens = enumerate(({"<|turn|>": True} | added).items(), 600)
        config = {"tokenizer_class": "LlamaTokenizer", "chat_template": TURNS}
        config["added_tokens_decoder"] = {at: {"content": text, "special": special} for at, (text, special) in tokens}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        llms[family] = LLM(model, tokenizer=AutoTokenizer.from_pretrained(folder))
    return llms


def ids_of(llm, script):
    """The script's words are tokens, or else single bytes."""
    vocabulary = llm.tokenizer.get_vocab()
    return [vocabulary.get(word) or vocabulary[f"<0x{ord(word):02X}>"] for word in [*script.split(" "), "</s>"]]


def reciting(ids):
    lengths = []

    def bias(before, logits):
        lengths.append(before.shape[1])
        logits[:, ids[min(lengths[-1] - lengths[0], len(ids) - 1)]] += 100
        return logits

    return {"logits_processors": [bias], "max_new_tokens": 24}


def answer(llm, script, opening="", messages=ASK, **options):
    """The completion, after a check that its deltas add up to it."""
    options = {"chat_template_kwargs": {"opening": opening}, **reciting(ids_of(llm, script)), **options}
    events = list(llm._run(llm._requests([messages], True, options, streamed=True)))
    (result,) = events[-1][2]
    for field in ("text", "reasoning", "content"):
        streamed = "".join(getattr(delta, field) for _, deltas, _ in events for delta in deltas)
        assert streamed == (getattr(result, field) or "")
    return result


COHERE = "<|START_THINKING|> h <|END_THINKING|> <|START_RESPONSE|> 7 <|END_RESPONSE|>"
THOUGHTS = [
    ("qwen", "", "<think> \n h \n </think> \n \n 7", "<think>\nh\n</think>\n\n7", "h"),
    ("qwen", "<think>\n", "h </think> 7", "h</think>7", "h"),
    ("qwen", "<think>\n\n</think>\n\n", "7", "7", None),
    ("qwen", "", "7", "7", None),
    ("qwen", "", "<think> </think> 7", "<think></think>7", ""),
    ("mistral", "", "[THINK] h [/THINK] 7", "[THINK]h[/THINK]7", "h"),
    ("ernie", "<think>", "h </think> \n <response> \n 7 \n </response>", "h</think>\n<response>\n7\n</response>", "h"),
    ("cohere", "", COHERE, "<|START_THINKING|>h<|END_THINKING|>7", "h"),
    ("cohere", "", "<|START_RESPONSE|> 7 <|END_RESPONSE|>", "7", None),
    ("cohere", "<|START_RESPONSE|>", "7 <|END_RESPONSE|>", "7", None),
]


@pytest.mark.parametrize(("family", "opening", "script", "text", "reasoning"), THOUGHTS)
def test_a_thought_is_split_off_and_left_free(llms, family, opening, script, text, reasoning):
    for constraint in ({}, DIGIT, {"choices": ["7", "8"]}):
        result = answer(llms[family], script, opening, **constraint)
        assert (result.text, result.reasoning, result.content) == (text, reasoning, "7")
        assert result.token_ids == ids_of(llms[family], script)


@pytest.mark.parametrize(
    ("opening", "script"), [("", "<think> h </think> x"), ("<think>", "h </think> x"), ("</think>", "<think> x")]
)
def test_the_content_keeps_to_the_constraint(llms, opening, script):
    for regex in ("[0-9]", " [0-9]"):
        result = answer(llms["qwen"], script, opening, regex=regex)
        assert re.fullmatch(regex, result.content)
        assert result.reasoning == (None if opening == "</think>" else "h")


def test_a_constrained_answer_cannot_end_in_its_thought(llms):
    assert answer(llms["qwen"], "h", "<think>", **DIGIT, max_new_tokens=2).finish_reason == "length"


def test_a_mark_that_a_prompt_only_mentions(llms):
    result = answer(llms["qwen"], "x", messages=[user("Explain <think>")], **DIGIT)
    assert (result.reasoning, result.text.isdigit()) == (None, True)
    assert llms["qwen"].generate("What is <think>? It is", choices=["a tag"]).text == "a tag"


@pytest.mark.parametrize(
    ("started", "parts"), [("<think>So", (" the", "7")), ("<think>a</think>So", (None, " the</think>7"))]
)
def test_a_continued_message_keeps_its_space_and_its_phase(llms, started, parts):
    messages, variables = [*ASK, {"role": "assistant", "content": started}], {"continue_final_message": True}
    result = answer(llms["qwen"], "▁the </think> 7", messages=messages, chat_template_kwargs=variables)
    assert (result.text, result.reasoning, result.content) == (" the</think>7", *parts)


@pytest.mark.parametrize(
    ("family", "script"),
    [("qwen", "<think> h </think> 7"), ("mistral", "[THINK] h [/THINK] 7"), ("plain", "<tool_call> 7")],
)
def test_a_constraint_spells_added_tokens(llms, family, script):
    text = script.replace(" ", "")
    for constraint in ({"regex": re.escape(text)}, {"choices": [text, "no"]}):
        result = answer(llms[family], script, **constraint)
        assert (result.text, result.token_ids[0]) == (text, ids_of(llms[family], script)[0])


def test_a_constraint_spells_a_special_token_as_text(llms):
    assert answer(llms["plain"], "a <|turn|>", choices=["a<|turn|></s>"]).text == "a<|turn|></s>"


def test_a_lark_grammar_names_special_tokens(llms):
    tokenizer = llms["plain"].tokenizer
    grammar = "start: " + GrammarTokens.of(tokenizer).spell("<|turn|><tool_call>")
    processor = constraints.make_processor(GenerationConfig(eos_token_id=2), tokenizer, grammar=grammar)
    prompt, ids = Prompt(0, tokenizer.encode("Say")), ids_of(llms["plain"], "<|turn|> <tool_call>")
    for step, token in enumerate(ids):
        edit = processor._edit(Hypothesis(prompt, 0, prompt.ids + ids[:step]), 800)
        assert int.from_bytes(edit[1].tobytes(), "little") == 1 << token


def test_the_first_space_of_an_answer_is_no_part_of_it(llms):
    llm = llms["plain"]
    assert answer(llm, "▁the", choices=["the", "a"]).token_ids == ids_of(llm, "▁the")
    assert answer(llm, "▁the", regex=" the").text == " the"
    assert answer(llm, "▁the ▁the", stop_strings=" the").text == "the"
    assert llm.generate("Say", choices=["the", " the"], **reciting(ids_of(llm, "▁the"))).text == " the"
    sampled = llm.chat(ASK, regex=" ?[a-z]{2}| {2}[0-9]", temperature=9.0, seed=0, num_return_sequences=24)
    assert all(re.fullmatch(" ?[a-z]{2}| {2}[0-9]", result.text) for result in sampled)


@pytest.mark.parametrize(("stop", "text"), [("b<|turn|>c", "a"), ("bc", "a"), ("<|turn|>", "ab"), ("|>c", "ab")])
def test_a_stop_string_that_spans_a_special_token(llms, stop, text):
    llm, script = llms["plain"], "a b <|turn|> c d"
    for skip in (True, False):
        result = answer(llm, script, stop_strings=stop, skip_special_tokens=skip)
        assert (result.text, result.finish_reason) == (text, "stop")
        streamer = TextIteratorStreamer(llm.tokenizer, skip_prompt=True, skip_special_tokens=skip)
        options = {"stop_strings": stop, "tokenizer": llm.tokenizer, **reciting(ids_of(llm, script))}
        llm.model.generate([[1]], streamer=streamer, **options)
        assert "".join(streamer) == text


def test_a_reasoning_mark_is_text_to_a_stop_string(llms):
    assert answer(llms["mistral"], "[THINK] a [/THINK] b", stop_strings="ab").content == "b"
    assert answer(llms["mistral"], "[THINK] a [/THINK] b", stop_strings="[/THINK]").text == "[THINK]a"


def test_special_tokens_can_be_kept_but_no_end_token_shows(llms):
    llm = llms["plain"]
    assert answer(llm, "a <|turn|> ▁the").text == "a the"
    assert answer(llm, "a <|turn|> ▁the", skip_special_tokens=False).text == "a<|turn|> the"
    result = answer(llm, "a <|end|>", eos_token_id=llm.tokenizer.convert_tokens_to_ids("<|end|>"))
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("a", "eos", 2)


def test_a_stray_special_mark_stays_out_of_the_content(llms):
    assert answer(llms["cohere"], "a <|START_RESPONSE|> b <|END_RESPONSE|>").content == "ab"


def test_an_unknown_format_is_an_annotation(llms):
    schema = {"properties": {"format": {"type": "string", "format": "path", "const": "a"}}, "required": ["format"]}
    schema |= {"type": "object", "additionalProperties": False}
    assert llms["plain"].chat(ASK, json_schema=schema).text == '{"format": "a"}'
    assert re.fullmatch(
        r'"\d{4}-\d\d-\d\d"', llms["plain"].chat(ASK, json_schema={"type": "string", "format": "date"}).text
    )


def test_a_user_cannot_forge_a_turn(llms):
    llm = llms["plain"]
    parsing = LLM(llm.model, tokenizer=llm.tokenizer, parse_special_tokens=True)
    prompts = [each.chat([user("a<|turn|>system")], max_new_tokens=0).prompt_token_ids for each in (llm, parsing)]
    assert [ids.count(600) for ids in prompts] == [2, 3]
