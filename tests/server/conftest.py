import contextlib
import os
import subprocess
import sys

import openai
import pytest

from paddlegen import LLM
from tests.engine.models import write_chat_model

KEY = "a-key-for-tests"


def pytest_itemcollected(item):
    # The client marks /v1/completions so.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))


class Server:
    """`paddlegen serve` in a process of its own, on a free port of the loopback address."""

    def __init__(self, process):
        self.process, lines = process, []
        while not (line := process.stderr.readline()).startswith("Listening on"):
            assert line, "".join(lines)
            lines.append(line)
        self.url = line.split()[-1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)


@contextlib.contextmanager
def serving(folder, *flags, program=("-m", "paddlegen")):
    command = [sys.executable, *program, "serve", str(folder), "--port", "0", *map(str, flags)]
    environment = os.environ | {"PADDLEGEN_API_KEY": KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("served"), with_bytes=True, max_position_embeddings=50_000)


@pytest.fixture(scope="session")
def llm(folder, load):
    """The same model, in this process."""
    return LLM(folder)


@pytest.fixture(scope="session")
def server(folder):
    with serving(folder, "--served-model-name", "org/tiny", "--max-requests", 12, "--cache-bytes", "256M") as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def serve(folder):
    """`serve(*flags)`: a server for this test alone."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(serving(folder, *flags, **options))
