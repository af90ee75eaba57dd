import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from paddlegen import _paddle
from paddlegen.errors import InputError, OptionError
from paddlegen.text.auto import AutoTokenizer
from tests.text import cases


@pytest.fixture
def llama(llama_folder):
    return AutoTokenizer.from_pretrained(llama_folder())


@pytest.mark.parametrize("kind", ["np", "pd"])
def test_tensors_hold_the_lists_and_decode_alike(llama, kind):
    texts = ["one", "one and two"]
    batch, lists = llama(texts, padding=True, return_tensors=kind), llama(texts, padding=True)
    assert isinstance(batch.input_ids, np.ndarray if kind == "np" else _paddle.require().Tensor)
    assert str(batch.input_ids.dtype).endswith("int64")
    assert {name: value.tolist() for name, value in batch.items()} == lists
    assert llama.batch_decode(batch.input_ids, skip_special_tokens=True) == texts
    assert llama.decode(list(batch.input_ids), skip_special_tokens=True) == texts
    assert llama.decode(list(batch.input_ids[1])) == "<s> one and two"
    assert llama.decode(batch.input_ids[1, 0]) == "<s>"
    assert llama.encode("one", return_tensors=kind).tolist() == [llama.encode("one")]


def test_text_needs_no_paddle(llama_folder):
    code = (
        "import sys; from paddlegen.text.auto import AutoTokenizer;"
        "AutoTokenizer.from_pretrained(sys.argv[1])('a', return_tensors='np'); print('paddle' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, llama_folder()], text=True) == "False\n"


def test_padding_without_a_pad_token_uses_the_end_token(llama):
    assert llama.pad_token is None
    assert llama(["", "a"], padding=True) == {
        "input_ids": [[2, 1], llama.encode("a")],
        "attention_mask": [[0, 1], [1, 1]],
    }
    llama.eos_token = None
    with pytest.raises(OptionError, match="no token to pad with"):
        llama(["", "a"], padding=True)


def test_special_tokens_are_set_by_text_or_by_id(llama):
    llama.pad_token_id = 0
    assert (llama.pad_token, llama(["", "a"], padding=True).input_ids[0]) == ("<unk>", [0, 1])
    llama.pad_token = "</s>"
    assert llama.pad_token_id == 2
    for name, value in [("pad_token", "[PAD]"), ("pad_token_id", len(llama))]:
        with pytest.raises(OptionError, match="not in the vocabulary"):
            setattr(llama, name, value)


def test_look_ups_agree(llama):
    tokens = llama.tokenize("the License")
    assert tokens == ["▁the", "▁License"]
    assert llama.convert_tokens_to_ids([*tokens, "no such token"]) == [*map(llama.get_vocab().get, tokens), 0]
    assert llama("a", return_attention_mask=False).keys() == {"input_ids"}


def test_ids_beyond_the_vocabulary_have_no_text(llama):
    assert llama.decode([*llama.encode("one"), len(llama) + 5]) == "<s> one"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tokenizer: pickle.loads(pickle.dumps(tokenizer))])
def test_copies_are_independent(llama, duplicate):
    other = duplicate(llama)
    other.pad_token = "<unk>"
    assert llama.pad_token is None
    assert other(cases.TEXTS) == llama(cases.TEXTS)


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        (None, {}, InputError, "a text or a list of texts"),
        ([], {}, InputError, "a text or a list of texts"),
        (["a", 3], {}, InputError, "takes text, not 3"),
        ("a\udcff", {}, InputError, "not valid Unicode at character 2"),
        (["a", "a b c"], {"return_tensors": "np"}, InputError, "padding=True"),
        ("a", {"return_tensors": "pt"}, OptionError, "return_tensors"),
        ("a", {"padding": "left"}, OptionError, "padding must be"),
        ("a", {"padding": True, "padding_side": "top"}, OptionError, "padding_side"),
        ("a", {"padding": "max_length"}, OptionError, "needs max_length"),
        ("a", {"padding": True, "max_length": 3}, OptionError, "needs truncation=True"),
        ("a", {"pad_to_multiple_of": 8}, OptionError, "needs padding=True"),
        ("a", {"truncation": "only_second"}, OptionError, "truncation must be"),
        ("a", {"max_length": -1}, OptionError, "above 0"),
        ("a", {"max_length": 1}, OptionError, "no room for the 2 special tokens"),
    ],
)
def test_bad_calls(llama_folder, text, options, error, message):
    with pytest.raises(error, match=message):
        AutoTokenizer.from_pretrained(llama_folder(add_eos_token=True))(text, **options)


@pytest.mark.parametrize("ids", [[1, -100], [1.5], "text", None])
def test_bad_ids(llama, ids):
    with pytest.raises(InputError, match=r"(?i)token id"):
        llama.decode(ids)
