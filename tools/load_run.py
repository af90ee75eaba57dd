"""A bounded load run against a server that it starts itself, on loopback.

    python tools/load_run.py MODEL [--requests 2000] [--clients 32]

A tenth of the clients' requests are malformed, and a tenth are abandoned. Of every hundred, one is a large stream whose
reader pauses, one is a wide request with log-probabilities, and two have a body of 4 MB. It prints its figures as JSON,
and fails on a 5xx, a stuck request, a lost block, a /health that takes over 0.5 s, or memory that moves by over 5%
between the rounds after the warm-up.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300  # seconds, after which a request counts as stuck
HEALTH_SECONDS = 0.5
ROUNDS, WARM_UP_ROUNDS = 8, 2
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = ["the", "work", "of", "a", "license", "may", "copy", "source", "you", "form", "北京"]
MALFORMED = [
    '{"prompt": ',
    '{"prompt": 7}',
    '{"prompt": ""}',
    '{"prompt": [-1]}',
    '{"prompt": "a", "n": 100000}',
    '{"prompt": "a", "top_p": 3}',
    '{"prompt": "a", "regex": "("}',
    '{"prompt": "a", "logit_bias": {"99999999": 1}, "stream": true}',
]
EXTRAS: list[dict[str, Any]] = [
    {},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.8, "n": 2, "stop": "license"},
    {"logprobs": 2, "frequency_penalty": 0.5},
    {"temperature": 1.0, "regex": "[a-z ]{1,40}"},
    {"num_beams": 2},
]
SLOWLY_READ = {"stream": True, "n": 16, "logprobs": 20, "max_tokens": 64, "min_new_tokens": 64}
WIDE = {"n": 128, "logprobs": 20, "max_tokens": 8}
# Encoded ahead, so that this process does not delay its own calls of /health.
HUGE = [
    (route, json.dumps(fields, separators=(",", ":")).encode())
    for route, fields in [
        (TEXT, {"prompt": "some plain words " * 240_000, "max_tokens": 0}),
        (CHAT, {"messages": [{"role": "user", "content": "a"}] * 135_000, "max_tokens": 0}),
        (TEXT, {"prompt": [5] * 2_000_000, "max_tokens": 0}),
    ]
]


def connect(address: str) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE))


def metrics(address: str) -> dict[str, float]:
    with connect(address) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {sample.name.removeprefix("paddlegen_"): sample.value for family in families for sample in family.samples}


def send_huge(connection: http.client.HTTPConnection, number: int) -> str:
    connection.request("POST", *HUGE[number // 50 % len(HUGE)])
    response = connection.getresponse()
    response.read()
    return {200: "answered", 400: "refused"}.get(response.status, f"status {response.status}")


def send_usual(connection: http.client.HTTPConnection, number: int, pause: float) -> str:
    rng, malformed, leaves, pauses = random.Random(number), number % 10 == 3, number % 10 == 7, number % 100 == 11
    prompt = " ".join([rng.choice(WORDS[:3])] * 20 + rng.choices(WORDS, k=rng.randint(1, 30)))
    fields = {"prompt": prompt, "max_tokens": rng.randint(1, 48), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    if leaves:
        fields = {"prompt": prompt, "max_tokens": 100, "min_new_tokens": 100, "stream": fields["stream"]}
    elif pauses or number % 100 == 41:
        fields = {"prompt": prompt, "stream": fields["stream"], **(SLOWLY_READ if pauses else WIDE)}
    connection.request("POST", TEXT, rng.choice(MALFORMED) if malformed else json.dumps(fields))
    if leaves:
        if fields["stream"]:
            connection.getresponse().close()
        else:
            time.sleep(rng.random() / 5)
        return "disconnected"
    response = connection.getresponse()
    time.sleep(pause if pauses else 0)
    body = response.read()
    if response.status != (400 if malformed else 200):
        return f"status {response.status}"
    return "refused" if malformed else "cut short" if fields["stream"] and b"[DONE]" not in body else "answered"


def request(address: str, number: int, pause: float) -> str:
    """Makes one request, and says how it went."""
    try:
        with connect(address) as connection:
            return send_huge(connection, number) if number % 50 == 5 else send_usual(connection, number, pause)
    except TimeoutError:
        return "stuck"
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__


def watch_health(address: str, done: threading.Event) -> list[float]:
    """The seconds that each call of /health took."""
    waits: list[float] = []
    while not waits or not done.wait(0.02):
        start = time.monotonic()
        with connect(address) as connection:
            connection.request("GET", "/health")
            if (status := connection.getresponse().status) != 200:
                raise SystemExit(f"/health answered {status}.")
        waits.append(time.monotonic() - start)
    return waits


def metrics_at_rest(address: str) -> dict[str, float]:
    deadline = time.monotonic() + 30
    while (seen := metrics(address))["prompts_running"] + seen["prompts_waiting"] and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(0.2)  # a prompt that has just ended may still be giving back its blocks
    return metrics(address)


def measure(address: str, requests: int, clients: int, pause: float) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory, done = [], threading.Event()
    with ThreadPoolExecutor(clients) as pool, ThreadPoolExecutor(1) as watcher:
        health = watcher.submit(watch_health, address, done)
        try:
            for turn in range(ROUNDS):
                numbers = range(turn * requests // ROUNDS, (turn + 1) * requests // ROUNDS)
                for outcome in pool.map(lambda number: request(address, number, pause), numbers):
                    outcomes[outcome] += 1
                    if outcome == "stuck":
                        break  # which cancels the round's other requests
                # At rest, since a huge body rightly takes memory while it is read.
                last = metrics_at_rest(address)
                if turn + 1 >= WARM_UP_ROUNDS or outcomes["stuck"]:
                    memory.append(last["process_resident_memory_bytes"] / 2**20)
                if outcomes["stuck"]:
                    break
        finally:
            done.set()
    waits = sorted(health.result())
    return {
        "outcomes": dict(outcomes),
        "server_errors": sum(count for outcome, count in outcomes.items() if outcome.startswith("status 5")),
        "stuck_prompts": int(last["prompts_running"] + last["prompts_waiting"]),
        "lost_blocks": int(last["cache_blocks_used"] - last["cache_blocks_kept"]),
        "preemptions": int(last["preemptions_total"]),
        "health_calls": len(waits),
        "health_seconds": {"median": round(waits[len(waits) // 2], 4), "most": round(waits[-1], 4)},
        "memory_mb": {"warm": round(memory[0], 1), "most": round(max(memory), 1), "last": round(memory[-1], 1)},
        "memory_spread": round(max(memory) / min(memory) - 1, 4),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cache-bytes", default="256M", help="small enough to be full by the end of the warm-up")
    parser.add_argument("--pause", type=float, default=15, help="seconds for which a slow reader reads nothing")
    given = parser.parse_args()
    command = [sys.executable, "-m", "paddlegen", "serve", given.model, "--port=0", "--cache-bytes", given.cache_bytes]
    environment = os.environ | {"PADDLEGEN_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stderr is not None
            while not (line := server.stderr.readline()).startswith("Listening on"):
                if not line:
                    return 1
                sys.stderr.write(line)
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            report = measure(line.strip().rpartition("//")[2], given.requests, given.clients, given.pause)
            server.terminate()
            report["exit_status"] = server.wait(PATIENCE)
        finally:
            server.kill()
    print(json.dumps(report, indent=2))
    surprises = report["outcomes"].keys() - {"answered", "refused", "disconnected"}
    faults = report["stuck_prompts"] or report["lost_blocks"] or report["exit_status"]
    stalled = report["health_seconds"]["most"] > HEALTH_SECONDS
    return int(bool(surprises or faults or stalled or report["memory_spread"] > 0.05))


if __name__ == "__main__":
    sys.exit(main())
