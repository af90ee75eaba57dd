"""Data replicas behind one port."""

import os
import signal
from pathlib import Path

from paddlegen.engine.routing import ReplicaRouter
from tests.server.plain_http import ENDLESS, TEXT, metrics, post, send, wait_for_running


def test_replicas_keep_their_prefixes_step_apart_and_end_together(serve, llm):
    server = serve("--data-parallel", 2, "--threads", 1, "--cache-bytes", "64M")
    first, second = ([token] * 100 for token in (300, 400))

    def cached(prompt):
        answer = post(server, TEXT, prompt=prompt, max_tokens=4)
        assert answer["choices"][0]["text"] == llm.generate(prompt, max_new_tokens=4).text
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(prompt) for prompt in (first, second, second, first, first, second)] == [0, 0, 96, 96, 96, 96]
    assert metrics(server)["cache_bytes"] == 2 * 64 << 20
    endless = ENDLESS | {"prompt": [first, second]}
    with send(server, TEXT, endless):
        wait_for_running(server, 2)
    seen = wait_for_running(server, 0)
    assert seen["cache_blocks_used"] == seen["cache_blocks_kept"] >= 12

    pid = server.process.pid
    other = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[1])
    with send(server, TEXT, endless | {"stream": False}) as connection:
        wait_for_running(server, 2)
        os.kill(other, signal.SIGSTOP)
        assert cached(first) == 96
        os.kill(other, signal.SIGKILL)
        assert connection.getresponse().status == 503
    assert server.process.wait(30) != 0


def test_a_known_prefix_counts_until_its_replica_is_much_busier():
    router, system = ReplicaRouter(3, 16, 100), list(range(400))
    chosen = [router.choose([*system, *[last] * 20], 1) for last in range(15)]
    assert chosen[:6] == [0] * 5 + [1]
    assert max(map(chosen.count, range(3))) <= 6
    for replica in chosen:
        router.finish(replica, 1)
    assert [router.choose([*system, *[last] * 20], 1) for last in (5, 0)] == [1, 0]


def test_a_short_common_start_does_not_leave_a_replica_idle_and_old_prompts_are_forgotten():
    router = ReplicaRouter(2, 16, 4)
    assert [router.choose([7] * 16 + [last] * 16, 1) for last in range(4)] == [0, 1, 0, 1]
    router = ReplicaRouter(2, 16, 4)
    chosen = []
    for token in 1, 1, 2, 3, 1:
        chosen.append(router.choose([token] * 64, 1))
        router.finish(chosen[-1], 1)
    assert chosen == [0, 0, 1, 0, 1]
