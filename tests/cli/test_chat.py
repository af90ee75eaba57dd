import os
import pty
import signal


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
