"""Decides which tokens go into each pass, within a fixed number of blocks. It touches no tensor."""

from collections import deque
from typing import NamedTuple

from paddlegen.cache import CacheRow
from paddlegen.engine.prefixes import PrefixCache
from paddlegen.engine.slot import Slot
from paddlegen.errors import InputError
from paddlegen.generation.decoder import Prompt, Row
from paddlegen.models.runner import Piece, Runner

STEP_TOKENS = 256  # enough to keep the processor busy, and few enough that streams flow while a prompt is read


class Share(NamedTuple):
    """A slot's part of one pass."""

    slot: Slot
    pieces: list[Piece]
    decides: bool  # all its rows reach their ends, so its search takes a step


class Scheduler:
    """The oldest slot always goes on, if need be at the cost of the youngest, so every request ends."""

    def __init__(self, runner: Runner, blocks: int, most_rows: int) -> None:
        self._runner, self.blocks, self._most_rows = runner, blocks, most_rows
        self.pool, self._memory = runner.pools["decoder"], runner.pools.get("memory")
        self.pool.limit = blocks
        if self._memory is not None:
            self.pool.limit = self._memory.limit = blocks // 2
        self.prefixes = PrefixCache(self.pool)
        self.running: list[Slot] = []
        self.waiting: deque[Slot] = deque()
        self.preemptions = 0

    def check(self, prompt: Prompt, width: int) -> None:
        """Refuses a request that would not fit even alone."""
        source = len(prompt.source.ids) if prompt.source else 0
        blocks = max(self._blocks(prompt, len(prompt.ids) + prompt.limit - 1, width), self.pool.blocks_for(source))
        if prompt.limit and blocks > self.pool.limit:
            size = self.pool.block_size
            raise InputError(
                f"A prompt of {source or len(prompt.ids)} tokens with {width} x {prompt.limit} new ones needs a cache "
                f"of {blocks * size} tokens, but this one holds {self.pool.limit * size}. Lower max_new_tokens, or "
                "raise cache_bytes."
            )

    def plan(self) -> list[Share]:
        shares: list[Share] = []
        tokens, blocks, place, preemptions = STEP_TOKENS, 0, 0, self.preemptions
        while place < len(self.running) or (tokens > 0 and preemptions == self.preemptions and self._admit(blocks)):
            slot = self.running[place]
            place += 1
            share = self._share(slot, tokens)
            if not share.pieces:
                continue
            counts = [stop - start for _, start, stop in share.pieces]
            blocks += self.pool.needed([piece.row.state.cache for piece in share.pieces], counts)
            while not self.prefixes.make_room(blocks):
                if self.running[-1] is slot:
                    return shares
                self._preempt()
            shares.append(share)
            tokens -= sum(counts) + self._unread_source(slot)
        return shares

    def keep(self, slot: Slot) -> None:
        """Offers what the slot has computed to later requests."""
        # A decoder's keys depend on its encoder's input too.
        for row in slot.job.rows if self._memory is None else ():
            self.prefixes.keep(row.tokens, row.state.cache)

    def remove(self, slot: Slot) -> None:
        if slot in self.running:
            self.running.remove(slot)
            slot.job.close()
        else:
            self.waiting.remove(slot)

    def _blocks(self, prompt: Prompt, length: int, width: int) -> int:
        """The most that rows of this length hold, which share the prompt's full blocks."""
        shared = len(prompt.ids) // self.pool.block_size
        return shared + width * (self.pool.blocks_for(length) - shared)

    def _unread_source(self, slot: Slot) -> int:
        row = slot.job.rows[0]
        return len(row.prompt.source.ids) if row.prompt.source and not row.state.memory.length else 0

    def _admit(self, promised: int) -> bool:
        """Starts the first waiting slot if there is room for it, and for each row to grow by a block."""
        if not self.waiting:
            return False
        slot = self.waiting[0]
        if self.running:
            rows = slot.width + sum(other.width for other in self.running)
            if rows > self._most_rows:
                return False
            first = slot.job.rows[0]
            held = {block for other in self.running for row in other.job.rows for block in row.state.cache.blocks}
            shared = held.intersection(self.prefixes.find(first.prompt.ids))
            wanted = self._blocks(first.prompt, len(first.tokens), len(slot.job.rows)) - len(shared)
            if len(held) + promised + wanted + rows > self.pool.limit:
                return False
            if self._memory is not None:
                unread = sum(self._memory.blocks_for(self._unread_source(other)) for other in [*self.running, slot])
                if self._memory.used + unread > self._memory.limit:
                    return False
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self) -> None:
        slot = self.running.pop()
        self.keep(slot)
        for row in slot.job.rows:
            self._runner.close(row)
        self.waiting.appendleft(slot)
        self.preemptions += 1

    def _share(self, slot: Slot, tokens: int) -> Share:
        """As much as `tokens` allows of what the slot's rows lack. A plain decoding step is always allowed."""
        first, *others = rows = slot.job.rows
        # Rows that were preempted read their prompt once, as they did at first.
        parted = bool(others) and not others[0].state.cache.length
        end = len(first.prompt.ids) if parted else len(first.tokens) - 1
        if (parted or not others) and end - first.state.cache.length >= self.pool.block_size:
            self._reuse(slot, first, end)
        if parted:
            if (start := first.state.cache.length) < end:
                return Share(slot, [Piece(first, start, min(end, start + tokens))] if tokens > 0 else [], False)
            for row in others:
                row.state = self._runner.fork(first).state
        lacking = [Piece(row, row.state.cache.length, len(row.tokens)) for row in rows]
        if sum(stop - start for _, start, stop in lacking) <= max(tokens, len(rows)):
            return Share(slot, lacking, True)
        pieces = []
        for row, start, stop in lacking:
            # The last token waits for the pass in which all rows end together.
            if (count := min(stop - 1 - start, tokens)) > 0:
                pieces.append(Piece(row, start, start + count))
                tokens -= count
        return Share(slot, pieces, False)

    def _reuse(self, slot: Slot, row: Row, end: int) -> None:
        blocks = self.prefixes.find(row.tokens[:end])
        own, length = row.state.cache, len(blocks) * self.pool.block_size
        if length > own.length:
            slot.cached_tokens += 0 if slot.job.steps or slot.cached_tokens else length - own.length
            row.state.cache = CacheRow(self.pool, blocks, length)
            own.truncate(0)
