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
from collections.abc import Hashable
from typing import Any, NamedTuple

from paddlegen.decoding.sequence import Sequence, TokenSpan
from paddlegen.engine.admission import Demand, most_blocks
from paddlegen.engine.kv_cache import KVCache, Spec
from paddlegen.engine.request import EngineRequest, RequestState
from paddlegen.errors import InputError

_MUCH_LONGER = 4  # a request makes way for one with a quarter of its tokens left to compute
_LEAST_STEPS = 16  # a request runs for so many steps before it makes way again, so that it too comes to an end
_MOST_ENCODINGS = 4  # pictures that are in the tower at once, each with its activations and cache
_TOKENS_PER_STEP = 16  # about how many tokens of a prompt are computed in the time of one step of decoding


class ScheduledRequest(NamedTuple):
    """A request's part of one step."""

    state: RequestState
    spans: list[TokenSpan]
    samples: bool  # all its sequences reach their ends, so its search takes a step
    picture_budget: int = 0  # in place of spans: the tokens in whose time it encodes its pictures


class Scheduler:
    """Queues requests and fills each step. With no `cache`, as in `generate`, all run at once and are read whole."""

    def __init__(self, stages: int, cache: KVCache | None = None, batch_size: int = sys.maxsize) -> None:
        self.cache, self.batch_size, self._stages = cache, batch_size, stages
        self.running: dict[RequestState, None] = {}  # in the order of their turns
        self.waiting: dict[Hashable, deque[RequestState]] = {}
        self._encoding: dict[RequestState, bytes] = {}  # those that are at work on a picture, and its key
        self.preemptions = self._clock = 0
        self._admissions = itertools.count()
        self._held_back = 0  # steps in which a request waited only because of how the budget is divided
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

        def overflows(new: int) -> bool:
            return not cache.budget.holds(self._needs(cache, request, new))

        if not overflows(prompt.limit):
            return
        least = prompt.limit if prompt.targets else min(plan.config.min_new_tokens or 1, prompt.limit)
        if overflows(least):
            raise InputError(
                f"A prompt of {len((prompt.source or prompt).ids)} tokens with at least {plan.width} x {least} more "
                f"needs a cache of {_shortage(cache, self._needs(cache, request, least))}. Raise cache_bytes."
            )
        prompt.limit = bisect.bisect_left(range(1, prompt.limit), True, key=overflows)

    def _needs(self, cache: KVCache, request: EngineRequest, new: int) -> dict[Spec, int]:
        """The most blocks that a request holds while it makes so many tokens."""
        plan = request.plan
        length = len(request.prompt.ids) + new - 1 + (plan.plugin.lookahead if plan.plugin else 0)
        return most_blocks(cache, request, length, plan.width, self.longest_span)

    def add(self, state: RequestState) -> None:
        state.queued_at = self._clock
        if self.cache is None:
            self.running[state] = None
        else:
            self.waiting.setdefault(state.request.call, deque()).append(state)

    def remove(self, state: RequestState) -> None:
        if state in self.running:
            del self.running[state]
            self._encoding.pop(state, None)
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
                if self._lacks_picture(state):
                    if tokens > 0 and state in self._encoding:
                        scheduled.append(ScheduledRequest(state, [], False, tokens))
                        tokens, self.running[state] = 0, self.running.pop(state)
                elif spans and self._reserve(state, spans, promised, scheduled):
                    scheduled.append(ScheduledRequest(state, spans, samples))
                    count = sum([span.stop - span.sequence.computed for span in spans])
                    rows, tokens = rows - state.width, tokens - count - self._unread_source(state)
                    # A prompt that one more step will finish keeps its turn.
                    if samples or state.unread - count > self._step_tokens:
                        self.running[state] = self.running.pop(state)
        return scheduled

    def _lacks_picture(self, state: RequestState) -> bool:
        """Whether a request must wait for the tower. It then joins `_encoding`, if there is room.

        A call has at most one request there, so that a call with many pages holds up no other. A request waits for a
        picture that another is encoding, so that it is encoded once.
        """
        if self.cache is None or not state.request.prompt.pictures:
            return False
        lacking, others = state.request.runner.lacking_picture(state.group.sequences[0]), self._encoding
        others.pop(state, None)
        if lacking is None:
            return False
        in_the_way = lacking.key in others.values() or any(each.request.call is state.request.call for each in others)
        if len(others) < _MOST_ENCODINGS and not in_the_way:
            self._encoding[state] = lacking.key
        return True

    def _prepare_spans(self, state: RequestState, budget: int) -> tuple[list[TokenSpan], bool]:
        """Gives the sequences the cache that others have computed for them, and then returns `_spans`."""
        group = state.group
        first, *others = sequences = group.sequences
        end = len(first.tokens) - first.outputs
        # After a preemption no sequence has a cache. The first then computes the prompt, and the others fork it.
        sharing = bool(others) and end > 0 and not (others[0].computed or group.plan.records_layers)
        if sharing:
            shared = min(len(group.prompt.ids), *(len(each.tokens) - each.outputs for each in sequences))
            # Under longrope, one sample may have started anew while the others go on.
            sharing = first.computed <= shared and not any(each.computed or each.long != first.long for each in others)
            end = shared if sharing else end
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
        while not self.cache.reserve(spans, promised):
            younger = [other for other in self.running if other.admission > state.admission]
            younger = [other for other in younger if all(other is not each.state for each in scheduled)]
            if not younger:
                if len(self.running) == 1:
                    self._divide(self.cache, self._needs(self.cache, state.request, state.request.prompt.limit))
                return False
            self._preempt(max(younger, key=lambda other: other.admission))
        return True

    def _admit(self) -> None:
        """Moves waiting requests to the running ones, until the next one finds no room in the cache."""
        rows = self._rows()
        demand = None  # counted only when needed, as that visits every block in use
        while state := self._next_waiting(rows):
            request = state.request
            if request.runner.cache is None:
                # A user's Layer needs no blocks, and starts its whole batch at once.
                admitted = [each for each in self.waiting[request.call] if each.request.runner is request.runner]
            else:
                cache = request.runner.cache
                admitted, demand = [state], demand or Demand(cache, self.running, self.longest_span)
                demand.add(state)
                if not self.running:
                    if not cache.provide(demand.present(state)):
                        self._divide(cache, self._needs(cache, request, request.prompt.limit))
                elif not cache.provide(demand.blocks):
                    if not (self._rebalance(cache, demand.blocks) or self._make_way(state)):
                        return
                    demand, rows = None, self._rows()
                    continue
            for each in admitted:
                self._dequeue(each)
                each.admission, each.steps_at_admission = next(self._admissions), each.steps
                self.running[each] = None
                rows[request.call] += each.width

    def _rows(self) -> Counter[Hashable]:
        """Each call's running sequences."""
        rows: Counter[Hashable] = Counter()
        for each in self.running:
            rows[each.request.call] += each.width
        return rows

    def _rebalance(self, cache: KVCache, needs: dict[Spec, int]) -> bool:
        """Divides the budget anew if it holds these needs well, and waiting has cost as much as recomputing will."""
        cost, budget = cache.budget.tightest(needs)
        if 4 * cost > 3 * budget:
            return False
        self._held_back += 1
        computed = sum(each.computed for state in self.running for each in state.group.sequences)
        if self._held_back < max(computed // _TOKENS_PER_STEP, _LEAST_STEPS):
            return False
        self._divide(cache, needs)
        return True

    def _divide(self, cache: KVCache, needs: dict[Spec, int]) -> None:
        """Divides the budget anew. Only an empty pool can give up memory, so all requests are preempted."""
        for state in reversed([each for each in self.running if each.request.runner.cache is not None]):
            self._preempt(state)
        cache.divide(needs)
        self._held_back = 0

    def _next_waiting(self, rows: Counter[Hashable]) -> RequestState | None:
        """The shortest head of a queue, with credit for waiting. A call with a full batch in `rows` must wait."""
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
        """The tokens that the encoder must read before the request's first pass."""
        source = state.request.prompt.source
        return len(source.ids) if source and not state.group.sequences[0].computed else 0


def _shortage(cache: KVCache, needs: dict[Spec, int]) -> str:
    """What is needed and what there is: in tokens, if all layers keep them alike, and in bytes."""
    cost, budget = cache.budget.tightest(needs)
    if states := sum(needs[spec] for spec in cache.state_pools):
        held = "a recurrent state" if states == 1 else f"{states} recurrent states"
        return f"{cost:,} bytes, with {held}, but this one has {budget:,}"
    if len(needs) > 1:
        return f"{cost:,} bytes, but this one has {budget:,}"
    wanted, held_tokens = (sum(each.values()) * cache.block_size for each in (needs, cache.shares))
    return f"{wanted} tokens, but this one holds {held_tokens} ({cost:,} bytes against {budget:,})"
