"""Which of a job's steps count, and from which one on its caches have settled."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sim.config.cache import Cache
from sim.model.job import JobRecords
from sim.steps import RecordRange, StepIndex
from sim.support.scratch import pieces
from ssdcache.arrays import Array

MIN_STEADY_STEPS = 20
_STOPPED_GROWING = 0.01  # the share of its rows that are new in a run's second half


class Settling(NamedTuple):
    """Of one cache."""

    steady_from_step: int | None
    holds_all_rows: bool
    has_rows: bool


class Periods(NamedTuple):
    caches: list[Settling]
    scored: RecordRange
    steady: RecordRange
    worn: RecordRange | None
    """What wear goes by: the steady state or, in a job that ends before one, the whole job."""


def periods_of(job: JobRecords, caches: Sequence[Cache], is_whole_job: bool) -> Periods:
    index = job.step_index
    settling = [
        Settling(
            _steady_from(counts.records, cache, index),
            _holds_all_rows(counts.records, cache, index),
            cache.used_rows > 0,
        )
        for cache, counts in zip(caches, job.counts, strict=True)
    ]
    start, step = index.position_of(job.scored_from), steady_step(settling)
    scored = job.records_from(start)
    steady = job.records_from(max(index.position_of(step) if step else index.length, start))
    worn = steady if steady.steps >= MIN_STEADY_STEPS else scored if is_whole_job else None
    return Periods(settling, scored, steady, worn)


def steady_step(caches: Iterable[Settling]) -> int | None:
    """Caches that can hold their tables whole may never turn over, and are not waited for."""
    starts = [
        cache.steady_from_step
        for cache in caches
        if cache.steady_from_step or (cache.has_rows and not cache.holds_all_rows)
    ]
    return None if None in starts else max(filter(None, starts), default=None)


def _turned_over_at(evictions: Array, capacity: int, index: StepIndex) -> int:
    """The position of the step by which a tier has evicted as many rows as it holds, or its end."""
    left: float = capacity
    for part in pieces(0, index.length):
        evicted = np.cumsum(index.amounts(evictions, part))
        if evicted[-1] >= left:
            return int(part.start + np.searchsorted(evicted, left))
        left -= evicted[-1]
    return index.length


def _steady_from(records: Array, cache: Cache, index: StepIndex) -> int | None:
    """The first step after every tier has filled and turned over once; None if none is."""
    tiers = {"evictions": cache.cache_rows, "l2_evictions": cache.l2_rows}
    # BagPipe only releases rows, and a static set hardly evicts once it has its profile.
    if records["released_rows"].sum() > 10 * records["evictions"].sum():
        tiers["released_rows"] = tiers.pop("evictions")
    if cache.heights_declared and cache.l2_rows >= cache.rows:
        del tiers["l2_evictions"]  # it holds its tables whole, and never will
    first = 1 + max(_turned_over_at(records[name], rows, index) for name, rows in tiers.items())
    return index.step_at(first) if first < index.length else None


def _holds_all_rows(records: Array, cache: Cache, index: StepIndex) -> bool:
    """All its declared rows or, without heights, all those of tables that have stopped growing."""
    if cache.cache_rows < cache.rows or cache.heights_declared:
        return cache.cache_rows >= cache.rows
    later = pieces(index.length // 2, index.length)
    new_rows = sum(index.amounts(records["cold_misses"], part).sum() for part in later)
    return bool(new_rows <= _STOPPED_GROWING * cache.rows)
