"""Whether many calls leave something behind."""

import gc
import os
from pathlib import Path


def _held():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # Paddle itself loses an empty list for each tensor that it makes of an array.
    return resident, sum(type(each) is not list or bool(each) for each in gc.get_objects())


def growth(call, warm_up, calls):
    """The bytes and the Python objects that these calls add after the warm-up."""
    held = []
    for count in warm_up, calls:
        for _ in range(count):
            call()
        held.append(_held())
    return [after - before for before, after in zip(*held, strict=True)]
