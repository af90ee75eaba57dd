import pytest

from paddlegen.errors import CheckpointError, InputError, OptionError, PaddlegenWarning
from paddlegen.text.auto import AutoTokenizer

HELLO = [{"role": "user", "content": "hello"}]
ECHO = "{{ bos_token }}{{ messages[0].content }}"
NAMED = [{"name": name, "template": name + " {{ '' }}"} for name in ("rag", "default", "tool_use")]


@pytest.fixture
def chat(llama_folder):
    def chat(template, files=(), messages=HELLO, **options):
        tokenizer = AutoTokenizer.from_pretrained(llama_folder(files, chat_template=template))
        return tokenizer.apply_chat_template(messages, **{"tokenize": False, **options})

    return chat


def test_a_template_that_writes_the_bos_gets_no_second_one(chat):
    ids = chat(ECHO, tokenize=True)
    assert (ids[0], ids.count(1)) == (1, 1)
    assert chat(ECHO, tokenize=True, return_dict=True, return_tensors="np").attention_mask.shape == (1, len(ids))


def test_a_file_outranks_the_config_however_it_was_saved(chat):
    assert chat(ECHO, {"chat_template.jinja": "\ufeff{% if true %}\r\none\r\ntwo{% endif %}\r\n"}) == "one\ntwo"


def test_a_template_in_a_json_file(chat):
    assert chat(None, {"chat_template.json": {"chat_template": ECHO}}) == "<s>hello"


def test_named_templates(chat):
    assert [chat(NAMED), chat(NAMED, tools=[]), chat(NAMED, chat_template="rag")] == ["default ", "tool_use ", "rag "]
    with pytest.raises(OptionError, match="Did you mean 'rag'"):
        chat(NAMED, chat_template="rags")
    with pytest.raises(OptionError, match="no chat template 'default'"):
        chat(NAMED[:1])


def test_a_file_for_tools(chat, tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    files = {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "with tools"}
    assert [chat(None, files), chat(None, files, tools=[])] == ["plain", "with tools"]


def test_a_misspelt_option_gets_a_warning(chat):
    with pytest.warns(PaddlegenWarning, match="Did you mean 'add_generation_prompt'"):
        chat(ECHO, add_generation_promt=True)


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, InputError, "has no chat template"),
        ([{"name": "default"}], CheckpointError, "tokenizer_config.json: a chat template must be"),
        ("\n{% if %}", CheckpointError, r"not valid Jinja.*line 2"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "refuses these messages: Roles must alternate"),
        ("{{ messages[3].content }}", InputError, "cannot render these messages"),
        ("{{ messages.__class__.__mro__ }}", CheckpointError, "sandbox"),
        ("{{ messages.append(1) }}", CheckpointError, "sandbox"),
    ],
)
def test_bad_templates(chat, template, error, message):
    with pytest.raises(error, match=message):
        chat(template)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hello", "A conversation is a list"),
        ([], "A conversation is a list"),
        (HELLO[0], "A conversation is a list"),
        ([*HELLO, {"content": "x"}], 'Message 2 needs a "role"'),
        ([{"role": "user", "text": "x"}], '"content" of message 1 must be text'),
    ],
)
def test_bad_messages(chat, messages, message):
    with pytest.raises(InputError, match=message):
        chat(ECHO, messages=messages)


def test_messages_that_cannot_be_continued(chat):
    with pytest.raises(OptionError, match="excludes"):
        chat(ECHO, continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(InputError, match="leaves out the last message"):
        chat(ECHO, messages=HELLO * 2, continue_final_message=True)
