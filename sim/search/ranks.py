"""From one L1 for all ranks, which is what the busiest needs, to each rank's own need."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf, isqrt
from typing import Unpack

import numpy as np

from sim.config.cache import Cache
from sim.config.setup import Change, Setup
from sim.layout.layout import Layout
from sim.search.levers import least
from sim.search.sizing import SizeSearch
from sim.search.targets import Targets
from sim.trials.simulator import Trial
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.rows.shape import TAG_BYTES

# By LRU's curve a cache needs no room to spare, but one of sets acts as if it were smaller.
_AS_LARGE_AS = 0.75
# Where all misses count alike: those that the quieter ranks may add, over the busiest rank's,
# and how much more HBM the fullest rank may then take to make up for them.
_MORE_MISSES, _MORE_HBM = 1 / 32, 1.05
_LESS_HBM = 0.98  # one step of the search
_PLAINLY_MORE = 1.01


def ranks_can_differ(layout: Layout, sharding: str) -> bool:
    """A table that is split has one setting for all its ranks."""
    return sharding == "table" and len(_by_rank(layout)) > 1


def sized_by_rank(
    search: SizeSearch, alike: Trial, on_sample: bool = False, **budgets: Unpack[Change]
) -> Trial | None:
    """None if no such setup meets the targets, within any `budgets` that `alike` was free of."""
    evaluator = search.on_sample if on_sample else search.exact
    if ranks_can_differ(alike.layout, alike.setup.sharding):
        for setup in _Ranks(search, alike).proposals():
            with suppress(InputError):  # too small for a sample
                if evaluator is not search.on_sample and _ruled_out(search, setup, alike):
                    continue
                trial = evaluator.trial(setup.changed(**budgets))
                if search.targets.met(trial) and _is_leaner(search.targets, trial, alike):
                    return trial
    return None


def _ruled_out(search: SizeSearch, setup: Setup, alike: Trial) -> bool:
    """By the sample, whose error is about the same for both setups."""
    try:
        targets, new, old = search.targets, *map(search.on_sample.trial, (setup, alike.setup))
    except InputError:  # too small for it to judge
        return False
    excess = targets.miss_excess(new) * min(targets.miss_excess(alike), 1)
    short = targets.short(new) and excess > _PLAINLY_MORE * targets.miss_excess(old)
    return bool(short) or not _is_leaner(targets, new, old)


def _is_leaner(targets: Targets, trial: Trial, alike: Trial) -> bool:
    """The fullest rank gains plainly, or else all ranks together gain what it loses."""
    if targets.minimize == "cost":
        return targets.order(trial) <= targets.order(alike)
    new, old = ([rank.hbm_bytes for rank in each.summary.ranks] for each in (trial, alike))
    return max(new) < _LESS_HBM * max(old) or max(new) * sum(new) <= max(old) * sum(old)


class _Ranks:
    """It goes by LRU's curves, so only a simulation can confirm what it proposes."""

    def __init__(self, search: SizeSearch, alike: Trial) -> None:
        self._layouts, self._grid, self._alike = search.layouts, search.grid(alike.setup), alike
        self._rows = [self._grid.rows_of(alike.setup.l1)] * alike.setup.hardware.ranks

    def proposals(self) -> Iterator[Setup]:
        """The leanest first."""
        yield self._lowered(self._rows, inf)
        # A step waits for its slowest rank, so the others may miss as often as it does.
        yield from (self._lowered(self._rows, rise) for rise in (1, 1 / 2))
        yield from self._rebalanced()
        yield self._lowered(self._rows, 0)

    def _rebalanced(self) -> Iterator[Setup]:
        """For wear and hit rates, which go by the sum: as few misses, with the least HBM."""
        alike, hbm = self._alike, [rank.hbm_bytes for rank in self._alike.summary.ranks]
        loads = self._loads(alike.layout)
        rise, row_bytes = _MORE_MISSES / (len(loads) - 1), self._grid.row_bytes + TAG_BYTES

        busiest = np.max(list(loads.values()), axis=0)
        busy = {rank for rank, own in loads.items() if (2 * own >= busiest).any()}

        def within(peak: int) -> Setup:
            room = [(peak - own) // row_bytes for own in hbm]
            more = [rows if rank in busy else min(rows, 0) for rank, rows in enumerate(room)]
            return self._lowered(np.add(self._rows, more).clip(1).tolist(), rise)

        def is_as_good(peak: int) -> bool:
            layout = self._layouts.of(within(peak))
            new, old = (np.array(list(each.values())) for each in (self._loads(layout), loads))
            no_worse = (new.sum(0) <= old.sum(0)).all() and (new.max(0) <= old.max(0)).all()
            return bool(no_worse) and self._is_allowed(layout, layout.caches)

        if is_as_good(most := int(_MORE_HBM * max(hbm))):
            peak = least(max(hbm) // 2, most, is_as_good, within=100)
            yield from (within(min(peak + peak * more // 100, most)) for more in (0, 2, 6))

    def _lowered(self, most: Sequence[int], rise: float) -> Setup:
        """Each rank's misses rise by that share of the way to the busiest rank's.

        It halves the range of every rank's size at once, on a log scale.
        """
        before = self._loads(self._layouts.of(self._with(most)))
        busiest = np.max(list(before.values()), axis=0)
        allowed = {rank: own + rise * (busiest - own + 1) for rank, own in before.items()}
        too_few, enough = [self._alike.setup.scheme.spec.set_rows - 1] * len(most), list(most)
        while unsure := [r for r in before if enough[r] - too_few[r] > max(enough[r] // 100, 1)]:
            middles = [max(isqrt(a * b), a + 1) for a, b in zip(too_few, enough, strict=True)]
            layout = self._layouts.of(self._with(middles))
            caches, loads = _by_rank(layout), self._loads(layout)
            for rank in unsure:
                fine = (loads[rank] <= allowed[rank]).all() and self._is_allowed(
                    layout, caches[rank]
                )
                (enough if fine else too_few)[rank] = middles[rank]
        return self._with(enough)

    def _with(self, rows: Sequence[int]) -> Setup:
        if self._grid.floor == "asked":
            rows = [max(own, self._grid.rows[0]) for own in rows]
        return replace(self._alike.setup, l1_by_rank=tuple(map(self._grid.size_of, rows)))

    def _is_allowed(self, layout: Layout, caches: Sequence[Cache]) -> bool:
        return self._grid.floor == "asked" or self._grid.holds_steps_in_flight(layout, caches)

    def _loads(self, layout: Layout) -> dict[int, Array]:
        """By rank: its misses, and their bytes."""
        loads: defaultdict[int, Array] = defaultdict(lambda: np.zeros(2))
        for cache in layout.caches:
            curve = self._layouts.parts.curve(cache, layout.scored_from, on_sample=True)
            misses = curve.misses(int(_AS_LARGE_AS * cache.cache_rows))
            loads[cache.rank] += misses, misses * cache.row_bytes
        return loads


def _by_rank(layout: Layout) -> dict[int, list[Cache]]:
    caches = defaultdict(list)
    for cache in layout.caches:
        caches[cache.rank].append(cache)
    return caches
