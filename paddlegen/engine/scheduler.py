"""Decides which tokens go into each step, within the cache's blocks. It touches no tensor.

Three rules keep it fair:
- Running requests take turns. When they do not all fit one step, those that were served longest ago go first.
- Each call has a queue of its own, and the shortest waiting request is admitted first, with credit for its wait.
- When the cache is full, a request that is much longer makes way for a short one, and is recomputed later.
"""

import bisect
import itertools
import sys
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from paddlegen.backends.attention import CacheSpec
from paddlegen.decoding.sequence import Sequence, TokenSpan
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.request import EngineRequest, RequestState
from paddlegen.errors import InputError

_MUCH_LONGER = 4  # a request makes way for one with a quarter of its tokens left to compute
_LEAST_STEPS = 16  # a request runs for so many steps before it makes way again, so that it too comes to an end


class ScheduledRequest(NamedTuple):
    """A request's part of one step."""

    state: RequestState
    spans: list[TokenSpan]
    samples: bool  # all its sequences reach their ends, so its search takes a step


class Scheduler:
    """Without a cache to share out, as in `generate`, every request runs at once and is read whole."""

    def __init__(self, stages: int, cache: KVCache | None = None, batch_size: int = sys.maxsize) -> None:
        self.cache, self.batch_size, self._stages = cache, batch_size, stages
        self.running: dict[RequestState, None] = {}  # in the order of their turns
        self.waiting: dict[Hashable, deque[RequestState]] = {}
        self.preemptions = self._clock = 0
        self._admissions = itertools.count()
        self._pools = {} if cache is None else cache.pools
        self._step_tokens = sys.maxsize if cache is None else cache.backend.step_tokens
        # A pass holds blocks for all of its tokens, so reading more than a window at once would undo the window.
        self.longest_span = min(self._step_tokens, (cache and cache.window) or sys.maxsize)

    def check(self, request: EngineRequest) -> None:
        """Lowers a request's limit to what the cache holds for it alone, since it may well end before that.

        Refuses one that is sure not to fit. Any thread may call it.
        """
        cache, prompt, plan = self.cache, request.prompt, request.plan
        if cache is None or request.runner.cache is None or not prompt.limit:
            return

        def blocks(new: int) -> int:
            length = len(prompt.ids) + new - 1 + (plan.plugin.lookahead if plan.plugin else 0)
            needs = [_most_blocks(cache, spec, request, length, plan.width, self.longest_span) for spec in self._pools]
            return max(needs, default=0)

        if blocks(prompt.limit) <= cache.blocks:
            return
        least = prompt.limit if prompt.targets else min(plan.config.min_new_tokens or 1, prompt.limit)
        if blocks(least) > cache.blocks:
            raise InputError(
                f"A prompt of {len((prompt.source or prompt).ids)} tokens with at least {plan.width} x {least} more "
                f"needs a cache of {blocks(least) * cache.block_size} tokens, but this one holds "
                f"{cache.blocks * cache.block_size}. Raise cache_bytes."
            )
        prompt.limit = bisect.bisect_right(range(1, prompt.limit), cache.blocks, key=blocks)

    def add(self, state: RequestState) -> None:
        state.queued_at = self._clock
        if self.cache is None:
            self.running[state] = None
        else:
            self.waiting.setdefault(state.request.call, deque()).append(state)

    def remove(self, state: RequestState) -> None:
        if state in self.running:
            del self.running[state]
            state.group.release()
        else:
            self._dequeue(state)

    def schedule(self) -> list[ScheduledRequest]:
        self._clock += 1
        if self.waiting:
            self._admit()
        # A pipeline has a micro-batch in flight for each stage, so that all stages work at once.
        rows = min(self.batch_size, -(-sum([state.width for state in self.running]) // self._stages))
        tokens, scheduled = self._step_tokens, []
        promised: Counter[Any] = Counter()
        for state in list(self.running):
            if state.awaiting_update or state not in self.running:
                continue
            if state.request.runner.cache is None:
                # A user's Layer runs its prompts in lockstep, in a forward pass of their own.
                spans = [TokenSpan(sequence, len(sequence.tokens), 1) for sequence in state.group.sequences]
                scheduled.append(ScheduledRequest(state, spans, True))
            elif state.width <= rows or not scheduled:
                spans, samples = self._prepare_spans(state, min(tokens, self.longest_span))
                if spans and self._reserve(state, spans, promised, scheduled):
                    scheduled.append(ScheduledRequest(state, spans, samples))
                    count = sum([span.stop - span.sequence.computed for span in spans])
                    rows, tokens = rows - state.width, tokens - count - self._unread_source(state)
                    # A prompt that one more step will finish keeps its turn.
                    if samples or state.unread - count > self._step_tokens:
                        self.running[state] = self.running.pop(state)
        return scheduled

    def _prepare_spans(self, state: RequestState, budget: int) -> tuple[list[TokenSpan], bool]:
        """Gives the sequences the cache that others have computed for them, and then returns `_spans`."""
        group = state.group
        first, *others = sequences = group.sequences
        end = len(first.tokens) - first.outputs
        # After a preemption no sequence has a cache. The first then computes the prompt, and the others fork it.
        sharing = bool(others) and end > 0 and not (others[0].computed or group.plan.records_layers)
        if sharing:
            end = min(len(group.prompt.ids), *(len(each.tokens) - each.outputs for each in sequences))
        if (sharing or not others) and first.computed < end and group.plan.config.use_cache:
            skipped = group.runner.reuse_prefix(first, end)
            state.cached_tokens += 0 if state.steps or state.preempted else skipped
        if sharing:
            if first.computed < end:
                return [TokenSpan(first, min(end, first.computed + budget), 0)] if budget > 0 else [], False
            for other in others:
                group.runner.release(other, reusable=False)
                other.cache, other.computed = group.runner.fork(first).cache, first.computed
        return self._spans(sequences, budget)

    @staticmethod
    def _spans(sequences: list[Sequence], budget: int) -> tuple[list[TokenSpan], bool]:
        """As many uncomputed tokens as the budget allows, and whether that is all. Plain decoding is always allowed."""
        lacking = sum([len(each.tokens) - each.computed for each in sequences])
        # Many outputs with no tentative token are a text that is being scored, which counts as a prompt does.
        if lacking <= budget or lacking == sum([each.outputs if each.tentative else 1 for each in sequences]):
            return [TokenSpan(each, len(each.tokens), each.outputs) for each in sequences], True
        spans = []
        for each in sequences:
            # The outputs wait for the step in which all sequences end together.
            if (count := min(len(each.tokens) - each.outputs - each.computed, budget)) > 0:
                spans.append(TokenSpan(each, each.computed + count, 0))
                budget -= count
        return spans, False

    def _reserve(self, state: RequestState, spans: list[TokenSpan], promised: Any, scheduled: list[Any]) -> bool:
        """Finds blocks for the spans, if need be at the cost of younger requests. So the oldest always goes on."""
        if self.cache is None:
            return True
        needed = {spec: self.cache.needed(spec, spans) for spec in self._pools}
        while not all(self.cache.make_room(spec, promised[spec] + blocks) for spec, blocks in needed.items()):
            younger = [other for other in self.running if other.admission > state.admission]
            younger = [other for other in younger if all(other is not each.state for each in scheduled)]
            if not younger:
                return False
            self._preempt(max(younger, key=lambda other: other.admission))
        promised.update(needed)
        return True

    def _admit(self) -> None:
        """Moves waiting requests to the running ones, until the next one finds no room in the cache."""
        rows: Counter[Hashable] = Counter()
        for each in self.running:
            rows[each.request.call] += each.width
        free = None  # counted only when needed, as that visits every block in use
        while state := self._next_waiting(rows):
            request = state.request
            if request.runner.cache is None:
                # A user's Layer needs no blocks, and starts its whole batch at once.
                admitted = [each for each in self.waiting[request.call] if each.request.runner is request.runner]
            else:
                admitted, free = [state], free or _FreeBlocks(request.runner.cache, self.running, self.longest_span)
                if not free.take(state) and self.running:
                    if not self._make_way(state):
                        return
                    free = None
                    continue
            for each in admitted:
                self._dequeue(each)
                each.admission, each.steps_at_admission = next(self._admissions), each.steps
                self.running[each] = None
                rows[request.call] += each.width

    def _next_waiting(self, rows: Counter[Hashable]) -> RequestState | None:
        """Of the queues' heads, the shortest after credit for waiting. No call has more than a batch of `rows`."""
        heads = [
            queue[0]
            for call, queue in self.waiting.items()
            if not rows[call] or rows[call] + queue[0].width <= self.batch_size
        ]
        return min(heads, key=lambda state: state.queued_at + state.work_left, default=None)

    def _make_way(self, short: RequestState) -> bool:
        """Preempts the longest running request of another call, if that is much longer than this one."""
        others = [
            state
            for state in self.running
            if state.request.call is not short.request.call and state.steps - state.steps_at_admission >= _LEAST_STEPS
        ]
        longest = max(others, key=lambda state: state.work_left, default=None)
        if longest is None or longest.work_left < _MUCH_LONGER * short.work_left:
            return False
        self._preempt(longest)
        return True

    def _preempt(self, state: RequestState) -> None:
        self.remove(state)
        state.queued_at, state.preempted = self._clock, True
        self.waiting.setdefault(state.request.call, deque()).appendleft(state)
        self.preemptions += 1

    def _dequeue(self, state: RequestState) -> None:
        queue = self.waiting[state.request.call]
        queue.remove(state)
        if queue:
            queue[0].queued_at = self._clock
        else:
            del self.waiting[state.request.call]

    def _unread_source(self, state: RequestState) -> int:
        source = state.request.prompt.source
        return len(source.ids) if source and not state.group.sequences[0].computed else 0


def _most_blocks(cache: KVCache, spec: CacheSpec, request: EngineRequest, length: int, width: int, span: int) -> int:
    """`span` is the most tokens that a sequence reads in one step."""
    plugin, proposer = request.plan.plugin, request.proposer
    tentative = plugin.lookahead if plugin else min(proposer.most, request.prompt.limit) if proposer else 0
    return cache.most_blocks(spec, request.prompt, length, width, span + 2 * tentative)


class _FreeBlocks:
    """The blocks of each pool that running requests neither hold, nor need for their present tokens and one more."""

    def __init__(self, cache: KVCache, running: Iterable[RequestState], longest_span: int) -> None:
        self._cache, self._longest_span = cache, longest_span
        self._held: dict[CacheSpec, set[int]] = {spec: set() for spec in cache.pools}
        self._free = dict.fromkeys(cache.pools, cache.blocks)
        for state in running:
            for spec, held in self._held.items():
                own = {block for each in state.group.sequences for block in each.cache[spec].held()}
                self._free[spec] -= len(own - held) + max(self._wanted(spec, state) - len(own), state.width)
                held |= own

    def take(self, state: RequestState) -> bool:
        """Counts a waiting request in, and says whether it fits."""
        runner: Any = state.request.runner
        _, known = self._cache.find(state.request.prompt.ids, runner.salt(state.request.prompt))
        for spec, held in self._held.items():
            self._free[spec] -= self._wanted(spec, state) - len(held.intersection(known.get(spec, ())))
        return all(free >= 0 for free in self._free.values())

    def _wanted(self, spec: CacheSpec, state: RequestState) -> int:
        sequences = state.group.sequences
        length, width = max(len(each.tokens) for each in sequences), len(sequences)
        return _most_blocks(self._cache, spec, state.request, length, width, self._longest_span) + state.width
