"""What LRU caches do with a footprint: the rows that enter and leave each tier, over time.

A tier keeps a row for as long as it takes its own size in other rows to arrive. A use misses if
the row's last one is longer ago than that. docs/forecasts.md derives the rest.
"""

from functools import cache
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np

from sim.forecast.footprint import Footprint, Side
from ssdcache.arrays import Array

_LOADS = 12
_NEVER = 1e30


class Hierarchy(NamedTuple):
    """One L1, and what lies behind it. Tables are given by their numbers."""

    cache_rows: int
    set_rows: int = 1
    l2_rows: int = 0
    l2_writes_clean: bool = False
    memtable_rows: int = 0
    served: tuple[int, ...] | None = None  # None for all
    stored: tuple[int, ...] = ()  # on the drive
    trained: tuple[int, ...] = ()  # of those


class Flow(NamedTuple):
    so_far: Array  # at each of the times asked for; for a gauge, its level then
    settles_at: float  # the step from which its rate holds


class _Arrivals:
    """Of some tables."""

    def __init__(self, footprint: Footprint, side: Side, tables: tuple[int, ...] | None) -> None:
        self._ages, by_table = footprint.ages, footprint.arrivals(side)
        chosen = slice(None) if tables is None else list(tables)
        self.most_rows = footprint.most_rows[chosen].sum()
        self._rates = by_table[chosen].sum(axis=0)
        self._rows = footprint.rows_within(self._rates)

    def rate(self, age: Array) -> Array:
        rates: Array = np.interp(age, self._ages, self._rates)
        return rates

    def rows(self, age: Array) -> Array:
        rows: Array = np.interp(age, self._ages, self._rows)
        return rows

    def missed(self, kept_for: Array, times: Array) -> Array:
        return self.rows(np.minimum(times, kept_for)) + self.expired(kept_for, times)

    def expired(self, kept_for: Array, times: Array) -> Array:
        expired: Array = self.rate(kept_for) * np.maximum(times - kept_for, 0)
        return expired


def flows(footprint: Footprint, side: Side, caches: Hierarchy, times: Array) -> dict[str, Flow]:
    """By metric. Inside, arrays have a line for each load of a set, and a column for each time."""
    every, stored, trained = (
        _Arrivals(footprint, side, tables)
        for tables in (caches.served, caches.stored, caches.trained)
    )
    ages, sizes = footprint.ages, caches.cache_rows * _loads(caches.set_rows)[:, None]
    in_l1 = np.where(sizes < every.most_rows, _age_at(sizes, every.rows(ages), ages), _NEVER)
    in_l2, twice = _time_in_l2(stored, in_l1, ages, caches.l2_rows)
    in_memory = in_l1 + in_l2

    def written(rows: _Arrivals) -> Array:
        """A row that returns from L2 is written all the same, if its copy there leaves first."""
        returning = (rows.rate(in_l1) - rows.rate(in_memory)) * twice
        total: Array = rows.expired(in_memory, times) + returning * (times - in_memory).clip(0)
        return total

    misses = every.missed(in_l1, times)
    sought = stored.missed(in_l1, times)
    reads = stored.missed(in_memory, times)
    dirty = written(trained)
    writes, reread = dirty, trained
    of_l1 = {
        "unique_misses": misses,
        "insertions": misses,
        "evictions": every.expired(in_l1, times),
        "resident_rows": np.minimum(every.rows(times), sizes),
        "dram_reads": misses - sought,
    }
    behind = {"rows_read": reads}
    if caches.l2_rows:
        held = np.minimum(stored.rows(times[None]), caches.l2_rows)
        leaving = (reads + twice * stored.expired(in_l1, times) - held).clip(0)
        of_l1["l2_lookups"] = sought
        behind |= {"l2_resident_rows": held, "l2_evictions": leaving}
        behind["l2_clean_evictions"] = (leaving - dirty).clip(0)
        if caches.l2_writes_clean:
            writes, reread = leaving, stored
    written_before = reread.missed(in_memory, times) - reread.rows(times)
    behind |= {"rows_written": writes, "dirty_rows": trained.rows(np.minimum(times, in_memory))}
    groups = [(of_l1, in_l1), (behind, in_memory)]
    if caches.memtable_rows:
        # A row is still in a memtable if it returns before the next flush.
        write_rate = written(reread)[:, -1:] / (times[-1] - in_memory).clip(1)
        period = (caches.memtable_rows / write_rate.clip(1e-9)).clip(1)
        later = np.minimum(in_memory + period, ages[-1])
        flushed = (
            reread.rows(later)
            - reread.rows(in_memory)
            + reread.rate(later) * (in_memory + period - later)
        ) / period
        hits = (reread.rate(in_memory) - flushed).clip(0) * (times - in_memory).clip(0)
        groups.append(({"memtable_hits": np.minimum(hits, written_before)}, in_memory + period))
    first_uses = {"cold_misses": every.rows(times[None]), "unwritten_reads": reads - written_before}
    return {
        name: Flow(amounts.sum(axis=0) / len(amounts), settles_at)
        for group, settled in [*groups, (first_uses, np.array(_NEVER))]
        for settles_at in [median(settled.ravel().tolist())]
        for name, amounts in group.items()
    }


@cache
def _loads(set_rows: int) -> Array:
    """A set fills when its share of the rows does, so it acts as a cache of a random size.

    These are quantiles of that gamma distribution, by Wilson and Hilferty's formula.
    """
    if set_rows == 1:
        return np.ones(1)
    normal = np.array([NormalDist().inv_cdf((at + 0.5) / _LOADS) for at in range(_LOADS)])
    loads = (1 - 1 / (9 * set_rows) + normal / np.sqrt(9 * set_rows)) ** 3
    scaled: Array = loads / loads.mean()
    return scaled


def _age_at(size: Array, rows: Array, ages: Array) -> Array:
    age: Array = np.interp(size, rows, ages, right=_NEVER)
    return age


def _time_in_l2(stored: _Arrivals, in_l1: Array, ages: Array, l2_rows: int) -> tuple[Array, Array]:
    """Also the share of rows that L2 takes in twice: when they are read, and when they leave L1."""
    if not l2_rows:
        return np.zeros_like(in_l1), np.ones_like(in_l1)
    entering, stay = stored.rate(in_l1), in_l1.clip(1e-9)
    reused = 1 - stored.rate(2 * in_l1) / entering.clip(1e-30)
    beyond = (ages / stay - 1).clip(0)
    copies = entering * (np.minimum(ages, stay) + stay * reused * beyond / (1 + beyond))
    held = stored.rows(in_l1 + ages) - stored.rows(in_l1) + copies
    in_l2 = np.array([_age_at(np.array([l2_rows]), line, ages) for line in held])
    in_l2[:] = in_l2 if l2_rows < stored.most_rows else _NEVER
    return in_l2, np.where(in_l2 < stay, 1, reused * (stay / np.maximum(in_l2, stay)) ** 2)
