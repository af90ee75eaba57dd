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


@pytest.mark.parametrize(
    "options", [{"padding": True, "pad_to_multiple_of": 8}, {"padding": "max_length", "max_length": 20}]
)
def test_pad_gives_what_a_padded_call_gives(llama_folder, options):
    tokenizer, texts = AutoTokenizer.from_pretrained(llama_folder()), ["one", "one two three"]
    expected = tokenizer(texts, **options)
    assert tokenizer.pad(tokenizer(texts), **options) == expected
    assert tokenizer.pad(tokenizer(texts[1]), **options) == tokenizer(texts[1], **options)
    rows = [{"input_ids": tokenizer.encode(text, return_tensors="np")[0], "label": 0.5} for text in texts]
    batch = tokenizer.pad(rows, **options)
    assert {name: values.tolist() for name, values in batch.items()} == expected | {"label": [0.5, 0.5]}
    with pytest.raises(InputError, match="input_ids"):
        tokenizer.pad([[1, 2]])


def test_the_calls_of_a_model_card(llama_folder):
    folder = llama_folder(chat_template="{{ messages[0].content }}")
    tokenizer = AutoTokenizer.from_pretrained(folder, use_fast=False, trust_remote_code=True)
    batch = tokenizer.apply_chat_template([{"role": "user", "content": "one"}], return_dict=True, return_tensors="pd")
    for moved in (batch.to("cpu"), batch.to(batch.input_ids.place), tokenizer.pad(batch).to("cpu")):
        assert moved.input_ids.place.is_cpu_place()
        assert moved.input_ids.tolist() == [tokenizer.encode("one", add_special_tokens=False)]


def test_special_tokens_that_are_marked_as_normalized(llama_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(llama_folder())
    tokenizer.save_pretrained(tmp_path / "saved")
    file = tmp_path / "saved" / "tokenizer.json"
    assert '"Prepend"' in file.read_text()
    file.write_text(file.read_text().replace('"normalized": false', '"normalized": true'))
    assert AutoTokenizer.from_pretrained(file.parent).encode("a</s><s>a") == tokenizer.encode("a</s><s>a")


def test_a_long_text_is_encoded_like_its_parts(smollm_tokenizer):
    assert smollm_tokenizer.encode(" one two" * 2000) == smollm_tokenizer.encode(" one two") * 2000


def test_decoding_the_whole_result_of_generate_gets_advice(smollm_tokenizer):
    with pytest.raises(InputError, match=r"returns \(ids, scores\)"):
        smollm_tokenizer.batch_decode(([[5, 6]], [[-2.3]]))
