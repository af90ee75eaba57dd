import contextlib
import os
import signal
import subprocess
import sys

import pytest

from paddlegen.text.auto import AutoTokenizer
from tests.support.tiny import write_tiny
from tests.text import cases

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PROGRAM = [sys.executable, "-m", "paddlegen"]
ENVIRONMENT = os.environ | {"PYTHONIOENCODING": "utf-8"}


@pytest.fixture(scope="session")
def run():
    """`run(*arguments, stdin=b"", status=0)`: stdout and stderr of a process that ends with no traceback."""

    def run(*arguments, stdin=b"", status=0, **variables):
        command = [*PROGRAM, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=300, env=ENVIRONMENT | variables)
        out, err = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in err
        assert done.returncode == status, err
        return out, err

    return run


@pytest.fixture
def start():
    """`start(*arguments, **streams)`: a running process, which does not outlive the test."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, variables=(), **streams):
            process = subprocess.Popen(
                [*PROGRAM, *map(str, arguments)],
                env=ENVIRONMENT | dict(variables),
                # A shell's background jobs inherit an ignored Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of(family, **overrides)`: a tiny model with a SentencePiece tokenizer that lacks its last 200 ids."""

    def folder_of(family, **overrides):
        folder = write_tiny(tmp_path_factory.mktemp(family), family, vocab_size=800, **overrides)
        files = {
            "tokenizer.model": ["recorded", "bpe.model"],
            "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE},
            # With the byte tokens, a random model would write broken characters and stray line ends.
            "generation_config.json": {"suppress_tokens": list(range(5, 261)), "eos_token_id": 2, "pad_token_id": 0},
        }
        return cases.fill(folder, files)

    return folder_of


@pytest.fixture(scope="session")
def folder(folder_of):
    return folder_of("llama")


@pytest.fixture(scope="session")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def model(load, folder):
    return load(folder)


@pytest.fixture(scope="session")
def python_texts(model, tokenizer):
    """`python_texts(prompt_or_messages, **options)`: what the Python API makes of one prompt."""

    def python_texts(prompt, **options):
        continues = isinstance(prompt, str)
        ids = (
            tokenizer.encode(prompt) if continues else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        )
        rows, _ = model.generate([ids], vocab_limit=len(tokenizer), **options)
        before = ids if continues else []
        known = tokenizer.decode(before, skip_special_tokens=True)
        return [tokenizer.decode(before + row, skip_special_tokens=True).removeprefix(known) for row in rows.tolist()]

    return python_texts
