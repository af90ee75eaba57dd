import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.models import TIDE, user


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(["--tensor-parallel", 2], marks=pytest.mark.slow),
        pytest.param(["--pipeline-parallel", 2], marks=pytest.mark.slow),
        pytest.param(["--data-parallel", 2, "--tensor-parallel", 2], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_serves_on_any_layout_and_finishes_its_work_after_sigterm(serve, llm, flags):
    server = serve(*flags, "--cache-bytes", "2M")
    assert server.url.startswith("http://127.0.0.1:")

    def complete(tokens, seed, **fields):
        fields = {
            "temperature": 1,
            "seed": seed,
            "max_tokens": tokens,
            "extra_body": {"min_new_tokens": tokens},
            **fields,
        }
        return server.client.completions.create(model="", prompt="one two", **fields)

    def alone(tokens, seed):
        return llm.generate("one two", temperature=1, seed=seed, min_new_tokens=tokens, max_new_tokens=tokens).text

    with complete(200, 0, stream=True) as abandoned:
        next(abandoned)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: complete(12, seed, logprobs=1).choices[0].text, range(4)))
    assert texts == [alone(12, seed) for seed in range(4)]

    echoed = server.client.completions.create(model="", prompt=[5, 700, 7, 9], echo=True, logprobs=1, max_tokens=0)
    scored = llm.score([5], [700, 7, 9]).token_logprobs
    assert echoed.choices[0].logprobs.token_logprobs[1:] == pytest.approx(scored, abs=1e-4)
    asked = {"messages": [user("Which?")], "tools": [TIDE], "tool_choice": "required"}
    (call,) = server.client.chat.completions.create(model="", **asked).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == llm.chat(**asked).tool_calls[0].arguments

    chunks = complete(100, 9, stream=True)
    first = next(chunks)
    server.process.terminate()
    assert "".join(chunk.choices[0].text for chunk in [first, *chunks]) == alone(100, 9)
    assert server.process.wait(60) == 0


def test_a_port_that_is_taken(server, folder):
    port = server.url.rpartition(":")[2]
    command = [sys.executable, "-m", "paddlegen", "serve", folder, "--port", port]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, f"Error: Cannot listen on 127.0.0.1:{port}: Address already in use.\n")


@pytest.mark.slow
def test_a_short_load_run(folder, pytestconfig):
    tool = pytestconfig.rootpath / "tools" / "load_run.py"
    command = [sys.executable, tool, folder, "--requests", "60", "--clients", "8", "--cache-bytes", "8M"]
    command += ["--pause", "1"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=300).stdout)
    assert report["outcomes"] == {"answered": 46, "disconnected": 6, "refused": 8}
    assert report["health_calls"] > 1
    assert (report["server_errors"], report["stuck_prompts"], report["lost_blocks"], report["exit_status"]) == (0,) * 4
