"""Data replicas behind rank 0. Each has a `BackgroundLoop` of its own, so none waits for another's steps."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddlegen.backends import modes
from paddlegen.decoding.results import Progress
from paddlegen.engine.core import Engine, Load, sendable
from paddlegen.engine.loops import BackgroundLoop, Command
from paddlegen.engine.request import EngineRequest, Event
from paddlegen.engine.routing import ReplicaRouter
from paddlegen.errors import GenerationError
from paddlegen.parallel.mesh import Mesh

_COMMANDS, _REPORTS = "commands", "reports"
_MOST_BLOCKS = 1 << 16  # of prompts, that the router remembers for one replica


class _Report(NamedTuple):
    """What a replica tells rank 0 after a step. None in its place says that it has ended."""

    events: list[tuple[int, Event]]
    load: Load
    failure: Exception | None


class _Routed(NamedTuple):
    replica: int
    width: int
    deliver: Callable[[Event], None]


class RoutingLoop(BackgroundLoop):
    """Rank 0's loop. It steps the first replica, and sends the other replicas' requests to their `serve_replica`."""

    def __init__(self, engine: Engine, mesh: Mesh, describe: Callable[[Any], Any]) -> None:
        cache = engine.scheduler.cache
        assert cache is not None
        blocks = min([_MOST_BLOCKS, *(cache.shares[spec] for spec in cache.block_pools if not spec.window)])
        self._router = ReplicaRouter(mesh.data.size, cache.block_size, blocks if cache.prefixes else 0)
        self._world, self._leaders = mesh.world, mesh.replica_leaders
        self._routed: dict[int, _Routed] = {}
        self._loads = dict.fromkeys(range(1, mesh.data.size), engine.load)
        super().__init__(engine, engine.leave_replicas(), describe)
        self._listeners = [threading.Thread(target=self._listen, args=[each], daemon=True) for each in self._loads]
        for listener in self._listeners:
            listener.start()

    @property
    def load(self) -> Load:
        return Load(*map(sum, zip(self.engine.load, *self._loads.values(), strict=True)))

    def close(self) -> None:
        super().close()
        for listener in self._listeners:
            if listener is not threading.current_thread():
                listener.join()

    def _refuse_more(self, failure: Exception) -> None:
        with self._lock:
            for leader in self._leaders[1:] if self.failure is None else ():
                self._world.send_object(None, leader, _COMMANDS)
            super()._refuse_more(failure)

    def take(self, command: Command) -> None:
        with self._lock:
            if self.failure is not None:
                super().take(command)
            elif not isinstance(command, int):
                self._route(command)
            elif (routed := self._forget(command)) is not None:
                self._send(routed.replica, command)

    def _route(self, requests: Sequence[EngineRequest]) -> None:
        by_replica = defaultdict(list)
        for request in requests:
            replica = self._router.choose(request.prompt.tokens(), request.plan.width)
            self._routed[request.id] = _Routed(replica, request.plan.width, request.deliver)
            request.deliver = functools.partial(self._deliver, request.id)
            by_replica[replica].append(request)
        for replica, own in by_replica.items():
            self._send(replica, own)

    def _send(self, replica: int, command: Command) -> None:
        if replica:
            sent = command if isinstance(command, int) else self._describe(command)
            self._world.send_object(sent, self._leaders[replica], _COMMANDS)
        else:
            super().take(command)

    def _forget(self, request_id: int) -> _Routed | None:
        with self._lock:
            if (routed := self._routed.pop(request_id, None)) is not None:
                self._router.finish(routed.replica, routed.width)
        return routed

    def _deliver(self, request_id: int, event: Event) -> None:
        routed = self._routed.get(request_id) if isinstance(event, Progress) else self._forget(request_id)
        if routed is not None:  # else it has been cancelled
            routed.deliver(event)

    def _listen(self, replica: int) -> None:
        try:
            while (report := self._world.receive_object(self._leaders[replica], _REPORTS)) is not None:
                self._loads[replica] = report.load
                for request_id, event in report.events:
                    self._deliver(request_id, event)
                if report.failure is not None:
                    self._refuse_more(report.failure)
        except Exception as error:
            self._refuse_more(error)
        with self._lock:
            left = [request_id for request_id, routed in self._routed.items() if routed.replica == replica]
        for request_id in left:
            self._deliver(request_id, self.failure or GenerationError())


def serve_replica(
    engine: Engine, mesh: Mesh, describe: Callable[[Any], Any], rebuild: Callable[[Any], Sequence[EngineRequest]]
) -> None:
    """Runs on the first rank of every replica but the first, until rank 0 closes its `RoutingLoop`."""
    events: list[tuple[int, Event]] = []
    reported = engine.load

    def deliver(request_id: int, event: Event) -> None:
        events.append((request_id, sendable(event)))

    def report() -> None:
        nonlocal reported
        if (load := engine.load) != reported or events or loop.failure:
            mesh.world.send_object(_Report(events, load, sendable(loop.failure)), 0, _REPORTS)
            reported = load
            events.clear()

    loop = BackgroundLoop(engine, engine.leave_replicas(), describe, after_step=report)
    try:
        while (command := mesh.world.receive_object(0, _COMMANDS)) is not None:
            if not isinstance(command, int):
                with modes.eager():
                    command = rebuild(command)
                for request in command:
                    request.deliver = functools.partial(deliver, request.id)
            loop.take(command)
    finally:
        loop.close()
    mesh.world.send_object(None, 0, _REPORTS)
