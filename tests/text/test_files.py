import pytest

from paddlegen.errors import InputError
from paddlegen.text._files import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_that_starts_outside_ascii(encoding):
    assert decode_text("一二\r\n三\r".encode(encoding), "a.txt") == "一二\n三\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_the_line_of_a_bad_character_is_named(encoding):
    with pytest.raises(InputError, match=r"a\.txt, line 3"):
        decode_text("a\nb\n\udc00c".encode(encoding, "surrogatepass"), "a.txt")
