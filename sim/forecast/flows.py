"""What LRU caches do with a footprint: the rows that enter and leave each tier, over time.

A tier keeps a row for as long as it takes its own size in other rows to arrive. A use misses if
the row's last one is longer ago than that. docs/forecasts.md derives the rest.
"""

from functools import cache
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np

from sim.forecast.footprint import Arrivals, Footprint, Side
from ssdcache.arrays import Array

_LOADS, _FINE_LOADS = 12, 57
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
    follows: str  # the metric of its tier that it rises and falls with


def flows(footprint: Footprint, side: Side, caches: Hierarchy, times: Array) -> dict[str, Flow]:
    """By metric. Inside, arrays have a line for each load of a set, and a column for each time."""
    every, stored, trained = (
        footprint.arrivals(side, tables)
        for tables in (caches.served, caches.stored, caches.trained)
    )
    loads, shares = _loads(caches.set_rows, fine=bool(footprint.repeats.any()))
    ages, sizes = footprint.ages, caches.cache_rows * loads[:, None]
    in_l1 = np.where(sizes < every.most_rows, _age_at(sizes, every.rows_at_ages, ages), _NEVER)
    in_l2, twice = _time_in_l2(stored, in_l1, ages, caches.l2_rows)
    in_memory = in_l1 + in_l2

    def written(rows: Arrivals) -> Array:
        """A row that returns from L2 is written all the same, if its copy there leaves first."""
        returning = (rows.rate(in_l1) - rows.rate(in_memory)) * twice
        total: Array = rows.expired(in_memory, times) + returning * (times - in_memory).clip(0)
        return total

    seen, misses = every.seen(times[None]), every.missed(in_l1, times)
    sought = misses if stored is every else stored.missed(in_l1, times)
    reads = stored.missed(in_memory, times) if caches.l2_rows else sought
    dirty = written(trained)
    writes, reread = dirty, trained
    of_l1 = {
        "unique_misses": misses,
        "insertions": misses,
        "evictions": every.expired(in_l1, times),
        "resident_rows": np.minimum(seen, sizes),
        "dram_reads": misses - sought,
    }
    behind = {"rows_read": reads}
    if caches.l2_rows:
        held = np.minimum(stored.seen(times[None]), caches.l2_rows)
        leaving = (reads + twice * stored.expired(in_l1, times) - held).clip(0)
        of_l1["l2_lookups"] = sought
        behind |= {"l2_resident_rows": held, "l2_evictions": leaving}
        behind["l2_clean_evictions"] = (leaving - dirty).clip(0)
        if caches.l2_writes_clean:
            writes, reread = leaving, stored
    reread_misses = reads if reread is stored else reread.missed(in_memory, times)
    written_before = reread_misses - reread.seen(times)
    behind["rows_written"] = writes
    behind["dirty_rows"] = np.minimum(trained.seen(times), trained.rows(in_memory))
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
    first_uses = {"cold_misses": seen, "unwritten_reads": reads - written_before}
    return {
        name: Flow(
            shares @ amounts if len(amounts) > 1 else amounts[0], settles_at, next(iter(group))
        )
        for group, settled in [*groups, (first_uses, np.array(_NEVER))]
        for settles_at in [median(settled.ravel().tolist())]
        for name, amounts in group.items()
    }


@cache
def _loads(set_rows: int, fine: bool) -> tuple[Array, Array]:
    """A set fills when its share of the rows does, so it acts as a cache of a random size.

    These are quantiles of that gamma distribution, by Wilson and Hilferty's formula, and their
    weights. `fine` ones reach the few sets that overflow, which may be all that an epoch misses.
    """
    if set_rows == 1:
        return np.ones(1), np.ones(1)
    normal = np.array([NormalDist().inv_cdf((at + 0.5) / _LOADS) for at in range(_LOADS)])
    normal = np.linspace(-3.5, 3.5, _FINE_LOADS) if fine else normal
    weights = np.exp(-0.5 * fine * normal**2)
    loads = (1 - 1 / (9 * set_rows) + normal / np.sqrt(9 * set_rows)) ** 3
    return loads / np.average(loads, weights=weights), weights / weights.sum()


def _age_at(size: Array, rows: Array, ages: Array) -> Array:
    age: Array = np.interp(size, rows, ages, right=_NEVER)
    return age


def _time_in_l2(stored: Arrivals, in_l1: Array, ages: Array, l2_rows: int) -> tuple[Array, Array]:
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
