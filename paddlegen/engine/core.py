"""The engine itself. One thread at a time may use it, and all ranks must make the same calls."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from paddlegen.engine import direct
from paddlegen.engine.scheduler import Scheduler, Share
from paddlegen.engine.slot import Slot
from paddlegen.engine.task import Done, Event, Order, Sample, Task
from paddlegen.generation.decoder import Row
from paddlegen.generation.job import quick_turns
from paddlegen.models.runner import Runner
from paddlegen.ops.arrays import rows_of


class Load(NamedTuple):
    running: int
    waiting: int
    blocks_used: int  # by requests and by the prefix cache
    blocks_cached: int
    blocks: int
    preemptions: int


class Engine:
    def __init__(self, model: Any, tokenizer: Any, cache_bytes: int, batch_size: int, assistant: Any = None) -> None:
        self.model, self.tokenizer, self.assistant = model, tokenizer, assistant
        self.mesh = model._built.mesh
        self._cache_bytes, self._batch_size = cache_bytes, batch_size
        self._slots: dict[int, Slot] = {}
        self._direct: dict[int, Task] = {}
        self._interruption: Exception | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._runner = Runner(self.model._built)
        # Shards differ in size, but all ranks must plan alike.
        block_bytes = max(self.mesh.world.gather_objects(self._runner.pools["decoder"].block_bytes))
        self.scheduler = Scheduler(self._runner, self._cache_bytes // block_bytes, self._batch_size)

    @property
    def busy(self) -> bool:
        return bool(self._slots or self._direct)

    @property
    def load(self) -> Load:
        """Any thread may ask."""
        s = self.scheduler
        waiting = len(s.waiting) + len(self._direct)
        return Load(len(s.running), waiting, s.pool.used, len(s.prefixes), s.pool.limit, s.preemptions)

    def check(self, order: Order) -> None:
        """Refuses an order that can never fit. Any thread may ask."""
        self.scheduler.check(order.prompt, order.options.width)

    def add(self, task: Task) -> None:
        options = task.order.options
        if not task.order.prompt.limit:
            task.deliver(Done([Sample([], "length", 0.0)] * options.config.num_return_sequences))
        elif options.direct:
            self._direct[task.ticket] = task
        else:
            if not self._slots and self._runner.built is not self.model._built:
                self._start_afresh()  # the model has new weights
            self._slots[task.ticket] = Slot(task, self._runner, self.tokenizer)
            self.scheduler.waiting.append(self._slots[task.ticket])

    def cancel(self, ticket: int) -> None:
        """Does nothing if the task has ended."""
        self._direct.pop(ticket, None)
        if ticket in self._slots:
            if self._slots[ticket] in self.scheduler.running:
                self.scheduler.keep(self._slots[ticket])
            self.scheduler.remove(self._slots.pop(ticket))

    def interrupt(self, error: Exception) -> None:
        """Ends a call of `model.generate`, which is one long step, with this error. Any thread may call it."""
        self._interruption = error
        for task in list(self._direct.values()):
            task.cancelled = True

    def fail(self, error: Exception) -> None:
        """Ends every task with this error, and trusts no block that was being written."""
        tasks = [slot.task for slot in self._slots.values()] + list(self._direct.values())
        self._slots, self._direct = {}, {}
        self._runner = Runner(self.model._built)
        self.scheduler = Scheduler(self._runner, self.scheduler.blocks, self._batch_size)
        for task in tasks:
            task.deliver(error)

    @paddle.no_grad()
    def step(self) -> None:
        """One pass through the model, and then one whole batch of the tasks that need `model.generate`."""
        if shares := self.scheduler.plan():
            self._run(shares)
        if self._direct:
            first = next(iter(self._direct.values())).order.options
            fellows = itertools.takewhile(lambda task: task.order.options is first, self._direct.values())
            tasks = list(itertools.islice(fellows, max(1, self._batch_size // first.width)))
            for task, event in zip(tasks, direct.run(self.model, self.tokenizer, self.assistant, tasks), strict=True):
                del self._direct[task.ticket]
                task.deliver(self._interruption or event)

    def _run(self, shares: Sequence[Share]) -> None:
        deciding = [share.slot for share in shares if share.decides]
        rows, wanted = [], []
        for _, pieces, decides in shares:
            # The runner reads a row to its end, so a part of a row goes as a shorter row on the same cache.
            rows += [row if decides else Row(row.prompt, row.tokens[:stop], row.state) for row, _, stop in pieces]
            wanted += [int(decides or not deciding)] * len(pieces)
        hidden = self._runner.hidden(rows, wanted)
        for slot in (share.slot for share in shares if not share.slot.job.steps):
            self.scheduler.keep(slot)
        if deciding:
            logits = self._runner.logits(hidden)
            parts = [logits] * len(deciding)
            if logits is not None and len(deciding) > 1:
                jobs = [slot.job for slot in deciding]
                spans = itertools.pairwise(itertools.accumulate((len(job.rows) for job in jobs), initial=0))
                turns = zip(quick_turns(jobs, logits), spans, strict=True)
                parts = [turn or rows_of(logits, list(range(*span))) for turn, span in turns]
            for slot, part in zip(deciding, parts, strict=True):
                self._advance(slot, part)

    def _advance(self, slot: Slot, logits: Any) -> None:
        try:
            turn = slot.job.settle(logits)
        except Exception as error:
            self._end(slot, error)
            return
        slot.report(turn)
        if any(turn.reasons):
            self.scheduler.keep(slot)
        slot.job.follow(turn)
        if not slot.job.rows:
            self._end(slot, slot.outcome())

    def _end(self, slot: Slot, event: Event) -> None:
        self.scheduler.remove(self._slots.pop(slot.task.ticket))
        slot.task.deliver(event)
