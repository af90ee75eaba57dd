"""Sums and gathers through shared memory. A thread stands for each rank; tests/parallel/ has real jobs."""

import functools
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.native.exchange import REGION_BYTES, Channel
from paddlegen.backends.program import TOKENS, AllGather, AllReduce, Tracer
from paddlegen.errors import InputError
from tests.backends.kernels import normal, running_on


def channels(count, spin=0, stalled=None):
    regions, deadline = np.frombuffer(mmap.mmap(-1, count * REGION_BYTES), np.uint8), time.monotonic() + 60

    def on_stall(rank):
        assert time.monotonic() < deadline
        if stalled:
            stalled(rank)

    return [Channel(np.split(regions, count), rank, spin, functools.partial(on_stall, rank)) for rank in range(count)]


def on_each(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize(("ranks", "spin", "threads"), [(1, 0, 1), (2, 100, 1), (3, 0, 2), (4, 5, 1)])
def test_sums_are_in_rank_order_and_gathers_join_columns(ranks, spin, threads):
    rng, ends = np.random.default_rng(0), channels(ranks, spin)
    summed = [normal(rng, ranks, *shape) for shape in [(1,), (3, 5, 7), (7, 100_003), *[(2, 33)] * 50]]
    # Pieces of whole rows, and rows that are wider than a buffer on only some ranks.
    shapes = [(1, [1, 2, 3, 4]), (701, [801, 3, 800, 17]), (2, [270_001, 5, 530_000, 9000])]
    joined = [[normal(rng, rows, width) for width in widths[:ranks]] for rows, widths in shapes]

    def work(rank):
        gathered = [ends[rank].gather(to_tensor(parts[rank]), [x.shape[1] for x in parts]) for parts in joined]
        return [x.numpy() for x in gathered + [ends[rank].sum(to_tensor(terms[rank])) for terms in summed]]

    wanted = [*map(np.hstack, joined), *(functools.reduce(np.add, terms) for terms in summed)]
    with running_on(threads=threads):
        for results in on_each(ranks, work):
            for result, expected in zip(results, wanted, strict=True):
                assert_array_equal(result, expected, strict=True)


def test_a_program_of_two_axes_goes_on_after_a_stall_and_reports_the_axis_that_stalled():
    stalls, x = [], normal(np.random.default_rng(0), 2, 3, 4)
    late = threading.Event()
    first, second = channels(2), channels(2, stalled=lambda rank: (stalls.append(rank), late.set()))

    def work(rank):
        # Without `sum` and `gather`, these axes work only as instructions.
        axes = [SimpleNamespace(channel=each[rank], rank=rank) for each in (first, second)]
        tracer = Tracer()
        summed = AllReduce(axes[0])(tracer.input(TOKENS, 4) * 2)
        if rank == 0:
            program = tracer.finish(AllGather(axes[1], [2, 1], runs=2)(summed) * 3)
            return NativeBackend().compile(program)(None, [to_tensor(x[0])])[0].numpy()
        NativeBackend().compile(tracer.finish(summed))(None, [to_tensor(x[1])])
        assert late.wait(60)
        return second[1].gather(to_tensor(np.ones((6, 1), np.float32)), [2, 1]).numpy().reshape(3, 6) * 3

    wanted = 3 * np.insert(2 * x.sum(0), [2, 4], 1, axis=1)
    assert_array_equal(on_each(2, work), [wanted] * 2)
    assert 0 in stalls


def test_a_sleeping_rank_is_woken():
    ends, x = channels(2), to_tensor(np.ones(1, np.float32))

    def work(rank):
        start = time.monotonic()
        for _ in range(100):
            time.sleep(0.001 * rank)
            ends[rank].sum(x)
        return time.monotonic() - start

    # If each sleep lasted until its timeout, this would take 2.5 s or more.
    assert max(on_each(2, work)) < 2


def test_ranks_that_an_error_put_out_of_step_agree_after_a_restart():
    def give_up(rank):
        if failing:
            raise ConnectionError

    ends, failing = channels(2, stalled=give_up), False
    # The second rank leaves after the first of three pieces.
    with ThreadPoolExecutor(2) as pool:
        longer = pool.submit(ends[0].sum, to_tensor(np.ones(600_000, np.float32)))
        ends[1].sum(to_tensor(np.ones(5, np.float32)))
        failing = True
        assert isinstance(longer.exception(), ConnectionError)
    failing = False
    for end in ends:
        end.restart(1)
    results = on_each(2, lambda rank: ends[rank].sum(to_tensor(np.full(300_000, rank + 2, np.float32))).numpy())
    assert_array_equal(results, 5)


@pytest.mark.parametrize("widths", [[3], [2, 3], [3, -1]])
def test_widths_that_do_not_fit_raise(widths):
    with pytest.raises(InputError):
        channels(2)[0].gather(to_tensor(np.ones((1, 3), np.float32)), widths)
