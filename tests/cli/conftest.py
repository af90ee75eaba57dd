import contextlib
import functools
import os
import signal
import subprocess
import sys

import pytest

from paddlegen.text.auto import AutoTokenizer
from tests.engine.models import plain_texts, write_chat_model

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
    """`folder_of(family, **overrides)`: a new tiny model with a tokenizer."""
    return lambda family, **overrides: write_chat_model(tmp_path_factory.mktemp(family), family, **overrides)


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
    return functools.partial(plain_texts, model, tokenizer)
