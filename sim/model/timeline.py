"""Lays IO times on the cache's queue, beside compute, to find how long each step waits."""

from typing import NamedTuple

import numpy as np

from sim.config.stacks.stack import Overlap
from sim.support.scratch import scratch_zeros
from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import power_of_two


class QueueTimes(NamedTuple):
    """Milliseconds of work, by rank and step."""

    until_ready: Array
    after_ready: Array  # writing its victims, and fetching predicted rows
    at_end: Array
    in_compute: Array  # reaching rows across the link, which neither hides nor is hidden


class Starts(NamedTuple):
    """When things happen, by step."""

    prefetch: Array  # by rank too
    at_end: Array  # likewise
    compute: Array
    end: Array


def new_queue_times(ranks: int, steps: int) -> QueueTimes:
    return QueueTimes(*scratch_zeros(4 * ranks * steps, float).reshape(4, ranks, steps))


def stalls(
    times: QueueTimes,
    depth: int,
    step_ms: float,
    overlap: Overlap | None = None,
    order: Array | None = None,
    starts: Starts | None = None,
) -> Array:
    """Each step waits for its slowest rank. With an `order`, `times` are by kind of step."""
    ranks, records = times.until_ready.shape
    order = np.zeros(0, np.uint32) if order is None else order
    waits = scratch_zeros(len(order) or records, float)
    depth = min(depth, len(waits))
    start_ms, end_ms = overlap or Overlap(0.0)
    hiding = float(start_ms), -1.0 if end_ms is None else float(end_ms)
    ready_at = scratch_zeros(power_of_two(depth + 1), float)
    free_at = np.zeros(ranks)
    _follow_queue(times, order, depth, float(step_ms), *hiding, free_at, ready_at, waits, starts)
    return waits


@kernel
def _follow_queue(
    times: QueueTimes,
    order: Array,
    depth: int,
    step_ms: float,
    start_ms: float,
    end_ms: float,
    free_at: Array,
    ready_at: Array,
    waits: Array,
    starts: Starts | None,
) -> None:
    """`ready_at` is a ring over the steps in flight."""
    now, ring = 0.0, len(ready_at) - 1
    for fetched in range(len(waits) + depth):
        if fetched < len(waits):
            record, latest = np.int64(order[fetched]) if len(order) else fetched, 0.0
            issued = now + start_ms if fetched >= depth else now
            for rank in range(len(free_at)):
                if starts is not None:
                    starts.prefetch[rank, fetched] = max(free_at[rank], issued)
                ready = max(free_at[rank], issued) + times.until_ready[rank, record]
                latest = max(latest, ready)
                free_at[rank] = ready + times.after_ready[rank, record]
            ready_at[fetched & ring] = latest
        step = fetched - depth
        if step >= 0:
            record = np.int64(order[step]) if len(order) else step
            wait, slowed = wait_until(ready_at[step & ring], now), 0.0
            for rank in range(len(free_at)):
                slowed = max(slowed, times.in_compute[rank, record])
            waits[step] += wait + slowed
            now = began = now + wait
            if end_ms >= 0 and step + 1 < len(waits):
                waits[step + 1] = wait_until(ready_at[(step + 1) & ring], now + end_ms)
                now += waits[step + 1]
            now += slowed + step_ms
            for rank in range(len(free_at)):
                if starts is not None:
                    starts.at_end[rank, step] = max(free_at[rank], now)
                    starts.compute[step], starts.end[step] = began, now
                free_at[rank] = max(free_at[rank], now) + times.at_end[rank, record]


@inline
def wait_until(until: float, now: float) -> float:
    """Less than a nanosecond is rounding, and must not make a step late."""
    return until - now if until > now + 1e-6 else 0.0
