"""Lays IO times on the cache's queue, beside compute, to find how long each step waits."""

from typing import NamedTuple

import numpy as np

from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel


class QueueTimes(NamedTuple):
    """Milliseconds of work, by rank and step."""

    until_ready: Array
    after_ready: Array  # writing its victims, and fetching predicted rows
    at_end: Array
    in_compute: Array  # reaching rows across the link, which nothing hides


def new_queue_times(ranks: int, steps: int) -> QueueTimes:
    return QueueTimes(*scratch_zeros(4 * ranks * steps, float).reshape(4, ranks, steps))


def stalls(
    times: QueueTimes, depth: int, step_ms: float, backward_ms: float | None = None
) -> Array:
    """Each step waits for its slowest rank.

    With `backward_ms`, that last part of each step waits for the next step's rows, as in FBGEMM.
    """
    ranks, steps = times.until_ready.shape
    ready_at, waits = scratch_zeros(steps, float), scratch_zeros(steps, float)
    backward = -1.0 if backward_ms is None or not depth else float(backward_ms)
    _follow_queue(
        times, min(depth, steps), float(step_ms), backward, np.zeros(ranks), ready_at, waits
    )
    return waits


@kernel
def _follow_queue(
    times: QueueTimes,
    depth: int,
    step_ms: float,
    backward_ms: float,
    free_at: Array,
    ready_at: Array,
    waits: Array,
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
            wait, slowed = _wait(ready_at[step], now), 0.0
            for rank in range(len(free_at)):
                slowed = max(slowed, times.in_compute[rank, step])
            waits[step] += wait + slowed
            now += wait + slowed + step_ms
            if backward_ms >= 0 and step + 1 < len(waits):
                waits[step + 1] = _wait(ready_at[step + 1], now - backward_ms)
                now += waits[step + 1]
            for rank in range(len(free_at)):
                free_at[rank] = max(free_at[rank], now) + times.at_end[rank, step]


@inline
def _wait(until: float, now: float) -> float:
    """Less than a nanosecond is rounding, and must not make a step late."""
    return until - now if until > now + 1e-6 else 0.0
