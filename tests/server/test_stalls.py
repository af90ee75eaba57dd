"""Heavy requests and clients that do not read. A stall is judged as a share of the heavy request's own time."""

import contextlib
import http.client
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.engine.models import user
from tests.server.conftest import KEY
from tests.server.plain_http import CHAT, ENDLESS, TEXT, ask, metrics, post, send, wait_for_running

pytestmark = pytest.mark.slow


def bulky(n, tokens, **fields):
    """A chat whose answer takes about 1.5 kB for each token."""
    lengths = {"max_tokens": tokens, "min_tokens": tokens}
    return {"messages": [user("a")], "n": n, "logprobs": True, "top_logprobs": 20, **lengths, **fields}


def longest_wait(server, heavy):
    """What `heavy` returns, and the share of its time for which /health was kept waiting at once."""
    with ThreadPoolExecutor(1) as pool:
        start, worst, result = time.monotonic(), 0, pool.submit(heavy)
        while not result.done():
            before = time.monotonic()
            assert ask(server, "/health")[0] == 200
            worst = max(worst, time.monotonic() - before)
            time.sleep(0.005)
        return result.result(), worst / (time.monotonic() - start)


def events(response):
    return [line.removeprefix("data: ") for line in response.decode().split("\n\n") if line]


def peak_memory(server):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, bulky(128, 60)),
        ("/tokenize", {"messages": [user("a")] * 135_000}),
        ("/tokenize", {"prompt": "some plain words " * 240_000, "return_token_strs": True}),
    ],
    ids=["logprobs", "messages", "text"],
)
def test_a_heavy_request_does_not_stall_health(server, path, fields):
    body = json.dumps(fields, separators=(",", ":"))
    (status, text), share = longest_wait(server, lambda: ask(server, path, body))
    assert (status, len(text) > 2_000_000) == (200, True)
    assert share < 0.25


def test_a_reader_that_catches_up_gets_everything_and_does_not_stall_health(server):
    with send(server, CHAT, bulky(32, 300, stream=True)) as connection:
        response = connection.getresponse()
        wait_for_running(server, 0)
        data, share = longest_wait(server, response.read)
    *chunks, last = events(data)
    assert (sum(len(json.loads(chunk)["choices"][0]["logprobs"]["content"]) for chunk in chunks), last) == (
        32 * 300,
        "[DONE]",
    )
    assert share < 0.25


def test_huge_conversations_and_a_reader_that_stops_hold_bounded_memory(serve):
    server = serve("--cache-bytes", "256M")
    before, body = peak_memory(server), json.dumps({"messages": [user("a")] * 135_000}, separators=(",", ":"))
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: ask(server, CHAT, body)[0], range(6))) == {400}
    assert peak_memory(server) - before < 150 << 20

    with send(server, CHAT, bulky(64, 2000, stream=True)) as connection:
        response = connection.getresponse()
        seen = wait_for_running(server, 0)
        assert (seen["tokens_total/completion"], seen["cache_blocks_used"]) == (0, seen["cache_blocks_kept"])
        assert "fell over 33554 tokens behind" in json.loads(events(response.read())[-1])["error"]["message"]
    assert metrics(server)["requests_total/408"] == 1
    assert post(server, TEXT, prompt="a", max_tokens=2, min_tokens=2)["usage"]["completion_tokens"] == 2


@contextlib.contextmanager
def stalled_clients(server):
    """One that stops reading a stream, one a whole answer, and one that stops sending its body."""
    address = urlsplit(server.url)
    with (
        send(server, CHAT, bulky(16, 100, stream=True)) as stream,
        send(server, CHAT, bulky(16, 100)) as whole,
        socket.create_connection((address.hostname, address.port)) as sender,
    ):
        head = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n"
        sender.sendall(head.encode())
        responses = [stream.getresponse(), whole.getresponse()]
        wait_for_running(server, 0)
        assert [response.status for response in responses] == [200, 200]
        assert "requests_total/200" not in metrics(server)
        yield


def test_a_client_that_reads_nothing_is_disconnected_in_the_end(serve):
    hurried = "from paddlegen import cli; from paddlegen.server import process; process._STALL_SECONDS = 1; cli.main()"
    server = serve("--max-requests", 1, program=("-c", hurried))
    with send(server, CHAT, bulky(16, 100)) as connection:
        response = connection.getresponse()
        deadline = time.monotonic() + 60
        while "requests_total/499" not in metrics(server):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert ask(server, TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


def test_stalled_clients_do_not_outlast_sigterm_but_a_reader_does(serve):
    server = serve()
    with stalled_clients(server), send(server, TEXT, ENDLESS | {"stream": True}) as reader:
        response = reader.getresponse()
        server.process.terminate()
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and (line := response.readline()) != b"data: [DONE]\n":
            assert line
        reader.close()
        response.close()
        # Well before the body's own limit of 60 s.
        assert server.process.wait(20) == 0


def test_a_second_ctrl_c_ends_all_requests(serve):
    server = serve()
    with stalled_clients(server), send(server, TEXT, ENDLESS) as running:
        wait_for_running(server, 1)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(600):
                ask(server, "/health")
                time.sleep(0.05)
        server.process.send_signal(signal.SIGINT)
        assert running.getresponse().status == 503
        assert server.process.wait(20) == 0
