"""An engine that is stepped by hand, so that each seed gives one exact history."""

import itertools

import pytest

from paddlegen.engine import kv_cache
from paddlegen.generation.text_requests import TextIntake


class Bench:
    def __init__(self, model, tokenizer, blocks, batch_size=12, assistant=None, states=0):
        """The cache has the bytes of so many blocks of its pools' mean size, and of so many recurrent states."""
        self.model, self.tokenizer = model, tokenizer
        cache = kv_cache.KVCache(model._network)
        size = sum(pool.block_bytes for pool in cache.block_pools.values()) // max(len(cache.block_pools), 1)
        self.bytes = blocks * size + states * sum(pool.block_bytes for pool in cache.state_pools.values())
        self.intake = TextIntake(model, tokenizer, self.bytes, batch_size, assistant)
        self.cache = self.intake.engine.scheduler.cache
        self.engine = self.intake.engine
        self._ids = itertools.count(1)

    def add(self, ids, **options):
        """The request, and the list that its events go to."""
        (request,), events = self.intake.requests(self.intake.options(options), [ids], streamed=True), []
        request.id, request.deliver = next(self._ids), events.append
        self.engine.add(request)
        return request, events

    def finish(self):
        for _ in range(5000):
            if not self.engine.busy:
                return
            self.engine.step()
            assert sum(len(pool.counts) * pool.block_bytes for pool in self.cache.pools.values()) <= self.bytes
        pytest.fail("The engine is stuck.")

    def run(self, ids, **options):
        _, events = self.add(ids, **options)
        self.finish()
        return events[-1]

    def check_alone(self, request, events, **changes):
        """Against plain `generate`, which does not speculate."""
        plain = request.call.keywords | {"assistant_model": None, "prompt_lookup_num_tokens": None} | changes
        output = self.model.generate([(request.prompt.source or request.prompt).ids], tokenizer=self.tokenizer, **plain)
        alone = [row[:length] for row, length in zip(output.sequences.tolist(), output.lengths, strict=True)]
        *progress, done = events
        assert [[token.id for token in sample.tokens] for sample in done.results] == alone
        assert [sample.reason for sample in done.results] == output.finish_reasons
        for index, sample in enumerate(() if request.plan.beams else done.results):
            assert [event.token for event in progress if event.sample == index] == sample.tokens

    def check_no_block_is_lost(self):
        for cache in (self.engine.scheduler.cache, *self.intake._draft_caches.values()):
            for spec, pool in (cache.pools | cache.encoder_pools).items():
                assert pool.used == sum(pool.counts) == (len(cache.prefixes[spec].blocks) if cache.prefixes else 0)
                assert len(pool.counts) <= pool.limit
