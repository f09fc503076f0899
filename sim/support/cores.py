"""Spreads work over this process's cores. Kernels and NumPy release the GIL, so threads will do."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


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
