import json
import os
import pty
import signal

import pytest

from tests.text import cases


def user(text):
    return {"role": "user", "content": text}


def test_a_conversation_has_a_memory_until_it_is_reset(run, folder, python_texts):
    system = {"role": "system", "content": "Be brief."}
    stdin = "\ufeffone\r\n\r\ntwo 北京\r\n/reset\r\ntwo 北京\r\n/exit\r\nunread\r\n".encode()
    out, _ = run("chat", folder, "--system", system["content"], "--max-new-tokens", 8, stdin=stdin)
    (first,) = python_texts([system, user("one")], max_new_tokens=8)
    history = [system, user("one"), {"role": "assistant", "content": first}]
    (second,) = python_texts([*history, user("two 北京")], max_new_tokens=8)
    (third,) = python_texts([system, user("two 北京")], max_new_tokens=8)
    assert out == f"{first}\n{second}\n{third}\n"
    assert second != third


def test_old_rounds_give_way_when_the_context_is_full(run, folder, python_texts):
    messages = ["a " * 150, "the " * 150, "a " * 300]
    out, err = run("chat", folder, "--max-new-tokens", 8, stdin="\n".join(messages).encode(), status=1)
    assert out == "".join(python_texts([user(text)], max_new_tokens=8)[0] + "\n" for text in messages[:2])
    assert "the oldest 2 messages are forgotten" in err
    assert "the model's context of 256" in err.splitlines()[-1]


def test_in_a_terminal_bad_bytes_and_ctrl_c_end_only_their_message(start, folder_of):
    folder = folder_of("llama", max_position_embeddings=100_000)
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
        process = start("chat", folder, "--min-new-tokens", 90_000, "--max-new-tokens", 90_000, stdin=stdin)
        keys.write(b"caf\xe9\nhi\n")
        assert process.stdout.read(2).strip()
        process.send_signal(signal.SIGINT)
        keys.write(b"\x04")
        err = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 0
    assert "Stopped. The conversation goes on" in err
    assert "not valid Unicode" in err


@pytest.mark.slow
def test_special_tokens_in_a_message_are_text_unless_a_flag_says_so(run, folder, python_texts, tokenizer):
    message, flags = "a</s>b", ["--max-new-tokens=8", "--parse-special-tokens"]
    assert (
        run("chat", folder, *flags, stdin=message.encode())[0]
        == python_texts([user(message)], max_new_tokens=8)[0] + "\n"
    )
    counts = [
        json.loads(run("generate", folder, message, "--chat", "--output=-", *given)[0])["prompt_tokens"]
        for given in (flags, flags[:1])
    ]
    assert counts[1] > counts[0] == len(tokenizer.apply_chat_template([user(message)], add_generation_prompt=True))


@pytest.mark.slow
def test_a_thought_goes_back_to_the_template_apart_from_the_answer(run, folder_of):
    template = (
        "{% for m in messages if m.role == 'assistant' %}{{ raise_exception(m.reasoning_content ~ '|' ~ m.content) }}"
        "{% endfor %}user: {{ messages[0].content }} assistant:{# <think> </think> #}"
    )
    files = {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "chat_template": template}}
    folder = cases.fill(folder_of("llama", with_bytes=True), files)
    out, err = run("chat", folder, "--choices=<think>hm</think>yes", stdin=b"one\ntwo\n", status=1)
    assert out == "<think>hm</think>yes\n"
    assert "hm|yes" in err
