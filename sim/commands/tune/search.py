"""Finds the smallest L1 for one policy, prefetcher, L2 and placement."""

from bisect import bisect_left
from collections import defaultdict
from functools import cache, partial
from typing import Any, NamedTuple

from sim.commands.simulate import predicted_run, tasks_of
from sim.commands.tune.result import HitRates
from sim.commands.tune.targets import Targets
from sim.config.setup import Setup
from sim.config.sweep import Sweep, ladder
from sim.counting.driver import Counts
from sim.counting.running import Executor
from sim.counting.task import Task
from sim.results import Run
from sim.support.progress import Progress, silent
from sim.support.ratios import complement
from sim.support.units import in_bytes, in_rows
from ssdcache.errors import Error

MOST_SIMULATIONS = 12


class Trial(NamedTuple):
    setup: Setup
    run: Run
    met: bool


def smaller(rows: int, set_rows: int) -> int:
    """2% or a set less, whichever is more, in whole sets. 0 if there is none."""
    return max(min(rows * 98 // 100, rows - set_rows), 0) // set_rows * set_rows


def narrowest(setup: Setup) -> int:
    """L1 is searched in rows of this many bytes, which is all of them unless widths differ."""
    return min((cache.row_bytes for cache in setup.caches), default=1)


def l1_rows(setup: Setup) -> int:
    return setup.l1.rows(narrowest(setup), 0)


def resized(sweep: Sweep, setup: Setup, rows: int, **changes: Any) -> Setup:
    mixed = narrowest(setup) < setup.widest.row_bytes
    return sweep.changed(
        setup, l1=in_bytes(rows * narrowest(setup)) if mixed else in_rows(rows), **changes
    )


class Search:
    def __init__(
        self, sweep: Sweep, targets: Targets, executor: Executor, progress: Progress
    ) -> None:
        self.simulations = 0
        self._sweep = sweep
        self._targets = targets
        self._executor = executor
        self._progress = progress
        self._counted: dict[Task, Counts | Error] = {}
        self._tried: list[tuple[Setup, float | None]] = []

    def trial(self, setup: Setup) -> Trial:
        tasks = tasks_of(setup)
        if isinstance(tasks, Error):
            raise tasks
        if new := [task for task in dict.fromkeys(tasks) if task not in self._counted]:
            self._counted.update(zip(new, self._executor.run(new, silent), strict=True))
            self.simulations += 1
            self._progress("Simulating", self.simulations, None)
        run = predicted_run(self._sweep.trace, setup, [self._counted[task] for task in tasks])
        if run.error:
            raise run.error
        self._tried.append((setup, run.totals.hit_rate))
        return Trial(setup, run, self._targets.met(setup, run))

    def tried(self, found: Setup) -> HitRates:
        """What is known by now of setups like that one, and so costs no further simulation."""
        uses = sum(self._sweep.curve(cache.trace).uses for cache in found.caches)
        rows, enough = l1_rows(found), self._rows_of_trace(found)
        curves: HitRates = defaultdict(list)
        for size in ladder(min(rows // 4, enough // 16), max(enough, rows), 16):
            setup = resized(self._sweep, found, size)
            point = {
                "cache_rows": setup.cache_rows,
                "hit_rate": complement(self._misses(setup), uses),
            }
            curves["lru without lookahead"].append(point)
        for setup, hit_rate in self._tried:
            if (setup.stack, setup.prefetch, setup.tiers) == (
                found.stack,
                found.prefetch,
                found.tiers,
            ):
                curves[setup.policy].append({"cache_rows": setup.cache_rows, "hit_rate": hit_rate})
        return dict(curves)

    def smallest_l1(self, setup: Setup) -> Trial:
        """The smallest size not known to miss a target, whose next smaller one is; or the largest.

        Each try is where LRU's miss curve, corrected by the last try, puts the answer. It is held
        near enough to the middle that halving could still finish within `MOST_SIMULATIONS`.
        """
        sizes = self._sizes(setup)
        sized = cache(partial(resized, self._sweep, setup))
        uses = sum(self._sweep.curve(each.trace).uses for each in setup.caches)
        wanted = uses * (1 - self._targets.least.get("hit_rate", 0.5))
        tried: dict[int, Trial] = {}
        too_small, enough = -1, len(sizes)
        while enough - too_small > 1:
            guess = bisect_left(sizes, -wanted, key=lambda size: -self._misses(sized(size)))
            reach = max(
                2 ** max(MOST_SIMULATIONS - 1 - len(tried), 0), (enough - too_small + 1) // 2
            )
            at = min(max(guess, too_small + 1, enough - reach), enough - 1, too_small + reach)
            trial = tried[at] = self.trial(sized(sizes[at]))
            too_small, enough = (at, enough) if self._targets.short(trial.run) else (too_small, at)
            wanted = self._misses(trial.setup) / max(
                self._targets.strain(trial.setup, trial.run), 1e-9
            )
        found = tried[min(enough, len(sizes) - 1)]
        # Where the first size that is enough fails for being too large, the one below came closer.
        return found if found.met or too_small < 0 else tried[too_small]

    def _misses(self, setup: Setup) -> int:
        return sum(self._sweep.curve(each.trace).misses(each.cache_rows) for each in setup.caches)

    def _rows_of_trace(self, setup: Setup) -> int:
        return setup.most_on_a_rank(lambda c: c.trace.distinct_rows * c.row_bytes) // narrowest(
            setup
        )

    def _sizes(self, setup: Setup) -> list[int]:
        """Ascending, each the `smaller` of the next."""
        set_rows, largest = setup.spec.set_rows, self._rows_of_trace(setup)
        if set_rows > 1:  # Rows fall unevenly on sets, so holding them all takes room to spare.
            largest += largest + setup.most_on_a_rank(
                lambda c: set_rows * c.row_bytes
            ) // narrowest(setup)
        if (budget := setup.job.hbm_budget) is not None:
            fitting = bisect_left(
                range(1, largest + 1),
                True,
                key=lambda rows: resized(self._sweep, setup, rows).least_memory("hbm") > budget,
            )
            largest = min(largest, fitting)
        sizes = [setup.spec.capacity(largest)]
        while below := smaller(sizes[-1], set_rows):
            sizes.append(below)
        return sizes[::-1]
