"""Who steps a long-lived engine: a thread of its own, or every rank's caller in lockstep."""

import functools
import itertools
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any

import paddle

from paddlegen.backends import modes
from paddlegen.decoding.results import Done, Progress
from paddlegen.engine.core import Engine, Load
from paddlegen.engine.request import EngineRequest, Event
from paddlegen.errors import GenerationError
from paddlegen.parallel.mesh import Mesh

Events = queue.SimpleQueue[tuple[int, Event]]
# The requests of a new call, or the id of one to cancel. None in its place ends a loop.
Command = Sequence[EngineRequest] | int


class EngineLoop(ABC):
    """Submits requests to an engine, and sees that it is stepped. `mesh` has all ranks that step together."""

    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        self.engine, self.mesh = engine, mesh
        self.failure: Exception | None = None  # why it takes no more requests
        self._ids = itertools.count(1)

    @property
    def load(self) -> Load:
        """The engine's counts, which any thread may read."""
        return self.engine.load

    @abstractmethod
    def prepare(self, make: Callable[[], Any], agree: Callable[[Any], None]) -> Any:
        """Calls `make`, which builds requests. If each rank builds its own, `agree` then compares the results."""

    def run(self, requests: Sequence[EngineRequest]) -> Generator[tuple[int, Progress | Done], None, None]:
        """Each event, with its request's index. An error, or closing the generator, cancels what is left."""
        events: Events = queue.SimpleQueue()
        unfinished = dict(enumerate(requests))
        try:
            self.submit(requests, lambda index, event: events.put((index, event)))
            while unfinished:
                index, event = self._next(events)
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Done):
                    del unfinished[index]
                yield index, event
        finally:
            for request in unfinished.values():
                self.cancel(request)

    def submit(self, requests: Sequence[EngineRequest], deliver: Callable[[int, Event], None]) -> None:
        """Starts the requests without waiting. `deliver` gets each event with its request's index."""
        for index, request in enumerate(requests):
            request.id, request.deliver = next(self._ids), functools.partial(deliver, index)
        if requests:
            self.take(requests)

    def cancel(self, request: EngineRequest) -> None:
        self.take(request.id)

    def close(self) -> None:  # noqa: B027
        """Ends the requests that still run."""

    @abstractmethod
    def take(self, command: Command) -> None:
        """Passes a command on to the engine. Its requests have their ids already."""

    @abstractmethod
    def _next(self, events: Events) -> tuple[int, Event]: ...


def _obey(engine: Engine, command: Command) -> None:
    if isinstance(command, int):
        engine.cancel(command)
    else:
        for request in command:
            engine.add(request)


def _cut_short(cause: BaseException) -> GenerationError:
    return GenerationError(f"A step was cut short by {cause!r}.")


class BackgroundLoop(EngineLoop):
    """Takes requests from any thread. On several ranks, rank 0 has this loop and the others run `follow`.

    `describe` turns a call's requests into what those ranks need to make their own.
    """

    def __init__(
        self, engine: Engine, mesh: Mesh, describe: Callable[[Any], Any], after_step: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(engine, mesh)
        self._after_step = after_step
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._lock, self._describe, self._process = threading.RLock(), describe, os.getpid()
        self._thread = threading.Thread(target=self._work, args=[paddle.get_device()], name="paddlegen", daemon=True)
        self._thread.start()

    def prepare(self, make: Callable[[], Any], agree: Callable[[Any], None]) -> Any:
        self._check_caller()
        with modes.eager():
            return make()

    def close(self) -> None:
        self._refuse_more(GenerationError("The model has been closed."))
        # A garbage collection may close an LLM at any point, even where the engine's thread must wait for this one.
        if self._thread is not threading.current_thread() and not modes.blocks_eager():
            self._thread.join()

    def _check_caller(self) -> None:
        """Refuses a caller that would wait for ever."""
        if os.getpid() != self._process:
            raise GenerationError("An LLM does not survive a fork. Make one in each process, or share it by threads.")
        if threading.current_thread() is self._thread:
            raise GenerationError("A logits processor or stopping criterion cannot call the LLM that runs it.")

    def _refuse_more(self, failure: Exception) -> None:
        with self._lock:
            self.failure = self.failure or failure
            self._inbox.put(None)

    def take(self, command: Command) -> None:
        with self._lock:
            if self.failure is None:
                self._inbox.put(command)
            elif not isinstance(command, int):
                raise self.failure

    def _next(self, events: Events) -> tuple[int, Event]:
        self._check_caller()
        return events.get()

    def _work(self, device: str) -> None:
        paddle.set_device(device)
        engine, going, connected = self.engine, True, self.mesh.world.size > 1
        while going:
            commands = [] if engine.busy else [self._inbox.get()]
            while not self._inbox.empty():
                commands.append(self._inbox.get())
            going = None not in commands
            try:
                with modes.eager(), paddle.no_grad():
                    for command in (command for command in commands if command is not None):
                        _obey(engine, command)
                    if connected:
                        described = [self._describe(each) if isinstance(each, Sequence) else each for each in commands]
                        self.mesh.world.broadcast_object(described)
                    if self.failure is None or (connected and going):
                        engine.step()
            except BaseException as cause:  # callers wait for this thread, even if a processor calls sys.exit
                error = cause if isinstance(cause, Exception) else _cut_short(cause)
                engine.fail(error)
                if connected:
                    # The ranks are out of step for good.
                    connected = False
                    self._refuse_more(error)
            self._after_step()
        engine.fail(self.failure or GenerationError())


@paddle.no_grad()
def follow(engine: Engine, mesh: Mesh, rebuild: Callable[[Any], Sequence[EngineRequest]]) -> None:
    """Mirrors the `BackgroundLoop` of rank 0 until that is closed. `rebuild` is the inverse of its `describe`."""
    while None not in (commands := mesh.world.broadcast_object(None)):
        for command in commands:
            _obey(engine, command if isinstance(command, int) else rebuild(command))
        engine.step()


class LockstepLoop(EngineLoop):
    """For ranks that all make the same calls. Each caller steps its own engine, so no thread races its collectives."""

    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        super().__init__(engine, mesh)
        self._lock = threading.RLock()

    def prepare(self, make: Callable[[], Any], agree: Callable[[Any], None]) -> Any:
        with self._lock, self.mesh.together():
            agree(made := make())
        return made

    def take(self, command: Command) -> None:
        with self._lock:
            _obey(self.engine, command)

    def _next(self, events: Events) -> tuple[int, Event]:
        with self._lock, paddle.no_grad():
            while events.empty():
                try:
                    self.engine.step()
                except BaseException as error:
                    self.engine.fail(_cut_short(error))
                    raise
            # No pipeline message may stay in flight, since the caller may now make collective calls of its own.
            self.engine.drain()
        return events.get()
