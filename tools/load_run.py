"""A bounded load run against a server that it starts itself, on loopback.

    python tools/load_run.py MODEL [--requests 2000] [--clients 32]

A tenth of the clients' requests are malformed, and a tenth are abandoned. It prints its figures as JSON, and fails on
a 5xx, a stuck request, a lost block, or memory that moves by over 5% after the warm-up.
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
WARM_UP = 0.25  # of the requests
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


def connect(address: str) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE))


def metrics(address: str) -> dict[str, float]:
    with connect(address) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {sample.name.removeprefix("paddlegen_"): sample.value for family in families for sample in family.samples}


def request(address: str, number: int) -> str:
    """Makes one request, and says how it went."""
    rng, malformed, leaves = random.Random(number), number % 10 == 3, number % 10 == 7
    prompt = " ".join([rng.choice(WORDS[:3])] * 20 + rng.choices(WORDS, k=rng.randint(1, 30)))
    fields = {"prompt": prompt, "max_tokens": rng.randint(1, 48), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    if leaves:
        fields = {"prompt": prompt, "max_tokens": 100, "min_new_tokens": 100, "stream": fields["stream"]}
    try:
        with connect(address) as connection:
            connection.request("POST", "/v1/completions", rng.choice(MALFORMED) if malformed else json.dumps(fields))
            if leaves:
                if fields["stream"]:
                    connection.getresponse().close()
                else:
                    time.sleep(rng.random() / 5)
                return "disconnected"
            response = connection.getresponse()
            body = response.read()
    except TimeoutError:
        return "stuck"
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    if response.status != (400 if malformed else 200):
        return f"status {response.status}"
    return "refused" if malformed else "cut short" if fields["stream"] and b"[DONE]" not in body else "answered"


def measure(address: str, requests: int, clients: int) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(clients) as pool:
        for done, outcome in enumerate(pool.map(lambda number: request(address, number), range(requests)), 1):
            outcomes[outcome] += 1
            if outcome == "stuck":
                pool.shutdown(wait=False, cancel_futures=True)
                break
            if done >= WARM_UP * requests and done % max(requests // 40, 1) == 0:
                memory.append(metrics(address)["process_resident_memory_bytes"] / 2**20)
    deadline = time.monotonic() + 30
    while (last := metrics(address))["prompts_running"] + last["prompts_waiting"] and time.monotonic() < deadline:
        time.sleep(0.1)
    memory.append(last["process_resident_memory_bytes"] / 2**20)
    return {
        "outcomes": dict(outcomes),
        "server_errors": sum(count for outcome, count in outcomes.items() if outcome.startswith("status 5")),
        "stuck_prompts": int(last["prompts_running"] + last["prompts_waiting"]),
        "lost_blocks": int(last["cache_blocks_used"] - last["cache_blocks_kept"]),
        "preemptions": int(last["preemptions_total"]),
        "memory_mb": {"warm": round(memory[0], 1), "most": round(max(memory), 1), "last": round(memory[-1], 1)},
        "memory_spread": round(max(memory) / min(memory) - 1, 4),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cache-bytes", default="256M", help="small enough to be full by the end of the warm-up")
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
            report = measure(line.strip().rpartition("//")[2], given.requests, given.clients)
            server.terminate()
            report["exit_status"] = server.wait(PATIENCE)
        finally:
            server.kill()
    print(json.dumps(report, indent=2))
    surprises = report["outcomes"].keys() - {"answered", "refused", "disconnected"}
    faults = report["stuck_prompts"] or report["lost_blocks"] or report["exit_status"]
    return int(bool(surprises or faults or report["memory_spread"] > 0.05))


if __name__ == "__main__":
    sys.exit(main())
