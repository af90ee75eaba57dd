"""Requests as they go over the wire, for what the openai client hides or refuses to send."""

import contextlib
import http.client
import json
import time
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.conftest import KEY

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 40_000, "min_new_tokens": 40_000}


def send(server, path, body=None, key=KEY, method=None, **headers):
    """An open connection, on which the request has gone out."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    body = json.dumps(body, separators=(",", ":")) if isinstance(body, dict) else body
    connection.request(
        method or ("GET" if body is None else "POST"), path, body, {"Authorization": f"Bearer {key}", **headers}
    )
    return contextlib.closing(connection)


def ask(*request, **options):
    with send(*request, **options) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(server):
    families = text_string_to_metric_families(ask(server, "/metrics")[1])
    return {
        "/".join([s.name.removeprefix("paddlegen_"), *s.labels.values()]): s.value for f in families for s in f.samples
    }


def wait_for_running(server, count):
    for _ in range(2400):
        if (seen := metrics(server))["prompts_running"] == count and not seen["prompts_waiting"]:
            # A prompt that has just ended may still be giving back its blocks.
            time.sleep(0.1)
            return metrics(server)
        time.sleep(0.05)
    return pytest.fail(f"The server never had {count} prompts running.")


def post(server, path, **fields):
    status, text = ask(server, path, fields)
    assert status == 200, text
    return json.loads(text)
