import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddlegen.errors import OptionError
from paddlegen.text.stop_strings import Piece, StopStrings


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def cut_by_brute_force(pieces, strings):
    """Reads one character at a time. Each knows where the text would be cut if a stop string began with it."""
    whole, seen = text_of(pieces), []
    for text, special in pieces:
        start = len(seen)
        for character in text:
            seen.append((character, special, start if special else len(seen)))
            cuts = [
                reading[-len(string)][2]
                for reading in (seen, [each for each in seen if not each[1]])
                for string in strings
                if "".join(each[0] for each in reading).endswith(string)
            ]
            if cuts:
                return whole[: min(cuts)], True
    return whole, False


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("ab好", max_size=4).map(Piece) | st.just(Piece("<a", True)), max_size=6),
    st.lists(st.text("ab好<", min_size=1, max_size=4), max_size=3),
)
def test_the_cut_does_not_depend_on_the_pieces(pieces, strings):
    stops = StopStrings(strings)
    shown = "".join(text_of(stops.push([piece])) for piece in pieces) + text_of(stops.flush())
    assert (shown, stops.stopped) == cut_by_brute_force(pieces, strings)


def test_only_a_possible_start_is_held_back():
    stops = StopStrings("END")
    assert [text_of(stops.push([Piece(text)])) for text in ["the E", "N", "E", "x"]] == ["the ", "", "EN", "Ex"]


def test_a_copy_goes_its_own_way():
    stops = StopStrings(["END"])
    stops.push([Piece("EN")])
    fork = copy.copy(stops)
    assert (stops.push([Piece("D")]), stops.stopped) == ([], True)
    assert (text_of(fork.push([Piece("Z")])), fork.stopped) == ("ENZ", False)


@pytest.mark.parametrize("strings", ["", ["a", ""], [3]])
def test_bad_stop_strings(strings):
    with pytest.raises(OptionError, match="stop string"):
        StopStrings(strings)
