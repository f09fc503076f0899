"""The fewest misses that any policy can have, by Belady's rule.

Which rows stay does not matter to the count, only when each is next used. So this keeps a number of
rows for each coming step, and is many times as quick as the planner's `belady`.
"""

import numpy as np

from sim.support.scratch import scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel


def fewest_misses(trace: Trace, capacity: int, first: int, bypass: bool = False) -> Array:
    """By step from `first`, when the cache is empty. Their sum is least for every prefix.

    With `bypass`, a miss need not enter the cache. Without, the cache must hold each step whole.
    """
    misses = scratch_zeros(trace.steps - first, np.int64)
    waiting, heap = scratch_zeros(2 * (trace.steps + 2), np.uint32).reshape(2, -1)
    _count(trace.next_steps, trace.starts, first, capacity, bypass, waiting, heap, misses)
    return misses


@kernel
def _count(
    next_steps: Array,
    starts: Array,
    first: int,
    capacity: int,
    bypass: bool,
    waiting: Array,
    heap: Array,
    misses: Array,
) -> None:
    """`heap` has the steps for which rows are waiting, and below those the ones that are past."""
    held = size = 0
    for step in range(first, len(starts) - 1):
        rows = np.int64(starts[step + 1] - starts[step])
        limit = capacity if bypass else max(capacity - rows, 0) + waiting[step]
        while held > limit:
            evicted = min(int(waiting[heap[1]]), held - limit)
            waiting[heap[1]] -= evicted
            held -= evicted
            if not waiting[heap[1]]:
                size -= 1
                _sink(heap, size, heap[size + 1])
        misses[step - first] = rows - waiting[step]
        held += misses[step - first]
        for later in next_steps[starts[step] : starts[step + 1]]:
            if not waiting[later]:
                size += 1
                _rise(heap, size, later)
            waiting[later] += 1


@inline
def _rise(heap: Array, at: int, step: int) -> None:
    while at > 1 and heap[at // 2] < step:
        heap[at] = heap[at // 2]
        at //= 2
    heap[at] = step


@inline
def _sink(heap: Array, size: int, step: int) -> None:
    at = 1
    while 2 * at <= size:
        child = 2 * at + (2 * at < size and heap[2 * at + 1] > heap[2 * at])
        if heap[child] <= step:
            break
        heap[at] = heap[child]
        at = child
    heap[at] = step
