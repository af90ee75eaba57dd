"""Who steps the engine: a thread of its own, or every rank's caller in lockstep."""

import itertools
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence

import paddle

from paddlegen.engine.core import Engine
from paddlegen.engine.task import Done, Event, Order, Progress, Task
from paddlegen.errors import GenerationError
from paddlegen.generation.request import digest
from paddlegen.ops import modes

Events = queue.SimpleQueue[tuple[int, Event]]
# New tasks, the ticket of one to cancel, or None to end the loop.
_Command = Sequence[Task] | int | None


class Loop(ABC):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Exception | None = None  # why it takes no more tasks
        self._tickets = itertools.count(1)

    @abstractmethod
    def prepare(self, make: Callable[[], list[Order]]) -> list[Order]:
        """The orders that `make` gives, fit to run."""

    def run(self, orders: Sequence[Order]) -> Generator[tuple[int, Progress | Done], None, None]:
        """Each event, with its order's place. An error, or closing the generator, cancels what is left."""
        events: Events = queue.SimpleQueue()
        tasks = {
            place: Task(order, lambda event, place=place: events.put((place, event)))  # type: ignore[misc]
            for place, order in enumerate(orders)
        }
        try:
            self.submit(list(tasks.values()))
            while tasks:
                place, event = self._next(events)
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Done):
                    del tasks[place]
                yield place, event
        finally:
            for task in tasks.values():
                self.cancel(task)

    def submit(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.ticket = next(self._tickets)
        self._take(tasks)

    def cancel(self, task: Task) -> None:
        task.cancelled = True
        self._take(task.ticket)

    def close(self) -> None:  # noqa: B027
        """Ends what still runs."""

    @abstractmethod
    def _take(self, command: Sequence[Task] | int) -> None: ...

    @abstractmethod
    def _next(self, events: Events) -> tuple[int, Event]: ...


def _obey(engine: Engine, command: Sequence[Task] | int) -> None:
    if isinstance(command, int):
        engine.cancel(command)
    else:
        for task in command:
            engine.add(task)


def _cut_short(cause: BaseException) -> GenerationError:
    return GenerationError(f"A step was cut short by {cause!r}.")


class Background(Loop):
    """Takes tasks from any thread. On several ranks, rank 0 has this loop and the others run `follow`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._inbox: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._work, args=[paddle.get_device()], name="paddlegen", daemon=True)
        self._thread.start()
        self._process = os.getpid()

    def prepare(self, make: Callable[[], list[Order]]) -> list[Order]:
        self._check_caller()
        with modes.eager():
            return make()

    def _check_caller(self) -> None:
        """Refuses one that would wait for ever."""
        if os.getpid() != self._process:
            raise GenerationError("An LLM does not survive a fork. Make one in each process, or share it by threads.")
        if threading.current_thread() is self._thread:
            raise GenerationError("A logits processor or stopping criterion cannot call the LLM that runs it.")

    def close(self) -> None:
        self._refuse_more(GenerationError("The model has been closed."))
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _refuse_more(self, failure: Exception) -> None:
        with self._lock:
            self.failure = self.failure or failure
            self._inbox.put(None)
        self.engine.interrupt(self.failure)

    def _take(self, command: Sequence[Task] | int) -> None:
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
        engine, going, connected = self.engine, True, self.engine.mesh.world.size > 1
        while going:
            commands = [] if engine.busy else [self._inbox.get()]
            while not self._inbox.empty():
                commands.append(self._inbox.get())
            going = None not in commands
            try:
                with modes.eager():
                    for command in (command for command in commands if command is not None):
                        _obey(engine, command)
                    if connected:
                        engine.mesh.world.broadcast_object([_portable(command) for command in commands])
                    if self.failure is None or (connected and going):
                        engine.step()
            except BaseException as cause:  # callers wait for this thread, even if a processor calls sys.exit
                error = cause if isinstance(cause, Exception) else _cut_short(cause)
                engine.fail(error)
                if connected:
                    # The ranks are out of step for good.
                    connected = False
                    self._refuse_more(error)
        engine.fail(self.failure or GenerationError())


def _portable(command: _Command) -> _Command:
    if command is None or isinstance(command, int):
        return command
    return [Task(task.order, ticket=task.ticket) for task in command]


def follow(engine: Engine) -> None:
    """Mirrors the `Background` loop of rank 0 until that is closed."""
    while None not in (commands := engine.mesh.world.broadcast_object(None)):
        for command in commands:
            _obey(engine, command)
        engine.step()


class Lockstep(Loop):
    """For ranks that all make the same calls. Each caller steps its own engine, so no thread races its collectives."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._lock = threading.RLock()

    def prepare(self, make: Callable[[], list[Order]]) -> list[Order]:
        mesh = self.engine.mesh
        with self._lock, mesh.together():
            orders = make()
            prompts, options = [order.prompt for order in orders], vars(orders[0].options.config) if orders else {}
            mesh.agree(lambda: {"the prompts": digest(prompts), **options})
            # Unseeded, each rank has drawn seeds of its own.
            for prompt, seed in zip(prompts, mesh.world.broadcast_object([p.seed for p in prompts]), strict=True):
                prompt.seed = seed
        return orders

    def _take(self, command: Sequence[Task] | int) -> None:
        with self._lock:
            _obey(self.engine, command)

    def _next(self, events: Events) -> tuple[int, Event]:
        with self._lock:
            while events.empty():
                try:
                    self.engine.step()
                except BaseException as error:
                    self.engine.fail(_cut_short(error))
                    raise
        return events.get()
