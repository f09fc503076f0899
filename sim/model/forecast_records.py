"""Carries a run's records on to the end of its job.

The rest of the job is cut into stretches, each with the forecast's mean rates. Within each, steps
differ from one another as some recorded ones did, since it is bursts that stall.
"""

from collections.abc import Callable, Sequence
from functools import cache as remembered
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from sim.config.cache import Cache
from sim.counting.driver import Counts
from sim.counting.task import Task
from sim.forecast.cache_forecast import CacheForecast
from sim.forecast.flows import Hierarchy, flows
from sim.forecast.footprint import Side
from sim.forecast.trace_forecast import TraceForecast
from sim.forecast.uncertainty import Uncertainty, widening
from sim.model.job import ASKED, FROM_MISSES, JobRecords, as_estimates
from sim.steps import StepIndex
from ssdcache.arrays import Array

_STRETCHES = 24
# Steps are copied in runs, so that a burst of several keeps its length.
_RUNS, _RUN_STEPS = 16, 16
_FULL = 0.95  # the last few sets of a cache take far longer
# A small L1 may have settled within the trace, while the L2 behind it is far from full.
_WIDENED_AS = {
    "cold_misses": "cold_misses",
    **dict.fromkeys(
        ("rows_read", "unwritten_reads", "rows_written", "l2_evictions", "l2_clean_evictions"),
        "rows_read",
    ),
    "memtable_hits": "rows_read",
}
# Each counts some of the rows that the other does, which comes before it here.
_AMONG = {
    "unique_misses": "unique_indices",
    **dict.fromkeys(
        ("cold_misses", "conflict_unique_misses", "insertions", "handed_over", "released_rows"),
        "unique_misses",
    ),
    **dict.fromkeys(("dram_reads", "l2_lookups", "rows_read", "rows_written"), "unique_misses"),
    "evictions": "insertions",
    "unwritten_reads": "rows_read",
    "memtable_hits": "rows_read",
    "l2_clean_evictions": "l2_evictions",
    "missed_indices": "requested_indices",
    "conflict_misses": "missed_indices",
}
_HELD = ("pad_rows", "pinned_rows")


class _Lookups(NamedTuple):
    """What the later steps ask for, which is the same at both ends of a range."""

    means: dict[str, Array]  # by stretch
    columns: dict[str, Array]


class ForecastRecords:
    def __init__(
        self,
        recorded: JobRecords,
        caches: Sequence[Cache],
        forecasts: Sequence[CacheForecast],
        job_steps: int,
        scored_from: int,
        rough: bool,
    ) -> None:
        """`scored_from` is among the whole job's steps. A `rough` one only guides a search."""
        index = self._index = recorded.step_index
        first, steps = index.first_step, index.step_at(index.length)
        self._recorded = recorded
        self._caches = caches
        self._forecasts = forecasts
        self._scored_from = scored_from
        edges = np.rint(np.geomspace(steps, job_steps, _STRETCHES + 1)).astype(np.int64)
        self.bounds = np.unique([*edges, max(self._scored_from, steps)])
        # The steps to come are whole, even if the last recorded one is not.
        self._short = sum(steps - f.of_trace.full_steps for f in forecasts) / max(len(forecasts), 1)
        self._window_start = max([first, *(f.window.start for f in forecasts)])
        self._copied = _copied_steps(
            max(self._window_start, steps // 2), steps, 1 if rough else _RUNS
        )
        parts = [
            np.diff(np.linspace(0, length, min(length, len(self._copied)) + 1).round())
            for length in np.diff(self.bounds)
        ]
        self._stretch = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        self._copy = np.concatenate([np.arange(len(part)) for part in parts])
        self._weights = np.concatenate(parts)
        self._lookups = [self._later_lookups(counts.records) for counts in recorded.counts]
        self._resident = [self._joined(own, self._later_lookups(own)) for own in recorded.resident]
        self._rates = remembered(
            lambda side: [
                _possible(forecast.rates(side, self.bounds), own.means, forecast.caches)
                for forecast, own in zip(forecasts, self._lookups, strict=True)
            ]
        )
        names = list({"unique_misses", *_WIDENED_AS.values()})
        evidence = [[Uncertainty()] * len(names), *(f.uncertainties(*names) for f in forecasts)]
        self.uncertainties = {
            name: Uncertainty(*sums)
            for name, sums in zip(names, np.sum(evidence, 0).tolist(), strict=True)
        }
        self._shapes = [
            self._varied(self._over_expected(counts.records, forecast))
            for counts, forecast in zip(recorded.counts, forecasts, strict=True)
        ]
        self._doublings = np.log2(job_steps / steps)
        self.unforeseen_rows = round(sum(f.of_trace.unforeseen_rows.sum() for f in forecasts))

    def widening(self, side: Side, name: str) -> float:
        """For one of `uncertainties`: how far that end of its range lies beyond the model's."""
        if not side:
            return 1
        best, end = (float(self.rate(name, each) @ np.diff(self.bounds)) for each in (0, side))
        return widening(side, self.uncertainties[name].spread(self._doublings), best, end)

    def rate(self, name: str, side: Side = 0) -> Array:
        """Of all the caches, for each stretch."""
        total: Array = sum((own[name] for own in self._rates(side)), 0.0 * self.bounds[1:])
        return total

    def fills_at(self) -> int | None:
        """The step by which all the L1s together are full; None if the job ends before.

        Beside L1s that can fill, one that is larger than its rows is full once it has them.
        """
        recorded, sizes = self._recorded, [each.caches.cache_rows for each in self._forecasts]
        usable = [min(cache.used_rows / cache.cache_rows, 1) for cache in self._caches]
        wanted = _FULL * float(np.dot(sizes, usable) if 1 in usable else sum(sizes))
        if not wanted:
            return None
        held = reduce(np.add, (counts.records["resident_rows"] for counts in recorded.counts))
        if held[-1] >= wanted:
            return self._index.step_at(int(np.argmax(held >= wanted)))
        levels = np.append(held[-1], self.rate("resident_rows"))
        return round(np.interp(wanted, levels, self.bounds)) if levels[-1] >= wanted else None

    def job(self, side: Side) -> JobRecords:
        factors = {name: self.widening(side, name) for name in self.uncertainties}
        weights = np.concatenate([np.ones(self._index.length), self._weights])
        return JobRecords(
            counts=[self._counts(at, own, factors) for at, own in enumerate(self._rates(side))],
            resident=self._resident,
            step_index=StepIndex(self._index.first_step, len(weights), weights),
            scored_from=self._scored_from,
        )

    def _later_lookups(self, recorded: Array) -> _Lookups:
        copied = recorded[self._copied - self._index.first_step]
        steps = np.full(len(self.bounds) - 1, max(len(recorded) - self._short, 1))
        means = {name: recorded[name].sum() / steps for name in ASKED}
        columns = {name: self._varied(copied[name]) * means[name][0] for name in ASKED}
        return _Lookups(means, columns | {name: copied[name][self._copy] for name in _HELD})

    def _joined(self, recorded: Array, lookups: _Lookups) -> Array:
        records = as_estimates(recorded, len(self._weights))
        for name, column in lookups.columns.items():
            records[name][len(recorded) :] = column
        return records

    def _counts(self, at: int, rates: dict[str, Array], factors: dict[str, float]) -> Counts:
        """Of the cache with that number."""
        cache, counts, forecast = self._caches[at], self._recorded.counts[at], self._forecasts[at]
        lookups, shape = self._lookups[at], self._shapes[at]
        factors = factors | self._within_heights(cache, counts.records, rates, factors)
        recorded, records = counts.records, self._joined(counts.records, lookups)
        later, tail = (
            records[len(recorded) :],
            recorded[self._window_start - self._index.first_step :],
        )
        # What the model lacks follows from the steps in flight, and so stays as it was.
        each_step = np.full(len(self.bounds) - 1, 1 / len(tail))
        means = {name: tail[name].sum() * each_step for name in FROM_MISSES if name not in rates}
        lookups_a_miss = max(tail["missed_indices"].sum() / max(tail["unique_misses"].sum(), 1), 1)
        means["missed_indices"] = rates["unique_misses"] * lookups_a_miss
        widened = {
            name: rate * factors[_WIDENED_AS.get(name, "unique_misses")]
            for name, rate in (means | rates).items()
        }
        widened = _possible(widened, lookups.means, forecast.caches)
        for name in FROM_MISSES:
            later[name] = shape * widened[name][self._stretch]
        for name in rates.keys() & {"resident_rows", "l2_resident_rows"}:
            held = np.minimum(rates[name], cache.used_rows)
            later[name] = np.maximum(held, recorded[name][-1])[self._stretch]
        later["l2_hits"] = (later["l2_lookups"] - later["rows_read"]).clip(0)
        leaving = (later["released_rows"] + later["evictions"]).clip(1e-30)
        later["rows_written_at_end"] = later["rows_written"] * later["released_rows"] / leaving
        hits, held_at_end = counts.memtable_hits, cache.cache_rows + cache.l2_rows
        if len(hits):
            hits = np.concatenate([hits, shape * widened["memtable_hits"][self._stretch]])
        by_table = partial(self._by_table, forecast.of_trace, records)
        return counts._replace(
            records=records,
            memtable_hits=hits,
            table_misses=by_table(counts.table_misses, "unique_misses", forecast.misses_by_table),
            table_writes=by_table(counts.table_writes, "rows_written", forecast.writes_by_table),
            dirty_at_end=min(round(rates["dirty_rows"][-1]), held_at_end, cache.used_rows),
        )

    def _within_heights(
        self, cache: Cache, recorded: Array, rates: dict[str, Array], factors: dict[str, float]
    ) -> dict[str, float]:
        """Each declared row is used first once, and in a cache that holds all, misses only then."""
        if not cache.heights_declared:
            return {}
        unseen = max(cache.height - float(recorded["cold_misses"].sum()), 0)
        most = unseen / max(float(rates["cold_misses"] @ np.diff(self.bounds)), 1e-30)
        holds_all = cache.cache_rows >= cache.height and not rates["evictions"].any()
        return {
            name: min(factors[name], most) for name in (factors if holds_all else ["cold_misses"])
        }

    def _by_table(
        self,
        of_trace: TraceForecast,
        records: Array,
        counted: Array,
        name: str,
        shares_of: Callable[[], Array],
    ) -> Array:
        if not len(counted):
            return counted
        shares = shares_of()
        later = records[name][-len(self._weights) :] * self._weights
        scored = later[self.bounds[self._stretch] >= self._scored_from].sum()
        before = counted * (self._scored_from < self.bounds[0])
        after = np.minimum(scored * shares / max(shares.sum(), 1e-30), of_trace.uses_to_come)
        in_all: Array = np.rint(before + after)
        return in_all.astype(np.int64)

    def _over_expected(self, recorded: Array, forecast: CacheForecast) -> Array:
        """The misses of the copied steps, over those that the model has for them."""
        times = np.concatenate([self._copied, self._copied + 1]).astype(float)
        before, after = np.split(
            flows(forecast.of_trace.footprint, 0, forecast.caches, times)["unique_misses"].so_far, 2
        )
        expected = (after - before).clip(0)
        misses = recorded["unique_misses"][self._copied - forecast.first_step]
        ratios: Array = misses / (expected + expected.mean() / 10 + 1e-30)
        return ratios

    def _varied(self, copied: Array) -> Array:
        """For each later record, with a mean of 1 in each stretch."""
        values = copied[self._copy] + 1e-9 * max(copied.max(), 1)
        means = np.bincount(self._stretch, values * self._weights) / np.diff(self.bounds)
        varied: Array = values / means[self._stretch]
        return varied


def _possible(
    rates: dict[str, Array], asked: dict[str, Array], caches: Hierarchy
) -> dict[str, Array]:
    rates = rates | asked
    for name, among in _AMONG.items():
        if name in rates and among in rates:
            # An L2 that writes clean rows may write one as it was read, and again as it left L1.
            twice = name == "rows_written" and caches.l2_writes_clean
            rates[name] = np.minimum(rates[name], 2 * rates[among] if twice else rates[among])
    return rates


def _copied_steps(start: int, steps: int, runs: int) -> Array:
    """Not the last step, which is often short."""
    stop = max(steps - 1, start + 1)
    firsts = np.linspace(start, max(stop - _RUN_STEPS, start), runs).astype(np.int64)
    copied = np.unique(firsts[:, None] + np.arange(_RUN_STEPS))
    return copied[copied < stop]


def cache_forecast(
    of_trace: TraceForecast, cache: Cache, task: Task, counts: Counts
) -> CacheForecast:
    first = task.warm_start
    stored = [part for part in cache.parts if part.tier.on_drive]
    caches = Hierarchy(
        cache_rows=task.cache_rows,
        set_rows=task.spec.set_rows,
        l2_rows=task.l2_rows,
        l2_writes_clean=task.l2_writes_clean,
        memtable_rows=task.memtable_rows,
        stored=tuple(part.span.table for part in stored),
        trained=tuple(part.span.table for part in stored if part.trained),
    )

    def counted_from(name: str, step: int) -> float:
        amounts = counts.memtable_hits if name == "memtable_hits" else counts.records[name]
        return float(amounts[step - first :].sum())

    return CacheForecast(of_trace, caches, counted_from, first)
