"""The engine's step. One thread at a time may use an engine, and all ranks must make the same calls."""

import dataclasses
import itertools
import sys
from collections import defaultdict, deque
from typing import Any, NamedTuple

from paddlegen.decoding.batching import run_together
from paddlegen.decoding.logits.vocabulary import Logits
from paddlegen.decoding.results import Done, Result
from paddlegen.decoding.search.base import StepOutput
from paddlegen.decoding.sequence import Runner
from paddlegen.decoding.speculative.proposers import Proposer
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.request import EngineRequest, Event, RequestState
from paddlegen.engine.scheduler import ScheduledRequest, Scheduler
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.mesh import Mesh
from paddlegen.parallel.wire import portable

# For each request that sampled in a step, what its search decided or raised.
_Outputs = list[StepOutput | Exception]


class Load(NamedTuple):
    running: int
    waiting: int
    blocks_used: int  # by requests and by the prefix cache; a recurrent state counts as one
    blocks_cached: int
    blocks: int
    preemptions: int
    bytes_used: int  # these two on this rank
    bytes: int


class Engine:
    """Runs requests step by step. `cache` and `batch_size` limit a long-lived engine; `generate` gives neither."""

    def __init__(self, mesh: Mesh, cache: KVCache | None = None, batch_size: int = sys.maxsize) -> None:
        self.mesh, self.scheduler = mesh, Scheduler(mesh.pipeline.size, cache, batch_size)
        self._requests: dict[int, EngineRequest] = {}  # of all data replicas
        self._states: dict[int, RequestState] = {}  # of this replica
        self._added = itertools.count()
        self._in_flight: deque[tuple[list[RequestState], _Outputs]] = deque()
        self._events: list[tuple[int, Event]] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight)

    @property
    def load(self) -> Load:
        """The engine's counts, which any thread may read."""
        running, cache = len(self.scheduler.running), self.scheduler.cache
        assert isinstance(cache, KVCache)
        used = sum(pool.used for pool in cache.pools.values())
        cached = sum(len(prefixes.blocks) for prefixes in cache.prefixes.values())
        waiting, blocks = max(len(self._states) - running, 0), sum(cache.shares.values())
        size = sum(pool.used * pool.block_bytes for pool in cache.pools.values())
        return Load(running, waiting, used, cached, blocks, self.scheduler.preemptions, size, cache.bytes)

    def leave_replicas(self) -> Mesh:
        """Detaches the engine from the other replicas, so that it runs all requests it gets. Returns its own mesh."""
        if self.mesh.data.size > 1:
            self.mesh = dataclasses.replace(self.mesh, data=Axis(), world=self.mesh.replica)
        return self.mesh

    def add(self, request: EngineRequest) -> None:
        if not request.prompt.limit:
            request.deliver(Done([Result([], "length", 0.0)] * request.plan.config.num_return_sequences, {}))
            return
        self._requests[request.id] = request
        if next(self._added) % self.mesh.data.size == self.mesh.data.rank:
            self._states[request.id] = RequestState(request)
            self.scheduler.add(self._states[request.id])

    def cancel(self, request_id: int) -> None:
        """Ends a request without an event, unless it has ended already."""
        self._requests.pop(request_id, None)
        if request_id in self._states:
            self.scheduler.remove(self._states.pop(request_id))

    def fail(self, error: Exception) -> None:
        """Ends every request with this error."""
        self._in_flight.clear()
        self._events.clear()
        for request in list(self._requests.values()):
            self.cancel(request.id)
            request.deliver(error)

    def step(self) -> None:
        """Schedule, forward, sample, update.

        In a pipeline the update of a step waits until as many steps are in flight as there are stages. Every rank
        waits equally long, so all of them schedule alike.
        """
        if scheduled := self.scheduler.schedule():
            self._in_flight.append(self._execute(scheduled))
        if self._in_flight and (not scheduled or len(self._in_flight) == self.mesh.pipeline.size):
            self._update(*self._in_flight.popleft())
        self._deliver()

    def drain(self) -> None:
        """Finishes the steps that are in flight."""
        while self._in_flight:
            self._update(*self._in_flight.popleft())
        # Only once: data replicas exchange their events here, and need not have equally many steps in flight.
        self._deliver()

    def _execute(self, scheduled: list[ScheduledRequest]) -> tuple[list[RequestState], _Outputs]:
        # There is one runner, unless some requests began before the model got new weights, or use a user's Layer.
        by_runner = defaultdict(list)
        for each in scheduled:
            by_runner[each.state.request.runner].append(each)
        states: list[RequestState] = []
        outputs: _Outputs = []
        for runner, own in by_runner.items():
            try:
                outputs += self._forward_and_sample(runner, own)
                states += [each.state for each in own if each.samples]
            except Exception as error:
                if self.mesh.world.size > 1:
                    raise  # the ranks are out of step
                states += [each.state for each in own]
                outputs += [error] * len(own)
        for state in states:
            state.awaiting_update = True
        if states and self.mesh.pipeline.size > 1 and self.mesh.is_last_stage:
            self.mesh.from_last_stage([sendable(output) for output in outputs])
        return states, outputs

    def _forward_and_sample(self, runner: Runner, scheduled: list[ScheduledRequest]) -> _Outputs:
        for each in scheduled:
            each.state.group.start()
            if each.picture_budget:
                runner.encode_pictures(each.state.group.sequences[0], each.picture_budget)
        packed = [span for each in scheduled for span in each.spans]
        hidden, values = runner.forward(packed) if packed else (None, None)
        if values is None:
            return []
        logits, steps, first = Logits(values, runner.vocabulary, hidden), [], 0
        for state, spans, samples, _ in scheduled:
            if samples:
                steps.append(state.group.search_step(logits, first))
                first += sum([span.outputs for span in spans])
        return run_together(steps)

    def _update(self, states: list[RequestState], outputs: _Outputs) -> None:
        if states and not self.mesh.is_last_stage:
            outputs = self.mesh.from_last_stage(None)
        drafting: dict[Proposer, list[RequestState]] = defaultdict(list)
        for state, output in zip(states, outputs, strict=True):
            request, state.awaiting_update = state.request, False
            if request.id not in self._states:
                continue  # cancelled in flight
            if isinstance(output, Exception):
                self._finish(state, output)
                continue
            if request.streamed:
                self._events += [(request.id, event) for event in output.progress]
            if output.done is not None:
                self._finish(state, output.done._replace(cached_tokens=state.cached_tokens))
                continue
            state.group.follow(output.continuations)
            state.steps += 1
            if request.proposer is not None and state in self.scheduler.running:
                drafting[request.proposer].append(state)
        for proposer, own in drafting.items():
            self._add_drafts(proposer, own)

    def _add_drafts(self, proposer: Proposer, states: list[RequestState]) -> None:
        requests = [request for state in states for request in state.group.draft_requests()]
        drafts: Any = None
        # A replica's first rank drafts for all of it, since a draft model's last bits may differ between machines.
        if self.mesh.stage.rank == self.mesh.pipeline.rank == 0:
            try:
                drafts = proposer.propose(requests)
            except Exception as error:
                drafts = error if self.mesh.world.size == 1 else portable(error)
        for axis in (self.mesh.stage, self.mesh.pipeline):
            drafts = axis.broadcast_object(drafts, topic="drafts")
        if isinstance(drafts, Exception):
            for state in states:
                self._finish(state, drafts)
            return
        for request, draft in zip(requests, drafts, strict=True):
            request.sequence.tokens += draft
            request.sequence.tentative, request.sequence.outputs = len(draft), 1 + len(draft)

    def _finish(self, state: RequestState, event: Event) -> None:
        self.scheduler.remove(self._states.pop(state.request.id))
        self._events.append((state.request.id, event))

    def _deliver(self) -> None:
        events, self._events = self._events, []
        if self.mesh.data.size > 1:
            replicas = self.mesh.data.gather_objects([(each, sendable(event)) for each, event in events])
            events = [event for own in replicas for event in own]
        for request_id, event in events:
            request = self._requests[request_id]
            if isinstance(event, Done | Exception):
                del self._requests[request_id]
            request.deliver(event)


def sendable(value: Any) -> Any:
    """The value, or for an exception one that can be sent to another rank."""
    return portable(value) if isinstance(value, Exception) else value
