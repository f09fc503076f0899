"""Lays IO times on the cache's queue, beside compute, to find how long each step waits."""

from typing import NamedTuple

import numpy as np

from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel


class QueueTimes(NamedTuple):
    """Milliseconds of background work, by rank and step."""

    until_ready: Array
    after_ready: Array  # writing its victims, and fetching predicted rows
    at_end: Array


def new_queue_times(ranks: int, steps: int) -> QueueTimes:
    return QueueTimes(*scratch_zeros(3 * ranks * steps, float).reshape(3, ranks, steps))


def stalls(times: QueueTimes, depth: int, step_ms: float) -> Array:
    """Each step waits for its slowest rank."""
    ranks, steps = times.until_ready.shape
    ready_at, waits = scratch_zeros(steps, float), scratch_zeros(steps, float)
    _follow_queue(times, min(depth, steps), float(step_ms), np.zeros(ranks), ready_at, waits)
    return waits


@kernel
def _follow_queue(
    times: QueueTimes, depth: int, step_ms: float, free_at: Array, ready_at: Array, waits: Array
) -> None:
    now = 0.0
    for fetched in range(len(waits) + depth):
        if fetched < len(waits):
            for rank in range(len(free_at)):
                ready = max(free_at[rank], now) + times.until_ready[rank, fetched]
                ready_at[fetched] = max(ready_at[fetched], ready)
                free_at[rank] = ready + times.after_ready[rank, fetched]
        step = fetched - depth
        if step >= 0:
            # Less than a nanosecond is rounding, and must not make the step late.
            waits[step] = ready_at[step] - now if ready_at[step] > now + 1e-6 else 0.0
            now += waits[step] + step_ms
            for rank in range(len(free_at)):
                free_at[rank] = max(free_at[rank], now) + times.at_end[rank, step]
