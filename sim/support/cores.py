"""Spreads work over this process's cores. Kernels and NumPy release the GIL, so threads will do."""

import functools
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# On fewer values than this, an item is mostly Python, and threads only wait for one another.
_LEAST_VALUES = 2**13


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return len(allowed) or os.cpu_count() or 1


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], jobs: int
) -> list[_Result]:
    items = list(items)
    if min(jobs, len(items)) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(jobs, "ssdcache-part")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def one_ahead(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """Draw each item on another thread while the one before it is being used."""
    source = iter(items)
    with ThreadPoolExecutor(1, "ssdcache-stage") as thread:
        upcoming = thread.submit(next, source, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, source, None)
            yield item


def spread(work: Callable[[_Item], _Result], items: Sequence[_Item], values: int) -> list[_Result]:
    """For the short rounds of overlapping stages, with that many `values`. It does not nest."""
    if len(items) < 2 or values < _LEAST_VALUES * len(items) or cores() == 1:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    waiting = enumerate(items)

    def take_turns() -> None:
        for at, item in waiting:
            results[at] = work(item)

    # A future for each item would hold the GIL for longer.
    for future in [_pool().submit(take_turns) for _ in range(min(cores(), len(items)))]:
        future.result()
    return results


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """All stages share it, so that the cores go to whichever has work."""
    return ThreadPoolExecutor(cores(), "ssdcache-spread")


os.register_at_fork(after_in_child=_pool.cache_clear)
