import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlegen.errors import OptionError
from paddlegen.text.stop_strings import StopStrings


def cut_by_brute_force(text, strings):
    for end in range(len(text) + 1):
        if found := [string for string in strings if text[:end].endswith(string)]:
            return text[: end - max(map(len, found))], True
    return text, False


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("ab好", max_size=4), max_size=6), st.lists(st.text("ab好", min_size=1, max_size=4), max_size=3))
def test_the_cut_does_not_depend_on_the_pieces(pieces, strings):
    stops = StopStrings(strings)
    shown = "".join(map(stops.push, pieces)) + stops.flush()
    assert (shown, stops.stopped) == cut_by_brute_force("".join(pieces), strings)


def test_only_a_possible_start_is_held_back():
    stops = StopStrings("END")
    assert [stops.push(piece) for piece in ["the E", "N", "E", "x"]] == ["the ", "", "EN", "Ex"]


def test_a_copy_goes_its_own_way():
    stops = StopStrings(["END"])
    stops.push("EN")
    fork = copy.copy(stops)
    assert (stops.push("D"), stops.stopped, fork.push("Z"), fork.stopped) == ("", True, "ENZ", False)


@pytest.mark.parametrize("strings", ["", ["a", ""], [3]])
def test_bad_stop_strings(strings):
    with pytest.raises(OptionError, match="stop string"):
        StopStrings(strings)
