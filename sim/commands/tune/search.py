"""Finds the smallest L1 for one policy, prefetcher, L2 and placement."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from sim.commands.mrc.curve import MissCurve, miss_curves
from sim.commands.simulate import predicted_run, tasks_of
from sim.commands.tune.result import HitRates
from sim.commands.tune.targets import Targets
from sim.config.setup import CacheSetup, Setup
from sim.config.sweep import Sweep, ladder
from sim.counting.driver import Counts
from sim.counting.tasks import Executor, Task
from sim.model import memory
from sim.results import Run
from sim.support.progress import Progress, silent
from sim.support.ratios import complement
from sim.traces.trace import Trace
from ssdcache.errors import Error
from ssdcache.rows.shape import TAG_BYTES

MOST_SIMULATIONS = 12


class Trial(NamedTuple):
    setup: Setup
    run: Run
    met: bool


def smaller(rows: int, set_rows: int) -> int:
    """2% or a set less, whichever is more, in whole sets. 0 if there is none."""
    return max(min(rows * 98 // 100, rows - set_rows), 0) // set_rows * set_rows


def resized(setup: Setup, **changes: object) -> Setup:
    cache = replace(setup.cache, **changes)  # type: ignore[arg-type]
    return replace(setup, cache=cache, asked_rows=cache.cache_rows)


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
        self._hit_rates: dict[CacheSetup, float | None] = {}
        self._curves: dict[Trace, MissCurve] = {}

    def trial(self, setup: Setup) -> Trial:
        tasks = tasks_of(setup, self._sweep.trace)
        if tasks[0] not in self._counted:
            self._counted.update(zip(tasks, self._executor.run(tasks, silent), strict=True))
            self.simulations += 1
            self._progress("Simulating", self.simulations, None)
        run = predicted_run(self._sweep.rank_traces, setup, [self._counted[task] for task in tasks])
        if run.error:
            raise run.error
        self._hit_rates[setup.cache] = run.totals.hit_rate
        return Trial(setup, run, self._targets.met(setup, run))

    def tried(self, found: Setup) -> HitRates:
        """What is known by now of setups like that one, and so costs no further simulation."""
        traces = self._sweep.cached_traces(found)
        lru = [self._curve(trace, found) for trace in traces]
        distinct, uses = max(t.distinct_rows for t in traces), sum(curve.uses for curve in lru)
        rows = found.cache.cache_rows
        curves: HitRates = defaultdict(list)
        for size in ladder(min(rows // 4, distinct // 16), max(distinct, rows), 16):
            hit_rate = complement(sum(curve.misses(size) for curve in lru), uses)
            curves["lru without lookahead"].append({"cache_rows": size, "hit_rate": hit_rate})
        for cache, hit_rate in self._hit_rates.items():
            if (cache.prefetch, cache.tiers) == (found.cache.prefetch, found.cache.tiers):
                curves[cache.policy].append({"cache_rows": cache.cache_rows, "hit_rate": hit_rate})
        return dict(curves)

    def smallest_l1(self, setup: Setup) -> Trial:
        """The smallest size not known to miss a target, whose next smaller one is; or the largest.

        Each try is where LRU's miss curve, corrected by the last try, puts the answer. It is held
        near enough to the middle that halving could still finish within `MOST_SIMULATIONS`.
        """
        sizes = self._sizes(setup)
        curves = [self._curve(trace, setup) for trace in self._sweep.cached_traces(setup)]
        misses = [sum(curve.misses(size) for curve in curves) for size in sizes]
        wanted = sum(curve.uses for curve in curves) * (
            1 - self._targets.least.get("hit_rate", 0.5)
        )
        tried: dict[int, Trial] = {}
        too_small, enough = -1, len(sizes)
        while enough - too_small > 1:
            guess = bisect_left(misses, -wanted, key=lambda count: -count)
            reach = max(
                2 ** max(MOST_SIMULATIONS - 1 - len(tried), 0), (enough - too_small + 1) // 2
            )
            at = min(max(guess, too_small + 1, enough - reach), enough - 1, too_small + reach)
            trial = tried[at] = self.trial(resized(setup, cache_rows=sizes[at]))
            too_small, enough = (at, enough) if self._targets.short(trial.run) else (too_small, at)
            wanted = misses[at] / max(self._targets.strain(trial.setup, trial.run), 1e-9)
        found = tried[min(enough, len(sizes) - 1)]
        # Where the first size that is enough fails for being too large, the one below came closer.
        return found if found.met or too_small < 0 else tried[too_small]

    def _sizes(self, setup: Setup) -> list[int]:
        """Ascending, each the `smaller` of the next."""
        set_rows = setup.cache.spec.set_rows
        distinct = max(trace.distinct_rows for trace in self._sweep.cached_traces(setup))
        # Rows fall unevenly on sets, so holding them all takes room to spare.
        largest = distinct * 2 + set_rows if set_rows > 1 else distinct
        if setup.job.hbm_budget is not None:
            wholes = (self._sweep.rank_traces.get(setup.cache, r) for r in range(setup.cache.ranks))
            resident = (memory.hbm(each.whole, setup, 0)["hbm_tables_bytes"] for each in wholes)
            left = setup.job.hbm_budget - max(resident)
            largest = min(largest, left // (setup.shape.row_bytes + TAG_BYTES))
        sizes = [setup.cache.spec.capacity(largest)]
        while below := smaller(sizes[-1], set_rows):
            sizes.append(below)
        return sizes[::-1]

    def _curve(self, trace: Trace, setup: Setup) -> MissCurve:
        if trace not in self._curves:
            [self._curves[trace]] = miss_curves(trace, setup.scored_from(trace), by_table=False)
        return self._curves[trace]
