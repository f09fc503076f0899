"""Carries a run's records on to the end of its job.

The rest of the job is cut into stretches, each with the forecast's mean rates. Within each, steps
differ from one another as some recorded ones did, since it is bursts that stall.
"""

from collections.abc import Callable, Sequence
from functools import cache as remembered
from functools import reduce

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
}
_HELD = ("pad_rows", "pinned_rows")


class ForecastRecords:
    def __init__(
        self,
        recorded: JobRecords,
        caches: Sequence[Cache],
        forecasts: Sequence[CacheForecast],
        job_steps: int,
        scored_from: int,
    ) -> None:
        """`scored_from` is among the whole job's steps."""
        index = self._index = recorded.step_index
        first, steps = index.first_step, index.step_at(index.length)
        self._recorded = recorded
        self._caches = caches
        self._forecasts = forecasts
        self._scored_from = scored_from
        edges = np.rint(np.geomspace(steps, job_steps, _STRETCHES + 1)).astype(np.int64)
        self.bounds = np.unique([*edges, max(self._scored_from, steps)])
        self._copied = _copied_steps(max(first, steps // 2), steps)
        parts = [
            np.diff(np.linspace(0, length, min(length, len(self._copied)) + 1).round())
            for length in np.diff(self.bounds)
        ]
        self._stretch = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        self._copy = np.concatenate([np.arange(len(part)) for part in parts])
        self._weights = np.concatenate(parts)
        self._rates = remembered(lambda side: [f.rates(side, self.bounds) for f in self._forecasts])
        names = list({"unique_misses", *_WIDENED_AS.values()})
        evidence = [[Uncertainty()] * len(names), *(f.uncertainties(*names) for f in forecasts)]
        self.uncertainties = {
            name: Uncertainty(*sums)
            for name, sums in zip(names, np.sum(evidence, 0).tolist(), strict=True)
        }
        self._shapes = [
            self._varied(self._surprises(counts.records, forecast))
            for counts, forecast in zip(recorded.counts, forecasts, strict=True)
        ]
        self._doublings = np.log2(job_steps / steps)

    def widening(self, side: Side, name: str) -> float:
        """For one of `uncertainties`: how far that end of its range lies beyond the model's."""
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
        recorded, rates = self._recorded, self._rates(side)
        factors = {name: self.widening(side, name) for name in self.uncertainties}
        weights = np.concatenate([np.ones(self._index.length), self._weights])
        caches = zip(
            self._caches, recorded.counts, self._forecasts, self._shapes, rates, strict=True
        )
        return JobRecords(
            counts=[self._counts(*cache, factors) for cache in caches],
            resident=[self._with_lookups(records) for records in recorded.resident],
            step_index=StepIndex(self._index.first_step, len(weights), weights),
            scored_from=self._scored_from,
        )

    def _with_lookups(self, recorded: Array) -> Array:
        records = as_estimates(recorded, len(self._weights))
        copied, later = recorded[self._copied - self._index.first_step], records[len(recorded) :]
        for name in ASKED:
            later[name] = self._varied(copied[name]) * recorded[name].mean()
        for name in _HELD:
            later[name] = copied[name][self._copy]
        return records

    def _counts(
        self,
        cache: Cache,
        counts: Counts,
        forecast: CacheForecast,
        shape: Array,
        rates: dict[str, Array],
        factors: dict[str, float],
    ) -> Counts:
        factors = factors | self._within_heights(cache, counts.records, rates, factors)
        recorded, records = counts.records, self._with_lookups(counts.records)
        later, tail = records[len(recorded) :], recorded[len(recorded) // 4 :]
        # Rows that are read are among those that miss, and those among the rows asked for.
        most, widened = recorded["unique_indices"].mean(), {}
        for name in ("unique_misses", "rows_read", "cold_misses"):
            factor = np.minimum(factors[name], most / rates[name].clip(1e-30))
            widened[name] = shape * factor[self._stretch]
            most = factor * rates[name] if name == "unique_misses" else most
        for name in FROM_MISSES:
            # What the model lacks follows from the steps in flight, and so stays as it was.
            later[name] = widened[_WIDENED_AS.get(name, "unique_misses")] * (
                rates[name][self._stretch] if name in rates else tail[name].mean()
            )
        for name in rates.keys() & {"resident_rows", "l2_resident_rows"}:
            later[name] = np.maximum(rates[name], recorded[name][-1])[self._stretch]
        lookups_a_miss = tail["missed_indices"].sum() / max(tail["unique_misses"].sum(), 1)
        later["missed_indices"] = later["unique_misses"] * max(lookups_a_miss, 1)
        later["l2_hits"] = (later["l2_lookups"] - later["rows_read"]).clip(0)
        leaving = (later["released_rows"] + later["evictions"]).clip(1e-30)
        later["rows_written_at_end"] = later["rows_written"] * later["released_rows"] / leaving
        hits = counts.memtable_hits
        if len(hits):
            hits = np.concatenate(
                [hits, widened["rows_read"] * rates["memtable_hits"][self._stretch]]
            )
        return counts._replace(
            records=records,
            memtable_hits=hits,
            table_misses=self._by_table(
                counts.table_misses, records, "unique_misses", forecast.misses_by_table
            ),
            table_writes=self._by_table(
                counts.table_writes, records, "rows_written", forecast.writes_by_table
            ),
            dirty_at_end=round(rates["dirty_rows"][-1]),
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
        self, counted: Array, records: Array, name: str, shares_of: Callable[[], Array]
    ) -> Array:
        if not len(counted):
            return counted
        shares = shares_of()
        later = records[name][-len(self._weights) :] * self._weights
        scored = later[self.bounds[self._stretch] >= self._scored_from].sum()
        before = counted * (self._scored_from < self.bounds[0])
        in_all: Array = np.rint(before + scored * shares / max(shares.sum(), 1e-30))
        return in_all.astype(np.int64)

    def _surprises(self, recorded: Array, forecast: CacheForecast) -> Array:
        """The misses of the copied steps, over those that the model has for them."""
        times = np.concatenate([self._copied, self._copied + 1]).astype(float)
        before, after = np.split(
            flows(forecast.of_trace.footprint, 0, forecast.caches, times)["unique_misses"].so_far, 2
        )
        expected = (after - before).clip(0)
        misses = recorded["unique_misses"][self._copied - forecast.first_step]
        surprises: Array = misses / (expected + expected.mean() / 10 + 1e-30)
        return surprises

    def _varied(self, copied: Array) -> Array:
        """For each later record, with a mean of 1 in each stretch."""
        values = copied[self._copy] + 1e-9 * max(copied.max(), 1)
        means = np.bincount(self._stretch, values * self._weights) / np.diff(self.bounds)
        varied: Array = values / means[self._stretch]
        return varied


def _copied_steps(start: int, steps: int) -> Array:
    """Not the last step, which is often short."""
    stop = max(steps - 1, start + 1)
    firsts = np.linspace(start, max(stop - _RUN_STEPS, start), _RUNS).astype(np.int64)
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
