import re

from hypothesis import given, settings
from hypothesis import strategies as st

from paddlegen.text.reasoning import RESPONSES, THOUGHTS, Phase, Splitter, Style

WORDS = ["<think>", "</think>", "<response>", "</response>", "<", "</", "a", " ", "\n"]


def split_whole(text, opened):
    """The plain way, with the whole text at hand."""
    reasoning = None
    if opened or text.lstrip().startswith("<think>"):
        thought, closed, text = text.lstrip().removeprefix("<think>").partition("</think>")
        reasoning, text = thought.strip() if closed else thought.lstrip(), text.lstrip()
    found = re.fullmatch(r"\s*<response>\s*(.*?)(?:\s*</response>\s*(.*))?", text, re.DOTALL)
    return reasoning, found[1] + (found[2] or "") if found else text


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join), st.booleans(), st.integers(1, 12))
def test_the_split_does_not_depend_on_the_chunks(text, opened, size):
    splitter = Splitter(Style(THOUGHTS[0], RESPONSES[0], True), Phase.THOUGHT if opened else Phase.START)
    parts = [splitter.push(text[at : at + size]) for at in range(0, len(text), size)] + [splitter.push("", last=True)]
    reasoning, content = map("".join, zip(*parts, strict=True))
    assert (reasoning if splitter.has_thought else None, content) == split_whole(text, opened)


def test_only_what_may_touch_a_mark_is_held_back():
    splitter = Splitter(Style(THOUGHTS[0], None, True), Phase.START)
    parts = [splitter.push(text) for text in ["<thi", "nk>a\n", "b</", "think>\nc "]]
    assert parts == [("", ""), ("a", ""), ("\nb", ""), ("", "c ")]
