"""Lets each request's search be written as plain sequential code, while its calls are batched with the others'.

A search's step is a generator. Where it needs the sampler, it yields `(function, items)` and is sent the results.
`run_together` joins the items of all searches that name the same function, and calls it once.
"""

from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")
Batched = Generator[tuple[Callable[[list[Any]], list[Any]], list[Any]], list[Any], T]


def run_together(steps: list[Batched[T]]) -> list[T | Exception]:
    """Each generator's result, or the exception that it raised."""
    outcomes: list[Any] = [None] * len(steps)
    replies: list[tuple[int, Any]] = list(enumerate(outcomes))
    while replies:
        calls = defaultdict(list)
        for index, reply in replies:
            try:
                function, items = steps[index].send(reply)
            except StopIteration as end:
                outcomes[index] = end.value
            except Exception as error:
                outcomes[index] = error
            else:
                calls[function].append((index, items))
        replies = []
        for function, callers in calls.items():
            results, at = function([item for _, items in callers for item in items]), 0
            replies += [(index, results[at : (at := at + len(items))]) for index, items in callers]
    return outcomes
