"""The sizes of L1 that a search may try."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any

from sim.config.curves import Curves
from sim.config.estimable import smallest_sampled
from sim.config.setup import Setup
from sim.config.sweep import Sweep
from sim.support.units import Size, in_bytes, in_rows


def narrowest(setup: Setup) -> int:
    """L1 is searched in rows of this many bytes, which is all of them unless widths differ."""
    return min((cache.row_bytes for cache in setup.caches), default=1)


def l1_rows(setup: Setup) -> int:
    return setup.l1.rows(narrowest(setup), 0)


def rows_of_job(setup: Setup) -> int:
    return setup.most_on_a_rank(lambda cache: cache.used_rows * cache.row_bytes) // narrowest(setup)


def resized(sweep: Sweep, setup: Setup, rows: int, **changes: Any) -> Setup:
    l1 = in_bytes(rows * narrowest(setup)) if setup.widths_differ else in_rows(rows)
    return sweep.changed(setup, l1=l1, **changes)


def holds_steps_in_flight(setup: Setup) -> bool:
    depth, most = setup.prefetch.depth, setup.stack.most_rows
    return all(c.cache_rows >= min(c.trace.most_pinned(depth), most(c)) for c in setup.caches)


class SizeGrid:
    """For one stack, policy, prefetcher, placement and budget. Each is 2% or a set below the next.

    The lowest holds the steps in flight, even if that is over the budget.
    """

    def __init__(self, sweep: Sweep, guide: Curves, setup: Setup, least: Size | None) -> None:
        self._sweep = sweep
        self._guide = guide
        self._misses: dict[Hashable, int] = {}
        set_rows, largest = setup.spec.set_rows, rows_of_job(setup)
        if set_rows > 1:  # Rows fall unevenly on sets, so holding them all takes room to spare.
            largest += largest + setup.most_on_a_rank(
                lambda c: set_rows * c.row_bytes
            ) // narrowest(setup)

        def first(most: int, holds: Callable[[Setup], bool]) -> int:
            sizes = range(set_rows, most + 1, set_rows)
            return set_rows * (
                1 + bisect_left(sizes, True, key=lambda n: holds(resized(sweep, setup, n)))
            )

        if least:
            asked = least.rows(narrowest(setup), sweep.trace.distinct_rows)
            floor = setup.spec.capacity(asked + set_rows - 1)
        else:
            floor = first(2 * largest, holds_steps_in_flight)
        self.sampling_binds = False
        if sampled := smallest_sampled(sweep.trace.rate) * bool(setup.caches):
            enough = first(
                sampled * setup.widest.row_bytes,
                lambda s: sum(c.cache_rows for c in s.caches) >= sampled,
            )
            floor, self.sampling_binds = max(floor, enough), enough > floor
        self.holds_just_the_steps = not (least or self.sampling_binds)
        if (budget := setup.job.hbm_budget) is not None:
            largest = min(
                largest, first(largest, lambda s: s.least_memory("hbm") > budget) - set_rows
            )
        rows, self.rows = setup.spec.capacity(largest), [floor]
        while rows > floor:
            self.rows.insert(1, rows)
            rows = min(rows * 98 // 100, rows - set_rows) // set_rows * set_rows

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, setup: Setup, rung: int) -> Setup:
        return resized(self._sweep, setup, self.rows[rung])

    def rung_of(self, setup: Setup) -> int:
        return min(bisect_left(self.rows, l1_rows(setup)), len(self) - 1)

    def lru_misses(self, setup: Setup, rung: int, past_l2: bool) -> int:
        if (key := (rung, past_l2 and setup.l2)) not in self._misses:
            self._misses[key] = sum(
                self._guide.of(cache).misses(cache.cache_rows + cache.l2_rows * past_l2)
                for cache in self.at(setup, rung).caches
            )
        return self._misses[key]
